"""Runs the single training and evaluation steps that `Model`'s methods and `Model.fit` are made of."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ctrforge.compat.errors import ScriptError
from ctrforge.compat.evaluation import MetricAccumulator
from ctrforge.compat.limits import LIMITS, warn_once
from ctrforge.compat.readers.batches import BatchReader
from ctrforge.compat.readers.options import ReaderOptions
from ctrforge.compat.tables import ScriptTable, for_tables, slots_of
from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.network import Network
from ctrforge.graph.graph import DataLayer
from ctrforge.metrics.stream import Scored
from ctrforge.optimizer import Schedule

# Scripts for many GPUs evaluate millions of rows at once. Such a batch is scored in pieces of this size.
_ROWS_SCORED_AT_ONCE = 16384


class LearningRateScheduler:
    """HugeCTR's learning rate scheduler, which counts its own steps."""

    def __init__(
        self, lr: float, warmup_steps: int, decay_start: int, decay_steps: int, power: float, end_lr: float
    ) -> None:
        # HugeCTR allows a decay of 0 steps, which gives the same rates as one of 1 step.
        self._schedule = Schedule(lr, warmup_steps, decay_start, decay_steps or 1, power, end_lr)
        self._step = 0

    def get_next(self) -> float:
        """Advances by one step, and returns that step's learning rate."""
        self._step += 1
        return self._schedule.rate(self._step)


class StepRunner:
    """The training state of a script's model: its network, data readers, learning rate and metrics.

    This is kept apart from `Model`, so that the only public members of `Model` are HugeCTR's.
    """

    def __init__(self, solver: Any, reader_params: Any) -> None:
        self.solver = solver
        self.train_options = ReaderOptions.for_model(solver, reader_params, training=True)
        self._eval_options = ReaderOptions.for_model(solver, reader_params, training=False)
        self.learning_rate: float = solver.lr
        decay = solver.decay_start, solver.decay_steps, solver.decay_power, solver.end_lr
        self.scheduler = LearningRateScheduler(solver.lr, solver.warmup_steps, *decay)
        self.loss = 0.0
        self.is_dense_frozen = False
        self.frozen_tables: set[str] = set()
        # The latest training and evaluation batches, by the name of a member of `hugectr.Tensor_t`.
        self.latest_batches: dict[str, Batch] = {}
        # The labels and scores of the latest evaluation step, which has none at the end of the data.
        self.latest_scored: Scored | None = None
        source = reader_params.source
        self._train_list = source if isinstance(source, str) else source[0]
        self._eval_list = reader_params.eval_source
        self._network: Network | None = None
        self._metrics = MetricAccumulator()

    def attach(self, network: Network, inputs: DataLayer, tables: Sequence[ScriptTable]) -> None:
        """Takes the network that `Model.compile` built, the script's Input, and the tables that read it."""
        self._network = network
        self._inputs = inputs
        self._tables = tables

    @property
    def is_compiled(self) -> bool:
        return self._network is not None

    @property
    def network(self) -> Network:
        """The compiled network. Raises ScriptError before `Model.compile`."""
        if self._network is None:
            raise ScriptError("call Model.compile() first.")
        return self._network

    def _open(self, location: str, options: ReaderOptions, batch_size: int) -> BatchReader:
        _ = self.network  # raises before `Model.compile`
        return BatchReader(location, self._inputs, options, batch_size, self.solver.repeat_dataset)

    @cached_property
    def train_reader(self) -> BatchReader:
        """The reader of the training data, opened on first use."""
        return self._open(self._train_list, self.train_options, self.solver.batchsize)

    @cached_property
    def eval_reader(self) -> BatchReader:
        """The reader of the evaluation data, opened on first use."""
        solver = self.solver
        reader = self._open(self._eval_list, self._eval_options, solver.batchsize_eval)
        wanted = solver.max_eval_batches * solver.batchsize_eval
        if solver.repeat_dataset and wanted > reader.rows:
            warn_once(
                f"an evaluation reads {wanted:,} rows of {reader.rows:,}, so it counts some rows again."
            )
        batches = math.ceil(reader.rows / solver.batchsize_eval)
        if not solver.repeat_dataset and solver.max_eval_batches and batches % solver.max_eval_batches == 0:
            warn_once(
                "an evaluation ends exactly where the data does, so the next is empty. "
                "Raise max_eval_batches."
            )
        return reader

    def set_file_lists(self, train: str | None = None, evaluation: str | None = None) -> None:
        """Restarts the training and evaluation readers on these file lists.

        An empty string restarts a reader on its current list, and None leaves the reader where it is.
        """
        self._train_list = train or self._train_list
        self._eval_list = evaluation or self._eval_list
        for reader, file_list in (("train_reader", train), ("eval_reader", evaluation)):
            if file_list is not None and reader in vars(self):
                vars(self).pop(reader).close()

    def train_step(self) -> bool:
        """Trains on one batch at the current learning rate. Returns False at the end of an epoch."""
        network = self.network
        batch = self.train_reader.read()
        solver = self.solver
        # A reader that repeats its data has already dropped what it must.
        drops_incomplete = solver.drop_incomplete_batch and not solver.repeat_dataset
        if batch is None or (drops_incomplete and len(batch) < solver.batchsize):
            return False
        batch = self.latest_batches["Train"] = for_tables(batch, self._tables)
        dense_rate = 0.0 if self.is_dense_frozen else self.learning_rate
        table_rates = [
            0.0 if node.name in self.frozen_tables else self.learning_rate
            for node in network.state.graph.tables
        ]
        self.loss = LIMITS.last_loss = network.train(batch, dense_rate, table_rates)
        return True

    def eval_step(self) -> bool:
        """Scores one evaluation batch. Returns False at the end of data that doesn't repeat."""
        batch = self.eval_reader.read()
        self.latest_scored = None
        if batch is None:
            return False
        batch = self.latest_batches["Evaluate"] = for_tables(batch, self._tables)
        self._add_array_rows(batch)
        # Dice normalises by the statistics of the whole batch, even in evaluation.
        is_divisible = all(node.layer.type != "PReLU_Dice" for node in self.network.state.graph.nodes)
        size = _ROWS_SCORED_AT_ONCE if is_divisible else len(batch)
        pieces = [batch.slice(start, start + size) for start in range(0, len(batch), size)]
        by_piece, losses = zip(*map(self.network.scores_and_loss, pieces), strict=True)
        scores = np.concatenate(by_piece)
        self._metrics.add(batch.labels, scores, float(np.average(losses, weights=list(map(len, pieces)))))
        self.latest_scored = batch.labels, scores
        return True

    def _add_array_rows(self, batch: Batch) -> None:
        """Gives a batch's new keys their initial vectors, in the tables that HugeCTR holds as arrays.

        An initial vector depends only on the seed and the key, so this changes no later training step.
        """
        state = self.network.state
        for table, rows, keys in zip(self._tables, state.growing_tables, batch.sparse, strict=True):
            if table.is_array:
                distinct, first = np.unique(keys.values, return_index=True)
                rows.find_or_add(distinct, slots_of(keys)[first], state.step)

    def take_metrics(self) -> list[tuple[str, float]]:
        """Returns the solver's metrics over the batches evaluated since the last call."""
        finished = self._metrics
        self._metrics = MetricAccumulator()
        return finished.compute([kind.name for kind in self.solver.metrics_spec])
