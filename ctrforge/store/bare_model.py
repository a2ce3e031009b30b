"""Opens a model folder that HugeCTR itself wrote, which has no ctrforge manifest."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Provenance
from ctrforge.errors import CtrforgeError, DataError, GraphError, ModelError, listing
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import layers_from_json, reading_graph
from ctrforge.graph.layers.crossing import MultiCross
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.io.paths import read_json
from ctrforge.log import log
from ctrforge.store import key_layout
from ctrforge.store.model import METRICS_FILE, MODEL_FORMAT, Model
from ctrforge.store.weights import ModelFiles, Weights, check_count

_BATCHES_SAMPLED = 20


class BareModel(Model):
    """A model in HugeCTR's own files, without a manifest.

    Those files name no columns, so the dataset `data` supplies them in order. They also don't say whether
    slot offsets were added to the ids, so that is inferred from the stored keys. For a model with offsets,
    `gpu_counts` is None. Otherwise it has, for each table, the number of GPUs that trained it.
    """

    def __init__(self, root: Path, data: Dataset, slot_sizes: Sequence[int] = ()) -> None:
        self.root = root
        self.provenance = Provenance()
        self.files = _find_files(root)
        if (root / METRICS_FILE).exists():
            log.warning(
                f"{root} has lost its {MODEL_FORMAT.manifest_name}, so neither files nor data are verified."
            )
        self.graph_file = _find_graph(root, self.files)
        graph, table_numbers = _read_in_input_order(self.graph_file)
        self.files = replace(self.files, table_numbers=table_numbers)
        self.graph = _with_projection(graph, root / self.files.dense)
        self._stored = super().weights(mapped=True)
        for position, (rows, source) in enumerate(
            zip(self._stored.tables, self.graph.data.sparse, strict=True)
        ):
            if rows.slots is not None and ((rows.slots < 0) | (rows.slots >= len(source.max_keys))).any():
                raise ModelError(
                    f"{root / self.files.table(position)}/slot_id names a slot that the graph lacks."
                )

        # Slot sizes serve only to compute offsets, so a model that evidently has no offsets needs no sizes.
        self.gpu_counts: list[int] | None = None
        is_raw = any(map(key_layout.lacks_offsets, self._stored.tables))
        sizes = slot_sizes or ([1] * len(data.categorical) if is_raw else ())
        self.schema = self.graph.data.bind_columns(data.schema(sizes), str(data.source))
        if is_raw:
            self._check_no_slot_has_offsets(data, slot_sizes)
        if is_raw or not self._fits_offsets(data):
            self._drop_offsets()

    def _check_no_slot_has_offsets(self, data: Dataset, slot_sizes: Sequence[int]) -> None:
        """Refuses a model in which only the first slots have offsets.

        HugeCTR trains such a model when its reader's `slot_size_array` is too short.
        """
        sizes = list(slot_sizes) or [data.provenance.cardinalities.get(name, 0) for name in data.categorical]
        rows = self._stored.tables[0]
        keys = rows.keys[:0] if rows.slots is None else rows.keys[rows.slots == 1]
        if len(keys) and sizes[0] <= keys.min() and sizes[1] <= keys.max() < sizes[0] + sizes[1]:
            raise ModelError(
                f"{self.root} was trained with offsets for only some slots. "
                "Score it with its own script, under `ctrforge run`."
            )

    def _fits_offsets(self, data: Dataset) -> bool:
        """Whether the stored keys are best explained as ids plus the schema's slot offsets."""
        fits = True
        tables = zip(self._stored.tables, self.schema.sparse, self.schema.offsets, strict=True)
        for position, (rows, slots, offsets) in enumerate(tables):
            sizes = [slot.size for slot in slots]
            # Keys that ascend from slot to slot imply offsets, unless the data's own ids ascend in that way.
            may_be_ids = rows.slots is None or _ids_ascend(data, [slot.name for slot in slots])
            may_be_ids = may_be_ids and rows.keys.max(initial=0) < max(sizes)
            if key_layout.has_offsets(rows, sizes, offsets):
                if not may_be_ids:
                    return True
            elif may_be_ids:
                fits = False
            else:
                raise DataError(
                    f"the keys in {self.root / self.files.table(position)} don't fit the slot sizes of "
                    f"{data.source}. Give the --slot_size_array that the model was trained with."
                )
        # The keys fit both layouts, so choose the one that finds more of the data's keys in the tables.
        plain = replace(self.schema, fixed_offsets=[[0] * len(group) for group in self.schema.sparse])
        shares = [
            key_layout.share_of_keys_found(self._stored, data, s, _BATCHES_SAMPLED)
            for s in (self.schema, plain)
        ]
        return fits and shares[0] >= shares[1]

    def _drop_offsets(self) -> None:
        """Changes the schema to make keys as HugeCTR does without slot offsets, and warns of that."""
        tables = list(zip(self._stored.tables, map(len, self.schema.sparse), strict=True))
        self.gpu_counts = [key_layout.gpu_count(rows, slot_count) for rows, slot_count in tables]
        offsets = [
            key_layout.space_offsets(np.arange(slot_count), gpus).tolist()
            for (_, slot_count), gpus in zip(tables, self.gpu_counts, strict=True)
        ]
        self.schema = replace(self.schema, fixed_offsets=offsets)
        gpus = max(self.gpu_counts)
        is_certain = any(rows.slots is not None for rows in self._stored.tables)
        on_gpus = f" on {gpus} GPUs" if gpus > 1 else ""
        remedy = "" if is_certain else " If it did have offsets, give its --slot_size_array."
        log.warning(
            f"{self.root} was trained without slot offsets{on_gpus}, so equal ids in different columns "
            f"share rows. It is read as it was trained.{remedy}"
        )

    def weights(self, mapped: bool = False) -> Weights:
        if self.gpu_counts is None:
            return self._stored
        return replace(
            self._stored, tables=list(map(key_layout.in_key_spaces, self._stored.tables, self.gpu_counts))
        )

    def weights_with_offsets(
        self, sizes: Sequence[Sequence[int]], offsets: Sequence[Sequence[int]]
    ) -> Weights:
        """The weights, rekeyed if need be for the given slot sizes and offsets. Scores stay the same."""
        if self.gpu_counts is None:
            return self._stored
        tables = map(key_layout.with_offsets, self._stored.tables, sizes, offsets, self.gpu_counts)
        return replace(self._stored, tables=list(tables))


