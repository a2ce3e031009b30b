"""Collects the layers that a script adds to its model, and builds a graph from them."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any

from ctrforge.compat import equivalents, parameters
from ctrforge.compat.embedding_collection import (
    INNER_PREFIX,
    Collection,
    EmbeddingCollectionConfig,
    build_collection,
)
from ctrforge.compat.errors import ScriptError
from ctrforge.compat.limits import warn_once
from ctrforge.compat.optimizers import as_optimizer
from ctrforge.compat.tables import Lookup, ScriptTable
from ctrforge.graph.graph import DataLayer, Graph, Node, SparseInput
from ctrforge.graph.hugectr_json import data_from_json
from ctrforge.graph.layers.base import Layer
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.graph.sizing import MEGABYTE, TableSize, row_bytes, rows_on_fullest_gpu
from ctrforge.optimizer import Optimizer


@dataclass
class GraphBuilder:
    """The input, embedding tables and dense layers that a script has added so far."""

    optimizer: Optimizer
    gpus: int
    # The number of slots to whose ids the reader adds offsets.
    offset_slots: int = 0
    data: DataLayer | None = None
    label_weights: dict[str, float] = field(default_factory=dict)
    # The tables of the SparseEmbedding layers, whose files HugeCTR numbers in the order of adding.
    embeddings: list[ScriptTable] = field(default_factory=list)
    collections: list[Collection] = field(default_factory=list)
    nodes: list[Node[Layer]] = field(default_factory=list)

    @property
    def tables(self) -> list[ScriptTable]:
        """All tables in the graph's order: those of the SparseEmbedding layers, then the collections'."""
        return [*self.embeddings, *(table for group in self.collections for table in group.tables.values())]

    @property
    def inputs(self) -> DataLayer:
        """The script's Input. The graph's own data layer has a sparse input for each table instead."""
        if self.data is None:
            raise ScriptError("the model has no Input. Add one first.")
        return self.data

    @property
    def lacks_offsets(self) -> bool:
        """Whether the reader leaves the ids of some slots as they are."""
        return self.offset_slots < sum(self.inputs.slot_counts)

    def add_input(self, params: parameters.Input) -> None:
        """Sets the graph's data layer. Labels are sorted by name, as in HugeCTR."""
        arguments = params.to_dict()
        names = arguments.get("label_names") or [arguments["label_name"]]
        widths = arguments.get("label_dims") or [arguments["label_dim"]]
        if len(names) != len(widths):
            raise ScriptError(f"Input has {len(names)} label names, but {len(widths)} label dimensions.")
        if names != sorted(names):
            warn_once(f"HugeCTR assigns the label columns in the order {sorted(names)}, not as listed.")
        self.label_weights = dict(zip(names, arguments.get("label_weights", ()), strict=False))
        sparse = tuple(
            SparseInput.of(source.top_name, source.nnz_per_slot, source.slot_num)
            for source in params.data_reader_sparse_param_array
        )
        labels = dict(sorted(zip(names, widths, strict=True)))
        self.data = DataLayer(labels, params.dense_name, params.dense_dim, sparse)

    def add_table(self, params: parameters.SparseEmbedding) -> None:
        """Adds an embedding table, with its own optimizer or else the model's."""
        optimizer = as_optimizer(params.optimizer.to_dict()) if params.optimizer else self.optimizer
        self._add_table(params.to_dict(), params.bottom_name, params.sparse_embedding_name, optimizer)

    def _add_table(self, arguments: dict[str, Any], bottom: str, top: str, optimizer: Optimizer) -> None:
        layer = equivalents.plain_embedding(arguments)
        if optimizer.kind == "ftrl":
            warn_once(
                "HugeCTR refuses Ftrl for a SparseEmbedding at the first step. Give the embedding another "
                "optimizer, or use an embedding collection."
            )
        width = row_bytes(layer, optimizer)
        workspace_mb = arguments.get("workspace_size_per_gpu_in_mb", 0)
        rows = None
        if layer.is_sized_by_slots:
            rows = rows_on_fullest_gpu(layer, layer.slot_sizes, self.gpus)
            workspace_mb = math.ceil(rows * width / MEGABYTE)
        size = TableSize(sum(layer.slot_sizes), width, int(workspace_mb), self.gpus, rows)
        kind = arguments["embedding_type"]
        table = ScriptTable(
            Node(layer, (bottom,), (top,)),
            (Lookup.of(self.inputs, bottom),),
            optimizer,
            size,
            is_array=kind in equivalents.ARRAY_EMBEDDINGS,
        )
        # With offsets no key is in two slots, so separate key spaces would change nothing.
        if self.lacks_offsets and kind == equivalents.HYBRID:
            table = replace(table, id_counts=layer.slot_sizes, adds_offsets=True)
        elif self.lacks_offsets and layer.shard_by == "slot":
            table = replace(table, key_spaces=self.gpus)
        self.embeddings.append(table)

    def add_collection(self, config: EmbeddingCollectionConfig) -> None:
        """Adds the tables of an embedding collection, and the layers that give its lookups' results."""
        for name in config.tables:
            if any(name in earlier.tables for earlier in self.collections):
                raise ScriptError(f"two collections have a table named {name!r}. Rename one of the tables.")
        self.collections.append(build_collection(config, self.inputs, self.optimizer))

    def add_json(self, entries: list[dict[str, Any]], include_dense: bool, trains: bool = True) -> None:
        """Adds the layers of a graph's JSON file, of which the first is the data layer.

        Unless the model `trains`, the tables' optimizers are ignored.
        """
        self.data = data_from_json(entries[0])
        for entry in entries[1:]:
            if entry["type"] in (*Embedding.TYPES.values(), *equivalents.ARRAY_EMBEDDINGS):
                stored = trains and entry.get("optimizer")
                optimizer = as_optimizer(Optimizer.arguments_in_json(stored)) if stored else self.optimizer
                arguments = {"embedding_type": entry["type"], **entry["sparse_embedding_hparam"]}
                self._add_table(arguments, entry["bottom"], entry["top"], optimizer)
            elif include_dense:
                self.nodes += equivalents.json_nodes(entry)

    def graph(self) -> Graph:
        """Builds and checks the graph of the layers added so far."""
        tables = self.tables
        read = {lookup.source.name for table in tables for lookup in table.lookups}
        for source in self.inputs.sparse:
            if source.name not in read:
                raise ScriptError(f"no embedding reads the sparse input {source.name!r}. Add one that does.")
        data = replace(self.inputs, sparse=tuple(table.source for table in tables))
        routing = [node for collection in self.collections for node in collection.nodes]
        return Graph(data, [*(table.node for table in tables), *routing, *self.nodes]).with_explicit_reuse()

    def stored_graph(self) -> Graph:
        """The graph as HugeCTR writes it to JSON, which can't be run: it has no embedding collections."""
        graph = copy.copy(self.graph())
        graph.data = self.inputs
        graph.tables = graph.tables[: len(self.embeddings)]
        graph.nodes = [node for node in graph.nodes if not node.bottoms[0].startswith(INNER_PREFIX)]
        return graph
