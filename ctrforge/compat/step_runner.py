"""Runs the single training and evaluation steps that `Model`'s methods and `Model.fit` are made of."""

import math
from functools import cached_property
from typing import Any

from ctrforge.compat.errors import ScriptError
from ctrforge.compat.evaluation import MetricAccumulator
from ctrforge.compat.limits import LIMITS, warn_once
from ctrforge.compat.source import FileListReader, KeyRules
from ctrforge.engines.embedded.network import Network
from ctrforge.optimizer import Schedule


class LearningRateScheduler:
    """HugeCTR's learning rate scheduler, which counts its own steps."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._step = 0

    def get_next(self) -> float:
        """Advances by one step, and returns that step's learning rate."""
        self._step += 1
        return self._schedule.rate(self._step)


class StepRunner:
    """The training state of a script's model: its network, data readers, learning rate and metrics.

    This is kept apart from `Model`, so that the only public members of `Model` are HugeCTR's.
    """

    def __init__(self, solver: Any, train_list: str, eval_list: str) -> None:
        self.solver = solver
        self.learning_rate: float = solver.lr
        self.scheduler = LearningRateScheduler(
            Schedule(
                solver.lr,
                solver.warmup_steps,
                solver.decay_start,
                solver.decay_steps,
                solver.decay_power,
                solver.end_lr,
            )
        )
        self.loss = 0.0
        self.is_dense_frozen = False
        self.frozen_tables: set[str] = set()
        self._train_list = train_list
        self._eval_list = eval_list
        self._network: Network | None = None
        self._metrics = MetricAccumulator()

    def attach(self, network: Network, key_rules: KeyRules) -> None:
        """Takes the network that `Model.compile` built, and the rules that turn its data's ids into keys."""
        self._network = network
        self.key_rules = key_rules

    @property
    def is_compiled(self) -> bool:
        return self._network is not None

    @property
    def network(self) -> Network:
        """The compiled network. Raises ScriptError before `Model.compile`."""
        if self._network is None:
            raise ScriptError("call Model.compile() first.")
        return self._network

    def _open(self, file_list: str, batch_size: int) -> FileListReader:
        data = self.network.state.graph.data
        return FileListReader(file_list, data, self.key_rules, batch_size, self.solver.repeat_dataset)

    @cached_property
    def train_reader(self) -> FileListReader:
        """The reader of the training data, opened on first use."""
        return self._open(self._train_list, self.solver.batchsize)

    @cached_property
    def eval_reader(self) -> FileListReader:
        """The reader of the evaluation data, opened on first use."""
        solver = self.solver
        reader = self._open(self._eval_list, solver.batchsize_eval)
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
        if batch is None or (len(batch) < self.solver.batchsize and self.solver.drop_incomplete_batch):
            return False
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
        if batch is None:
            return False
        self._metrics.add(batch.labels, *self.network.scores_and_loss(batch))
        return True

    def take_metrics(self) -> list[tuple[str, float]]:
        """Returns the solver's metrics over the batches evaluated since the last call."""
        finished = self._metrics
        self._metrics = MetricAccumulator()
        return finished.compute([kind.name for kind in self.solver.metrics_spec])
