"""HugeCTR's `Model` class, implemented on the embedded engine."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ctrforge.compat import equivalents, parameters
from ctrforge.compat.collection_files import CollectionFiles
from ctrforge.compat.embedding_collection import EmbeddingCollectionConfig
from ctrforge.compat.errors import ScriptError, as_script_errors, unsupported
from ctrforge.compat.evaluation import SUPPORTED_METRICS
from ctrforge.compat.files import ScriptFiles
from ctrforge.compat.fit import Fit
from ctrforge.compat.graph_builder import GraphBuilder
from ctrforge.compat.inspection import append_values, tensor_values
from ctrforge.compat.limits import LIMITS, LimitReached, hugectr_log, warn_once
from ctrforge.compat.optimizers import as_optimizer
from ctrforge.compat.step_runner import LearningRateScheduler, StepRunner
from ctrforge.engines.embedded.devices import first_device
from ctrforge.engines.embedded.network import Network
from ctrforge.engines.embedded.regularizer import ScriptRegularizer
from ctrforge.engines.embedded.state import State, TableSpec
from ctrforge.errors import GraphError
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import graph_to_json, reading_graph
from ctrforge.graph.summary import layer_table
from ctrforge.io.output_file import replacing_file
from ctrforge.io.paths import local_path, read_json
from ctrforge.log import log


class Model:
    """A model that a HugeCTR script builds, trains, evaluates and saves, with HugeCTR's methods."""

    @as_script_errors()
    def __init__(self, solver: Any, reader_params: Any, opt_params: Any, etc_params: Any = None) -> None:
        if etc_params is not None:
            raise unsupported("The embedding training cache")
        self._metric_names = [kind.name for kind in solver.metrics_spec]
        for name in self._metric_names:
            if name not in SUPPORTED_METRICS:
                raise unsupported(f"MetricsType.{name}")
        self._solver = solver
        self._runner = StepRunner(solver, reader_params)
        self._builder = GraphBuilder(
            as_optimizer(opt_params.to_dict()),
            gpus=sum(map(len, solver.vvgpu)),
            offset_slots=len(self._runner.train_options.slot_sizes),
        )
        self._device = first_device()
        _check_solver(solver, self._builder.gpus, str(self._device))
        self._train_calls = 0

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else unsupported(f"Model.{name}")

    @as_script_errors()
    def add(self, *positional: Any, **named: Any) -> None:
        """Adds one Input, embedding, embedding collection, dense layer or group of dense layers."""
        (item,) = [*positional, *named.values()]
        if self._runner.is_compiled:
            raise ScriptError("nothing can be added after Model.compile().")
        if isinstance(item, parameters.Input):
            self._builder.add_input(item)
        elif isinstance(item, parameters.SparseEmbedding):
            self._builder.add_table(item)
        elif isinstance(item, parameters.DenseLayer):
            self._builder.nodes += equivalents.dense_nodes(item.to_dict())
        elif isinstance(item, parameters.GroupDenseLayer):
            self._builder.nodes += equivalents.group_nodes(item.to_dict())
        elif isinstance(item, EmbeddingCollectionConfig):
            if not self._solver.use_embedding_collection:
                warn_once("HugeCTR needs use_embedding_collection=True in CreateSolver for a collection.")
            self._builder.add_collection(item)
        else:
            raise TypeError(
                "Model.add takes an Input, SparseEmbedding, EmbeddingCollectionConfig, DenseLayer or "
                f"GroupDenseLayer, not {item!r}."
            )

    @as_script_errors()
    def construct_from_json(self, graph_config_file: str, include_dense_network: bool) -> None:
        """Adds the layers of a graph's JSON file, with or without its dense network."""
        content = read_json(local_path(graph_config_file), GraphError)
        with reading_graph():
            self._builder.add_json(content["layers"], include_dense_network)

    @as_script_errors()
    def compile(self, loss_names: Sequence[str] = (), loss_weights: Sequence[float] = ()) -> None:
        """Builds the network from the added layers, and initialises its weights.

        `loss_weights` scale only the reported loss of the labels in `loss_names`, as in HugeCTR.
        """
        builder = self._builder
        graph = builder.graph()
        if len(loss_names) != len(loss_weights) or not set(loss_names) <= set(graph.data.labels):
            raise ScriptError(
                f"compile needs one loss weight for each loss name, "
                f"and each name must be among the labels {list(graph.data.labels)}."
            )
        if len(graph.losses) > 1 and self._metric_names != ["AUC"]:
            raise ScriptError("with several losses, metrics_spec may hold AUC only.")
        slots = sum(builder.inputs.slot_counts)
        # The keys of the other formats already include their offsets, and a collection's tables need none.
        needs_offsets = self._runner.train_options.format == "Parquet" and any(
            not table.adds_offsets for table in builder.embeddings
        )
        if needs_offsets and builder.lacks_offsets and slots > 1:
            warn_once(
                f"the reader's slot_size_array has {builder.offset_slots} sizes for {slots} slots, "
                "so equal ids in different columns share a row. "
                "Give a size for each slot, unless the ids already include their offsets."
            )

        # HugeCTR's seed 0 is a random one; its seed n is the trainer's n - 1.
        seed = self._solver.seed - 1 if self._solver.seed else secrets.randbits(63)
        tables = [
            TableSpec(
                table.optimizer,
                table.size.capacity * table.size.gpus or None,
                initial_limit=table.initial_limit,
            )
            for table in builder.tables
        ]
        state = State(graph, builder.optimizer, seed, self._device, tables, builder.gpus)
        state.regularizer = self._regularizer(graph)
        state.initialise_dense()
        network = Network(state)
        weights = {**builder.label_weights, **dict(zip(loss_names, loss_weights, strict=True))}
        network.loss_weights = np.array([weights.get(label, 1.0) for label in graph.data.labels])
        self._runner.attach(network, builder.inputs, builder.tables)

    def _regularizer(self, graph: Graph) -> ScriptRegularizer:
        """Builds the graph's regularizer, and warns where HugeCTR would ignore it or abort."""
        solver = self._solver
        gpus = self._builder.gpus
        regularizer = ScriptRegularizer(graph, self._device, gpus, solver.batchsize, solver.batchsize_eval)
        if regularizer.ignored_losses:
            warn_once(
                f"the regularizers of {regularizer.ignored_losses} have no effect: "
                "HugeCTR applies only that of the loss whose label's name sorts first. "
                f"Declare it on {regularizer.first_loss!r}."
            )
        if solver.use_cuda_graph and any(node.layer.lambda_ for node in graph.losses):
            warn_once(
                "on HugeCTR, a regularizer aborts the first step, as a CUDA graph can't record it. "
                "Pass use_cuda_graph=False to CreateSolver."
            )
        return regularizer

    @property
    def _compiled(self) -> Network:
        return self._runner.network

    @as_script_errors()
    def summary(self) -> None:
        """Prints a table of the model's layers."""
        sizes = [table.size for table in self._builder.tables]
        hugectr_log("Model Summary\n" + layer_table(self._builder.graph(), sizes))

    @as_script_errors()
    def graph_to_json(self, graph_config_file: str) -> None:
        """Writes the graph as HugeCTR's JSON file, which has no place for embedding collections."""
        embeddings = self._builder.embeddings
        sizes = [table.size for table in embeddings]
        if self._runner.is_compiled:
            held = self._compiled.state.growing_tables
            sizes = [size.covering(len(rows)) for size, rows in zip(sizes, held, strict=False)]
        text = graph_to_json(self._builder.stored_graph(), [table.optimizer for table in embeddings], sizes)
        with replacing_file(local_path(graph_config_file)) as file:
            file.write(text.encode())

    # Reading

    @as_script_errors()
    def start_data_reading(self) -> None:
        """Opens the training and evaluation data."""
        _ = self._runner.train_reader, self._runner.eval_reader

    def set_source(
        self, source: str | None = None, eval_source: str | None = None, keyset: Any = None
    ) -> None:
        """Restarts training or evaluation on another file list. This needs `repeat_dataset=False`."""
        if keyset is not None or isinstance(source, list):
            raise unsupported("The embedding training cache")
        if self._solver.repeat_dataset:
            raise ScriptError("set_source needs repeat_dataset=False.")
        self._runner.set_file_lists(source, eval_source)

    def get_data_reader_train(self) -> "DataReader":
        return DataReader(lambda file_list: self._runner.set_file_lists(train=file_list))

    def get_data_reader_eval(self) -> "DataReader":
        return DataReader(lambda file_list: self._runner.set_file_lists(evaluation=file_list))

    # Training and evaluating

    @as_script_errors()
    def fit(
        self,
        num_epochs: int = 0,
        max_iter: int = 2000,
        display: int = 200,
        eval_interval: int = 1000,
        snapshot: int = 10000,
        snapshot_prefix: str = "",
    ) -> None:
        """Trains for `max_iter` iterations, or for `num_epochs` if the solver has `repeat_dataset=False`.

        `display`, `eval_interval` and `snapshot` are the iterations between log lines, evaluations and saves.
        """
        self.start_data_reading()
        save_snapshot = partial(self.save_params_to_files, snapshot_prefix)
        Fit(self._runner, display, snapshot, save_snapshot).run(num_epochs, max_iter, eval_interval)

    @as_script_errors()
    def train(self, is_first_batch: bool = True) -> bool:
        """Trains on one batch at the current learning rate. Returns False at the end of an epoch."""
        self._train_calls += 1
        if LIMITS.steps(self._train_calls) < self._train_calls:
            raise LimitReached
        return self._runner.train_step()

    @as_script_errors()
    def eval(self, is_first_batch: bool = True) -> bool:
        """Scores one evaluation batch. Returns False at the end of data that doesn't repeat."""
        return self._runner.eval_step()

    def get_eval_metrics(self) -> list[tuple[str, float]]:
        """Returns the name and value of each metric, over the batches evaluated since the last call."""
        return self._runner.take_metrics()

    def get_current_loss(self) -> float:
        return self._runner.loss

    @as_script_errors()
    def check_out_tensor(self, tensor_name: str, tensor_type: Any) -> np.ndarray:
        """Returns a tensor's values for the latest training or evaluation batch, at the current weights."""
        batch = self._runner.latest_batches.get(tensor_type.name)
        if batch is None:
            step = "train" if tensor_type.name == "Train" else "eval"
            raise ScriptError(f"no batch has given {tensor_name!r} values yet. Call fit or {step} first.")
        return tensor_values(self._compiled.state, batch, tensor_name, tensor_type.name == "Evaluate")

    @as_script_errors()
    def export_predictions(self, output_prediction_file_name: str, output_label_file_name: str) -> None:
        """Appends the scores and the labels of the latest evaluation batch to two text files."""
        if len(self._builder.inputs.labels) > 1:
            raise ScriptError("export_predictions takes a model with one label. Use check_out_tensor.")
        if self._runner.latest_scored is None:
            hugectr_log("Reach end of eval dataset. Skip export prediction")
            return
        labels, scores = self._runner.latest_scored
        append_values(local_path(output_prediction_file_name), scores)
        append_values(local_path(output_label_file_name), labels)

    def set_learning_rate(self, lr: float) -> None:
        self._runner.learning_rate = lr

    def get_learning_rate_scheduler(self) -> LearningRateScheduler:
        return self._runner.scheduler

    @as_script_errors()
    def reset_learning_rate_scheduler(
        self,
        base_lr: float,
        warmup_steps: int = 1,
        decay_start: int = 0,
        decay_steps: int = 1,
        decay_power: float = 2.0,
        end_lr: float = 0.0,
    ) -> None:
        """Replaces the learning rate schedule with a new one, which starts at its first step."""
        decay = decay_start, decay_steps, decay_power, end_lr
        self._runner.scheduler = LearningRateScheduler(base_lr, warmup_steps, *decay)

    def freeze_dense(self) -> None:
        """Stops updating the dense weights, by giving them a learning rate of 0."""
        self._runner.is_dense_frozen = True

    def unfreeze_dense(self) -> None:
        self._runner.is_dense_frozen = False

    def freeze_embedding(self, embedding_name: str | None = None) -> None:
        """Stops updating the named embedding table, or all tables if none is named."""
        self._runner.frozen_tables.update(self._table_names(embedding_name))

    def unfreeze_embedding(self, embedding_name: str | None = None) -> None:
        self._runner.frozen_tables.difference_update(self._table_names(embedding_name))

    def _table_names(self, chosen: str | None = None) -> list[str]:
        """The names of all embedding tables, or only `chosen` after checking that it exists."""
        names = [table.node.name for table in self._builder.tables]
        if chosen is not None and chosen not in names:
            raise ScriptError(f"there is no embedding {chosen!r} among {names}.")
        return names if chosen is None else [chosen]

    # Saving and loading

    @property
    def _files(self) -> ScriptFiles:
        return ScriptFiles(self._compiled.state, self._builder.embeddings)

    def _by_table(self, files: Sequence[str] | Mapping[str, str]) -> Iterator[tuple[int, Path]]:
        """Yields each table's position and file, from a list in table order or a mapping by table name."""
        names = [table.node.name for table in self._builder.embeddings]
        if not isinstance(files, Mapping) and (isinstance(files, str) or len(files) != len(names)):
            raise ScriptError(f"give a list with one file for each of the embeddings {names}, not {files!r}.")
        by_name = files if isinstance(files, Mapping) else dict(zip(names, files, strict=True))
        for name, file in by_name.items():
            yield names.index(self._table_names(name)[0]), local_path(file)

    @as_script_errors()
    def save_params_to_files(self, prefix: str, iter: int = 0) -> None:
        """Saves the weights and optimizer states under HugeCTR's file names for `prefix` and `iter`."""
        self._files.save(prefix, iter)

    @as_script_errors()
    def load_dense_weights(self, dense_model_file: str) -> None:
        self._files.load_dense(local_path(dense_model_file))

    @as_script_errors()
    def load_dense_optimizer_states(self, dense_opt_states_file: str) -> None:
        self._files.load_dense_states(local_path(dense_opt_states_file))

    @as_script_errors()
    def load_sparse_weights(
        self, sparse_embedding_files: Any = (), sparse_embedding_files_map: Any = None
    ) -> None:
        """Loads embedding tables from their folders, given in table order or by table name."""
        for position, folder in self._by_table(sparse_embedding_files_map or sparse_embedding_files):
            self._files.load_table(position, folder)

    @as_script_errors()
    def load_sparse_optimizer_states(
        self, sparse_opt_states_files: Any = (), sparse_opt_states_files_map: Any = None
    ) -> None:
        """Loads the optimizer states of embedding tables whose weights are already loaded."""
        for position, file in self._by_table(sparse_opt_states_files_map or sparse_opt_states_files):
            self._files.load_table_states(position, file)

    @as_script_errors()
    def embedding_dump(self, path: str, table_names: Sequence[str] = ()) -> None:
        """Saves the named tables of the embedding collections, or else all, without optimizer states."""
        self._collection_files.dump(local_path(path), table_names, self._solver.i64_input_key)

    @as_script_errors()
    def embedding_load(self, path: str, table_names: Sequence[str] = ()) -> None:
        """Loads the named tables of the embedding collections, or else all. A mistake loads none of them."""
        self._collection_files.load(local_path(path), table_names)

    @property
    def _collection_files(self) -> CollectionFiles:
        return CollectionFiles(self._compiled.state, self._builder.collections)


class DataReader:
    """The handle that `Model.get_data_reader_train` and `Model.get_data_reader_eval` return."""

    def __init__(self, restart: Callable[[str], None]) -> None:
        self._restart = restart

    def set_source(self, file_name: str = "") -> None:
        """Restarts reading at the first row of the named file list, or else of the current one."""
        self._restart(file_name)

    def __getattr__(self, name: str) -> Any:
        raise unsupported(f"DataReader.{name}")


def _check_solver(solver: Any, gpus: int, device: str) -> None:
    """Checks that the batch divides among the GPUs, and logs how this run differs from HugeCTR's."""
    if not gpus or solver.batchsize % gpus:
        raise ScriptError(f"batchsize {solver.batchsize} does not divide among the {gpus} GPUs of vvgpu.")
    if gpus > 1 or device == "cpu":
        log.info(f"vvgpu={solver.vvgpu} is folded onto one device ({device}), with the same global batch")
    if solver.use_mixed_precision:
        warn_once("use_mixed_precision is ignored: everything is computed in float32.")
