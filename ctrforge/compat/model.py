"""`hugectr.Model` on the embedded engine."""

import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ctrforge.compat import parameters
from ctrforge.compat.errors import ScriptError, as_script_errors, unsupported
from ctrforge.compat.evaluation import SUPPORTED_METRICS, Evaluation
from ctrforge.compat.files import ScriptFiles
from ctrforge.compat.fit import Fit
from ctrforge.compat.graph_builder import GraphBuilder, as_optimizer
from ctrforge.compat.limits import LIMITS, LimitReached, report, warn_once
from ctrforge.compat.source import KeyRules, Source, check_reader
from ctrforge.engines.embedded.devices import first_device
from ctrforge.engines.embedded.network import Network
from ctrforge.engines.embedded.regularizer import ScriptRegularizer
from ctrforge.engines.embedded.state import State, TableSpec
from ctrforge.errors import GraphError
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import graph_to_json, reading_graph
from ctrforge.graph.summary import layer_table
from ctrforge.io.paths import local_path, read_json, replacing_file
from ctrforge.log import log
from ctrforge.optimizer import Schedule


class LearningRateScheduler:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._step = schedule, 0

    def get_next(self) -> float:
        self._step += 1
        return self._schedule.rate(self._step)


class Model:
    @as_script_errors()
    def __init__(self, solver: Any, reader_params: Any, opt_params: Any, etc_params: Any = None) -> None:
        if etc_params is not None:
            raise unsupported("The embedding training cache")
        check_reader(reader_params.data_reader_type, reader_params.data_source_params)
        self._metric_names = [kind.name for kind in solver.metrics_spec]
        for name in set(self._metric_names) - set(SUPPORTED_METRICS):
            raise unsupported(f"MetricsType.{name}")
        self._solver, self._reader = solver, reader_params
        source = reader_params.source
        self._lists = source if isinstance(source, str) else source[0], reader_params.eval_source
        self._blueprint = GraphBuilder(as_optimizer(opt_params.plain()), gpus=sum(map(len, solver.vvgpu)))
        self._device = first_device()
        _announce(solver, self._blueprint.gpus, str(self._device))

        self._network: Network | None = None
        self._rate, self._loss, self._own_steps = solver.lr, 0.0, 0
        self._frozen: set[str | None] = set()
        self._evaluation = Evaluation()
        schedule = (
            getattr(solver, n)
            for n in ("warmup_steps", "decay_start", "decay_steps", "decay_power", "end_lr")
        )
        self.reset_learning_rate_scheduler(solver.lr, *schedule)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else unsupported(f"Model.{name}")

    @as_script_errors()
    def add(self, *positional: Any, **named: Any) -> None:
        (item,) = [*positional, *named.values()]
        if self._network:
            raise ScriptError("nothing can be added after Model.compile().")
        if isinstance(item, parameters.Input):
            self._blueprint.add_input(item)
        elif isinstance(item, parameters.SparseEmbedding):
            self._blueprint.add_table(item)
        elif isinstance(item, parameters.DenseLayer):
            self._blueprint.add_dense(item)
        else:
            raise TypeError(f"Model.add takes an Input, SparseEmbedding or DenseLayer, not {item!r}.")

    @as_script_errors()
    def construct_from_json(self, graph_config_file: str, include_dense_network: bool) -> None:
        content = read_json(local_path(graph_config_file), GraphError)
        with reading_graph():
            self._blueprint.add_json(content["layers"], include_dense_network)

    @as_script_errors()
    def compile(self, loss_names: Sequence[str] = (), loss_weights: Sequence[float] = ()) -> None:
        plan, graph = self._blueprint, self._blueprint.graph()
        if len(loss_names) != len(loss_weights) or not set(loss_names) <= set(graph.data.labels):
            raise ScriptError(
                f"compile takes one weight for each of some labels among {list(graph.data.labels)}."
            )
        if len(graph.losses) > 1 and self._metric_names != ["AUC"]:
            raise ScriptError("with several losses, metrics_spec may hold AUC only.")
        sizes = list(self._reader.slot_size_array)
        if len(sizes) < sum(graph.data.slot_counts) > 1:
            warn_once(
                f"the reader's slot_size_array has {len(sizes)} sizes for {sum(graph.data.slot_counts)} "
                "slots, so "
                "equal ids in different columns share a row. "
                "That is right only if the ids include their offsets."
            )
        # With offsets no key is in two slots, so separate key spaces would change nothing.
        shared = len(sizes) < sum(graph.data.slot_counts)
        spaces = [plan.gpus if shared and node.layer.shard_by == "slot" else 1 for node in graph.tables]
        self._key_rules = KeyRules(sizes, self._solver.i64_input_key, spaces)

        capacities = [size.capacity * size.gpus or None for size in plan.table_sizes]
        # HugeCTR's seed 0 is a random one; its seed n is the trainer's n - 1.
        seed = self._solver.seed - 1 if self._solver.seed else secrets.randbits(63)
        tables = list(map(TableSpec, plan.table_optimizers, capacities))
        state = State(graph, plan.optimizer, seed, self._device, tables, plan.gpus)
        state.regularizer = self._regularizer(graph)
        state.initialise_dense()
        self._network = Network(state)
        weights = {**plan.label_weights, **dict(zip(loss_names, loss_weights, strict=True))}
        self._network.loss_weights = np.array([weights.get(label, 1.0) for label in graph.data.labels])

    def _regularizer(self, graph: Graph) -> ScriptRegularizer:
        solver, gpus = self._solver, self._blueprint.gpus
        regularizer = ScriptRegularizer(graph, self._device, gpus, solver.batchsize, solver.batchsize_eval)
        if regularizer.ignored_losses:
            warn_once(
                f"the regularizers of {regularizer.ignored_losses} have no effect: HugeCTR applies only that "
                f"of the loss whose label's name sorts first. Declare it on {regularizer.first_loss!r}."
            )
        if solver.use_cuda_graph and any(node.layer.lambda_ for node in graph.losses):
            warn_once(
                "on HugeCTR, a regularizer aborts the first step, as a CUDA graph can't record it. "
                "Pass use_cuda_graph=False to CreateSolver."
            )
        return regularizer

    @property
    def _compiled(self) -> Network:
        if self._network is None:
            raise ScriptError("call Model.compile() first.")
        return self._network

    @as_script_errors()
    def summary(self) -> None:
        report("Model Summary\n" + layer_table(self._blueprint.graph(), self._blueprint.table_sizes))

    @as_script_errors()
    def graph_to_json(self, graph_config_file: str) -> None:
        plan = self._blueprint
        sizes = [
            size.covering(len(table)) for size, table in zip(plan.table_sizes, self._tables(), strict=False)
        ]
        text = graph_to_json(plan.graph(), plan.table_optimizers, sizes or plan.table_sizes)
        with replacing_file(local_path(graph_config_file)) as file:
            file.write(text.encode())

    def _tables(self) -> Sequence[Any]:
        return self._network.state.tables if self._network else []

    # Reading

    def _open(self, file_list: str, batch_size: int) -> Source:
        data = self._compiled.state.graph.data
        return Source(file_list, data, self._key_rules, batch_size, self._solver.repeat_dataset)

    @cached_property
    def _train_source(self) -> Source:
        return self._open(self._lists[0], self._solver.batchsize)

    @cached_property
    def _eval_source(self) -> Source:
        solver = self._solver
        source = self._open(self._lists[1], solver.batchsize_eval)
        if (
            solver.repeat_dataset
            and (wanted := solver.max_eval_batches * solver.batchsize_eval) > source.rows
        ):
            warn_once(
                f"an evaluation reads {wanted:,} rows of {source.rows:,}, so it counts some rows again."
            )
        batches = math.ceil(source.rows / solver.batchsize_eval)
        if not solver.repeat_dataset and solver.max_eval_batches and batches % solver.max_eval_batches == 0:
            warn_once(
                "an evaluation ends exactly where the data does, so the next is empty. "
                "Raise max_eval_batches."
            )
        return source

    @as_script_errors()
    def start_data_reading(self) -> None:
        _ = self._train_source, self._eval_source

    def set_source(
        self, source: str | None = None, eval_source: str | None = None, keyset: Any = None
    ) -> None:
        if keyset is not None or isinstance(source, list):
            raise unsupported("The embedding training cache")
        if self._solver.repeat_dataset:
            raise ScriptError("set_source needs repeat_dataset=False.")
        self._use_lists(source, eval_source)

    def _use_lists(self, train: str | None, evaluation: str | None) -> None:
        self._lists = train or self._lists[0], evaluation or self._lists[1]
        for name, given in (("_train_source", train), ("_eval_source", evaluation)):
            if given is not None and name in vars(self):
                vars(self).pop(name).close()

    def get_data_reader_train(self) -> "DataReader":
        return DataReader(lambda file_list: self._use_lists(file_list, None))

    def get_data_reader_eval(self) -> "DataReader":
        return DataReader(lambda file_list: self._use_lists(None, file_list))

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
        self.start_data_reading()
        Fit(self, display, snapshot, snapshot_prefix).run(num_epochs, max_iter, eval_interval)

    @as_script_errors()
    def train(self, is_first_batch: bool = True) -> bool:
        """One step at the current learning rate. False at the end of an epoch."""
        self._own_steps += 1
        if LIMITS.steps(self._own_steps) < self._own_steps:
            raise LimitReached
        return self._step()

    def _step(self) -> bool:
        network, batch = self._compiled, self._train_source.read()
        if batch is None or (len(batch) < self._solver.batchsize and self._solver.drop_incomplete_batch):
            return False
        names = [None, *(node.name for node in network.state.graph.tables)]
        dense_rate, *table_rates = (0.0 if name in self._frozen else self._rate for name in names)
        self._loss = LIMITS.last_loss = network.train(batch, dense_rate, table_rates)
        return True

    @as_script_errors()
    def eval(self, is_first_batch: bool = True) -> bool:
        """Scores one batch. False at the end of a source that doesn't repeat."""
        batch = self._eval_source.read()
        if batch is not None:
            self._evaluation.add(batch.labels, *self._compiled.scores_and_loss(batch))
        return batch is not None

    def get_eval_metrics(self) -> list[tuple[str, float]]:
        finished, self._evaluation = self._evaluation, Evaluation()
        return finished.metrics(self._metric_names)

    def get_current_loss(self) -> float:
        return self._loss

    def set_learning_rate(self, lr: float) -> None:
        self._rate = lr

    def get_learning_rate_scheduler(self) -> LearningRateScheduler:
        return self._scheduler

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
        schedule = Schedule(base_lr, warmup_steps, decay_start, decay_steps, decay_power, end_lr)
        self._scheduler = LearningRateScheduler(schedule)

    def freeze_dense(self) -> None:
        self._frozen.add(None)

    def unfreeze_dense(self) -> None:
        self._frozen.discard(None)

    def freeze_embedding(self, embedding_name: str | None = None) -> None:
        self._frozen.update(self._table_names(embedding_name))

    def unfreeze_embedding(self, embedding_name: str | None = None) -> None:
        self._frozen.difference_update(self._table_names(embedding_name))

    def _table_names(self, chosen: str | None = None) -> list[str]:
        names = [node.name for node in self._blueprint.graph().tables]
        if chosen is not None and chosen not in names:
            raise ScriptError(f"there is no embedding {chosen!r} among {names}.")
        return names if chosen is None else [chosen]

    # Saving and loading

    @property
    def _files(self) -> ScriptFiles:
        return ScriptFiles(self._compiled.state, self._blueprint.table_sizes, self._key_rules.key_spaces)

    def _by_table(self, files: Sequence[str] | Mapping[str, str]) -> Iterator[tuple[int, Path]]:
        names = self._table_names()
        if not isinstance(files, Mapping) and (isinstance(files, str) or len(files) != len(names)):
            raise ScriptError(f"give a list with one file for each of the embeddings {names}, not {files!r}.")
        for name, file in files.items() if isinstance(files, Mapping) else zip(names, files, strict=True):
            yield names.index(self._table_names(name)[0]), local_path(file)

    @as_script_errors()
    def save_params_to_files(self, prefix: str, iter: int = 0) -> None:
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
        for position, folder in self._by_table(sparse_embedding_files_map or sparse_embedding_files):
            self._files.load_table(position, folder)

    @as_script_errors()
    def load_sparse_optimizer_states(
        self, sparse_opt_states_files: Any = (), sparse_opt_states_files_map: Any = None
    ) -> None:
        for position, file in self._by_table(sparse_opt_states_files_map or sparse_opt_states_files):
            self._files.load_table_states(position, file)


class DataReader:
    def __init__(self, use: Any) -> None:
        self._use = use

    def set_source(self, file_name: str = "") -> None:
        """Starts the named list, or else the current one, from its first row."""
        self._use(file_name)

    def __getattr__(self, name: str) -> Any:
        raise unsupported(f"DataReader.{name}")


def _announce(solver: Any, gpus: int, device: str) -> None:
    if not gpus or solver.batchsize % gpus:
        raise ScriptError(f"batchsize {solver.batchsize} does not divide among the {gpus} GPUs of vvgpu.")
    if gpus > 1 or device == "cpu":
        log.info(f"vvgpu={solver.vvgpu} is folded onto one device ({device}), with the same global batch")
    if solver.use_mixed_precision:
        warn_once("use_mixed_precision is passed over: everything is computed in float32.")
