"""Collects the layers that a script adds to its model, and builds a graph from them."""

import math
from dataclasses import dataclass, field
from typing import Any

from ctrforge.compat import parameters
from ctrforge.compat.errors import ScriptError, unsupported
from ctrforge.compat.limits import warn_once
from ctrforge.graph.graph import DataLayer, Graph, Node, SparseInput
from ctrforge.graph.hugectr_json import data_from_json, node_from_json
from ctrforge.graph.layers.base import LAYER_TYPES, Layer
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.graph.sizing import MEGABYTE, TableSize, row_bytes, rows_on_fullest_gpu
from ctrforge.optimizer import KIND_NAMES, Optimizer


def as_optimizer(arguments: dict[str, Any]) -> Optimizer:
    """Converts the arguments of `CreateOptimizer` to an Optimizer, and warns of HugeCTR's pitfalls."""
    if arguments["optimizer_type"] not in KIND_NAMES.values():
        raise unsupported(f"Optimizer_t.{arguments['optimizer_type']}")
    if arguments["update_type"] == "LazyGlobal":
        raise unsupported("Update_t.LazyGlobal")
    if arguments["optimizer_type"] == "AdaGrad" and arguments.get("initial_accu_value"):
        warn_once(
            "initial_accu_value is taken as 0. HugeCTR writes it byte by byte, so below 1 it is 0 there too."
        )
    optimizer = Optimizer.from_arguments(arguments)
    # HugeCTR's global updates divide the gradient by these. The Optimizer has already refused a beta2 of 0.
    divisors = {"adam": ("beta1", optimizer.beta1), "momentum": ("momentum_factor", optimizer.momentum)}
    name, value = divisors.get(optimizer.kind, ("", 1))
    if optimizer.moves_absent_rows and not value:
        warn_once(
            f"on HugeCTR, {KIND_NAMES[optimizer.kind]} with Update_t.Global and {name} 0 gives NaN. "
            f"Raise {name}, or use Update_t.Local."
        )
    return optimizer


@dataclass
class GraphBuilder:
    """The input, embedding tables and dense layers that a script has added so far."""

    optimizer: Optimizer
    gpus: int
    data: DataLayer | None = None
    label_weights: dict[str, float] = field(default_factory=dict)
    nodes: list[Node[Layer]] = field(default_factory=list)
    table_optimizers: list[Optimizer] = field(default_factory=list)
    table_sizes: list[TableSize] = field(default_factory=list)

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
        arguments = params.to_dict()
        if arguments["embedding_type"] not in Embedding.TYPES.values():
            raise unsupported(f"Embedding_t.{arguments['embedding_type']}")
        layer = Embedding.from_arguments(arguments)
        optimizer = as_optimizer(params.optimizer.to_dict()) if params.optimizer else self.optimizer
        node = Node(layer, (params.bottom_name,), (params.sparse_embedding_name,))
        self._add_table(node, optimizer, params.workspace_size_per_gpu_in_mb)

    def _add_table(self, node: Node[Embedding], optimizer: Optimizer, workspace_mb: int) -> None:
        width = row_bytes(node.layer, optimizer)
        rows = None
        if node.layer.is_sized_by_slots:
            rows = rows_on_fullest_gpu(node.layer, node.layer.slot_sizes, self.gpus)
            workspace_mb = math.ceil(rows * width / MEGABYTE)
        self.nodes.append(node)
        self.table_optimizers.append(optimizer)
        self.table_sizes.append(
            TableSize(sum(node.layer.slot_sizes), width, int(workspace_mb), self.gpus, rows)
        )

    def add_dense(self, params: parameters.DenseLayer) -> None:
        arguments = params.to_dict()
        if arguments["layer_type"] not in LAYER_TYPES:
            raise unsupported(f"Layer_t.{arguments['layer_type']}")
        if arguments["layer_type"] == "Softmax" and len(params.bottom_names) > 1:
            raise unsupported("Softmax with a mask")
        layer = LAYER_TYPES[arguments["layer_type"]].from_arguments(arguments)
        self.nodes.append(Node(layer, tuple(params.bottom_names), tuple(params.top_names)))

    def add_json(self, entries: list[dict[str, Any]], include_dense: bool) -> None:
        """Adds the layers of a graph's JSON file, of which the first is the data layer."""
        self.data = data_from_json(entries[0])
        for entry in entries[1:]:
            if entry["type"] in Embedding.TYPES.values():
                table = Node(Embedding.from_json(entry), (entry["bottom"],), (entry["top"],))
                stored = entry.get("optimizer")
                optimizer = as_optimizer(Optimizer.arguments_in_json(stored)) if stored else self.optimizer
                self._add_table(
                    table, optimizer, entry["sparse_embedding_hparam"].get("workspace_size_per_gpu_in_mb", 0)
                )
            elif include_dense:
                self.nodes.append(node_from_json(entry))

    def graph(self) -> Graph:
        """Builds and checks the graph of the layers added so far."""
        if self.data is None:
            raise ScriptError("the model has no Input. Add one first.")
        return Graph(self.data, self.nodes).with_explicit_reuse()
