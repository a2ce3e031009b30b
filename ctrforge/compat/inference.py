"""HugeCTR's `hugectr.inference` module, implemented on the embedded engine."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ctrforge.compat.errors import ScriptError, as_script_errors, unsupported
from ctrforge.compat.evaluation import mean_auc
from ctrforge.compat.graph_builder import GraphBuilder
from ctrforge.compat.inspection import tensor_values
from ctrforge.compat.limits import LIMITS, warn_once
from ctrforge.compat.parameters import InferenceParams, VolatileDatabaseParams
from ctrforge.compat.readers.batches import BatchReader
from ctrforge.compat.readers.options import ReaderOptions, check_file_system
from ctrforge.data.batch import Batch, Keys, offsets_of, spans
from ctrforge.engines.embedded.devices import first_device
from ctrforge.engines.embedded.network import Network
from ctrforge.engines.embedded.state import State
from ctrforge.errors import GraphError, ModelError
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import reading_graph
from ctrforge.io.paths import local_path, read_json
from ctrforge.metrics.stream import Scored
from ctrforge.optimizer import Optimizer
from ctrforge.store import key_layout
from ctrforge.store.weights import TableRows, Weights, read_array, read_statistics, read_table

__all__ = [
    "CreateInferenceSession",
    "InferenceModel",
    "InferenceParams",
    "InferenceSession",
    "VolatileDatabaseParams",
]


def __getattr__(name: str) -> Any:
    raise AttributeError(name) if name.startswith("_") else unsupported(f"hugectr.inference.{name}")


def _read_weights(graph: Graph, params: InferenceParams) -> Weights:
    """Reads the weight files that `params` names."""
    if len(params.sparse_model_files) != len(graph.tables):
        raise ScriptError(
            f"the graph has {len(graph.tables)} tables, "
            f"but sparse_model_files lists {len(params.sparse_model_files)}."
        )
    tables = []
    for node, folder in zip(graph.tables, map(local_path, params.sparse_model_files), strict=True):
        has_slots = (folder / "slot_id").exists()  # inference can do without them
        tables.append(
            read_table(Path, str(folder), node.layer if has_slots else replace(node.layer, shard_by="key"))
        )
    statistics = [
        np.array([[0], [1]], np.float32).repeat(graph.shapes[n.name][1], 1) for n in graph.batch_norms
    ]
    if statistics and params.non_trainable_params_file:
        statistics = read_statistics(local_path(params.non_trainable_params_file), graph)
    elif statistics:
        warn_once("without non_trainable_params_file, BatchNorm scores without its trained statistics.")
    return Weights(
        read_array(local_path(params.dense_model_file), "<f4", graph.dense_parameter_count),
        statistics,
        tables,
    )


class _InferenceBase:
    """The loading of a saved model and the scoring of file lists, for both inference classes."""

    @as_script_errors()
    def __init__(self, model_config_path: str, inference_params: InferenceParams) -> None:
        params = self._params = inference_params
        if any(params.default_value_for_each_table):
            raise unsupported("A default_value_for_each_table other than 0")
        if (
            params.use_gpu_embedding_cache
            and params.hit_rate_threshold < 1
            and params.cache_size_percentage < 1
        ):
            warn_once(
                "on HugeCTR, a hit_rate_threshold below 1 lets trained keys that miss the GPU cache "
                "be read as zeros. Here every key is found."
            )
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,120}", params.model_name):
            warn_once(
                f"on HugeCTR, inference aborts on the model_name {params.model_name!r}. "
                "Use 1 to 120 ASCII letters, digits, underscores and hyphens."
            )
        file = local_path(model_config_path)
        self._builder = GraphBuilder(Optimizer("sgd"), gpus=1)
        try:
            with reading_graph():
                self._builder.add_json(
                    read_json(file, ModelError)["layers"], include_dense=True, trains=False
                )
                self._graph = self._builder.graph()
        except GraphError as error:
            raise ModelError(f"{file}: {error}") from None
        self._latest_batch: Batch | None = None
        weights = _read_weights(self._graph, params)
        self._tables: Sequence[TableRows] = weights.tables
        self._network = Network(State.for_scoring(self._graph, weights, first_device()))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else unsupported(f"{type(self).__name__}.{name}")

    @as_script_errors()
    def _score(
        self,
        batches: int,
        file_list: str,
        reader_type: Any,
        check_type: Any,
        slot_sizes: Sequence[int],
        source_params: Any,
    ) -> list[Scored]:
        """Returns the labels and scores of `batches` batches, repeating the file list if it is shorter."""
        check_file_system(source_params)
        if reader_type.name not in ("Parquet", "Norm"):
            raise unsupported(f"Inference with DataReaderType_t.{reader_type.name}")
        size = self._params.max_batchsize
        options = ReaderOptions(
            reader_type.name, self._params.i64_input_key, list(slot_sizes), check_type.name == "Sum"
        )
        if options.format == "Parquet":
            self._warn_of_mismatched_offsets(options)
        reader = BatchReader(file_list, self._builder.inputs, options, size, repeat=True)
        with contextlib.closing(reader):
            if batches * size >= reader.rows + size:
                warn_once(
                    f"{batches} batches of {size} go round the {reader.rows:,} rows of {file_list} again."
                )
            read = filter(None, (reader.read() for _ in range(batches)))
            return [(batch.labels, self._scores(batch)) for batch in read]

    def _scores(self, batch: Batch) -> np.ndarray:
        """Scores a batch that has the keys of each of the script's sparse inputs."""
        sparse = tuple(table.lookups[0].keys(batch) for table in self._builder.tables)
        self._latest_batch = replace(batch, sparse=sparse)
        return self._network.scores(self._latest_batch)

    def _warn_of_mismatched_offsets(self, options: ReaderOptions) -> None:
        """Warns if the tables' keys show that the model was trained with other slot offsets."""
        counts = self._builder.inputs.slot_counts
        for rows, table in zip(self._tables, self._builder.tables, strict=True):
            position = table.lookups[0].position
            offsets = options.offsets(counts)[position]
            table_sizes = options.slot_sizes[sum(counts[:position]) :][: len(offsets)]
            if len(table_sizes) == len(offsets) and not key_layout.has_offsets(rows, table_sizes, offsets):
                warn_once(
                    "slot_size_array is given to evaluation, "
                    "but the model was not trained with those offsets. "
                    "Most keys will be unknown and read as zeros. "
                    "Give the training reader the same slot_size_array."
                )
            elif (
                not table_sizes
                and len(offsets) > 1
                and rows.slots is not None
                and not key_layout.lacks_offsets(rows)
            ):
                warn_once(
                    "the model's keys include slot offsets, but evaluation has no slot_size_array. "
                    "Give slot_size_array, unless the ids in the data already include the offsets."
                )