def _ids_ascend(data: Dataset, columns: Sequence[str]) -> bool:
    """Whether, in the first data file, each column's ids all lie above those of the column before it."""
    ranges = [data.parts[0].integer_ranges.get(name, (0, 0)) for name in columns]
    return all(high < low for (_, high), (low, _) in itertools.pairwise(ranges))


def _find_files(root: Path) -> ModelFiles:
    """Finds the model's weight files: iteration 0, which a script saves at its end, or else the latest."""
    matches = (re.fullmatch(r"(.*?)(?<!_opt)_dense_(\d+)\.model", file.name) for file in root.iterdir())
    found = [ModelFiles(match[1], int(match[2])) for match in matches if match]
    names = sorted({files.name for files in found})
    if not names:
        raise ModelError(
            f"{root} has neither {MODEL_FORMAT.manifest_name} nor HugeCTR's NAME_dense_0.model. "
            "Give the folder of a saved model."
        )
    if len(names) > 1:
        raise ModelError(f"{root} holds several models: {listing(names)}. Give each a folder of its own.")
    chosen = max(found, key=lambda files: (files.iteration == 0, files.iteration))
    if len(found) > 1:
        log.info(f"of the {len(found)} sets of weights in {root}, reading {chosen.dense}")
    return chosen


def _find_graph(root: Path, files: ModelFiles) -> Path:
    """Finds the model's graph: NAME.json, or else the only graph among the folder's JSON files."""
    if (root / files.graph).exists():
        return root / files.graph
    graphs = [file for file in sorted(root.glob("*.json")) if _is_graph(file)]
    if len(graphs) != 1:
        raise ModelError(
            f"{root} has no {files.graph}. Write it with Model.graph_to_json, or rename the graph."
        )
    return graphs[0]


def _is_graph(file: Path) -> bool:
    try:
        return read_json(file, ModelError)["layers"][0]["type"] == "Data"
    except (CtrforgeError, LookupError, TypeError):
        return False


def _read_in_input_order(file: Path) -> tuple[Graph, tuple[int, ...]]:
    """Reads a graph, and sorts its embeddings by their sparse inputs. A script may add them in any order.

    Also returns each embedding's position in the file, unless all are in their places already.
    """
    try:
        with reading_graph():
            inputs, nodes = layers_from_json(read_json(file, ModelError))
            tables = [node for node in nodes if isinstance(node.layer, Embedding)]
            others = [node for node in nodes if not isinstance(node.layer, Embedding)]
            positions = {source.name: n for n, source in enumerate(inputs.sparse)}
            order = sorted(range(len(tables)), key=lambda n: positions.get(tables[n].bottoms[0], 0))
            graph = Graph(inputs, [*(tables[n] for n in order), *others])
    except GraphError as error:
        raise ModelError(f"{file}: {error}") from None
    return graph, () if order == sorted(order) else tuple(order)


def _with_projection(graph: Graph, dense_file: Path) -> Graph:
    """Restores the `projection_dim` of a graph's only MultiCross layer from the dense file's size.

    HugeCTR's `graph_to_json` leaves that field out.
    """
    crosses = [(node, node.layer) for node in graph.nodes if isinstance(node.layer, MultiCross)]
    extra = check_count(dense_file, "<f4") - graph.dense_parameter_count
    if len(crosses) != 1 or crosses[0][1].projection_dim or extra <= 0:
        return graph
    node, layer = crosses[0]
    vector_weights = layer.num_layers * graph.shapes[node.name][1]
    rank, remainder = divmod(extra + vector_weights, 2 * vector_weights)
    if remainder:
        return graph
    projected = replace(node, layer=replace(layer, projection_dim=rank))
    return Graph(
        graph.data, [*graph.tables, *(projected if other is node else other for other in graph.nodes)]
    )