class InferenceSession(_InferenceBase):
    """HugeCTR's `InferenceSession`, which scores file lists or rows in memory with a saved model."""

    def evaluate(
        self,
        num_batches: int,
        source: str,
        data_reader_type: Any,
        check_type: Any,
        slot_size_array: Sequence[int] = (),
        num_samples: int = 0,
        data_source_params: Any = None,
    ) -> float:
        """Returns the AUC over `num_batches` batches of the file list `source`."""
        batches = LIMITS.eval_batches(num_batches)
        return mean_auc(
            self._score(batches, source, data_reader_type, check_type, slot_size_array, data_source_params)
        )

    def predict(self, *positional: Any, **named: Any) -> Any:
        """Returns scores for a file list, or for `dense_feature`, `embeddingcolumns` and `row_ptrs`."""
        from_memory = "row_ptrs" in named or (len(positional) == 3 and not named)
        return (self._predict_rows if from_memory else self._predict_files)(*positional, **named)

    def _predict_files(
        self,
        num_batches: int,
        source: str,
        data_reader_type: Any,
        check_type: Any,
        slot_size_array: Sequence[int] = (),
        num_samples: int = 0,
        data_source_params: Any = None,
    ) -> np.ndarray:
        scored = self._score(
            num_batches, source, data_reader_type, check_type, slot_size_array, data_source_params
        )
        scores = np.concatenate([scores for _, scores in scored])
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def _predict_rows(
        self, dense_feature: Sequence[float], embeddingcolumns: Sequence[int], row_ptrs: Sequence[int]
    ) -> list[float]:
        """Scores rows that are given as flat lists.

        `row_ptrs` holds CSR offsets for one table after another, each starting from 0. The keys in
        `embeddingcolumns` are ordered by row, and by table within a row.
        """
        data = self._builder.inputs
        keys = np.asarray(embeddingcolumns, np.int64)
        counts = data.slot_counts
        pointers = np.asarray(row_ptrs, np.int64)
        rows, extra = divmod(len(pointers) - len(counts), sum(counts))
        offsets = np.split(pointers, np.cumsum([rows * count + 1 for count in counts])[:-1])
        fits = (
            0 < rows <= self._params.max_batchsize
            and not extra
            and len(dense_feature) == rows * data.dense_width
        )
        if (
            not fits
            or any(o[0] or (np.diff(o) < 0).any() for o in offsets)
            or sum(o[-1] for o in offsets) != len(keys)
        ):
            raise ScriptError(
                f"predict takes up to max_batchsize rows, each with {data.dense_width} dense values, "
                "and row_ptrs that rise from 0 to the number of keys, table by table. "
                f"Each table needs rows * slots + 1 row_ptrs, and the tables have {counts} slots."
            )
        lengths = np.stack([np.diff(o[::count]) for o, count in zip(offsets, counts, strict=True)], axis=1)
        starts = offsets_of(lengths)[:-1].reshape(lengths.shape)
        sparse = tuple(
            Keys(keys[spans(starts[:, n], lengths[:, n])], count, offsets[n].copy())
            for n, count in enumerate(counts)
        )
        dense = np.asarray(dense_feature, np.float32).reshape(rows, data.dense_width)
        batch = Batch(np.zeros((rows, data.label_width), np.float32), dense, sparse)
        return self._scores(batch).reshape(-1).tolist()

    def refresh_embedding_cache(self) -> None:
        """Does nothing, because the embedded engine has no embedding cache."""


class InferenceModel(_InferenceBase):
    """HugeCTR's `InferenceModel`, which scores file lists with a saved model."""

    def predict(
        self,
        num_batches: int,
        source: str,
        data_reader_type: Any,
        check_type: Any,
        slot_size_array: Sequence[int] = (),
        data_source_params: Any = None,
        reading_file_sequentially: bool = True,
    ) -> np.ndarray:
        """Returns a [rows, labels] array of scores for `num_batches` batches of the file list `source`."""
        scored = self._score(
            num_batches, source, data_reader_type, check_type, slot_size_array, data_source_params
        )
        return np.concatenate([scores for _, scores in scored])

    def evaluate(
        self,
        num_batches: int,
        source: str,
        data_reader_type: Any,
        check_type: Any,
        slot_size_array: Sequence[int] = (),
        data_source_params: Any = None,
        reading_file_sequentially: bool = True,
    ) -> float:
        """Returns the AUC over `num_batches` batches of the file list `source`."""
        batches = LIMITS.eval_batches(num_batches)
        return mean_auc(
            self._score(batches, source, data_reader_type, check_type, slot_size_array, data_source_params)
        )

    @as_script_errors()
    def check_out_tensor(self, tensor_name: str) -> np.ndarray:
        """Returns a tensor's values for the latest batch that was scored."""
        if self._latest_batch is None:
            raise ScriptError(f"no batch has given {tensor_name!r} values yet. Call predict first.")
        return tensor_values(self._network.state, self._latest_batch, tensor_name, as_scores=False)


CreateInferenceSession = InferenceSession
