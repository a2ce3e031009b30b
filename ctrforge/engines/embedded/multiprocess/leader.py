"""The embedded engine on several ranks. The leader, rank 0, broadcasts each call and takes part in it."""

import contextlib
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.engines.embedded.devices import Layout, describe_device, share_cores
from ctrforge.engines.embedded.engine import EmbeddedEngine, choose_kernels
from ctrforge.engines.embedded.learner import STEPS_PER_CALL
from ctrforge.engines.embedded.multiprocess.follower import (
    FAILURE_REPORT_SECONDS,
    DatasetReference,
    RankWorker,
    follow,
)
from ctrforge.engines.embedded.multiprocess.rendezvous import Rendezvous, find_rank_info
from ctrforge.engines.embedded.multiprocess.watchdog import (
    as_ctrforge_error,
    is_broken_connection,
    retried_exit_code,
)
from ctrforge.engines.interface import Engine, Learner, ScriptOptions, TrainConfig
from ctrforge.engines.scorer import Scorer
from ctrforge.graph.graph import Graph
from ctrforge.metrics.stream import Metrics, Scored
from ctrforge.runtime.launch import Launch
from ctrforge.runtime.processes import deferring_sigterm
from ctrforge.store.model import Model
from ctrforge.store.weights import ModelFiles

# Vertex AI shuts the other replicas down when the primary exits, so they get this long to exit by themselves.
_OTHERS_EXIT_SECONDS = 3
_SIGTERM_EXIT_CODE = 128 + signal.SIGTERM


class DistributedEngine(Engine):
    """The embedded engine on several processes, which the trainer uses as if it were one."""

    name = EmbeddedEngine.name

    def __init__(self, launch: Launch, layout: Layout, kernels: str) -> None:
        self._launch = launch
        self._layout = layout
        self._kernels = kernels
        self.device = str(layout)
        self.gpu_count = layout.size
        self.is_leader = layout.rank == 0
        self._rendezvous: Rendezvous | None = None
        # Whether a call failed halfway, after which the ranks can make no further call together.
        self.is_broken = False
        self._threads = torch.get_num_threads()

    def __enter__(self) -> "DistributedEngine":
        # A launcher's other ranks are already waiting. Connect now, so that they learn of an early error too.
        if self.is_leader and self._launch.count > 1:
            try:
                self._connect()
            except BaseException as error:
                self.__exit__(type(error), error, None)
                raise
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        rendezvous = self._rendezvous
        if rendezvous is None:
            return
        is_orderly = error is None and not self.is_broken and not rendezvous.watchdog.failure
        if is_orderly:
            rendezvous.watchdog.stop()
            with contextlib.suppress(RuntimeError):  # the work is done, even if a rank has since gone
                self._group.broadcast(None)
        elif error:
            rendezvous.watchdog.report(error)
        if not is_orderly and self._launch.count > 1:
            time.sleep(1)  # lets the other ranks read the failure from the store
        rendezvous.leave(is_orderly)
        if is_orderly and self._launch.by == "CLUSTER_SPEC":
            time.sleep(_OTHERS_EXIT_SECONDS)
        torch.set_num_threads(self._threads)
        share_cores()
        if isinstance(error, SystemExit) and error.code == _SIGTERM_EXIT_CODE and self._launch.count > 1:
            # The signal may have been for one machine only, and then the job must start again.
            raise SystemExit(retried_exit_code(_SIGTERM_EXIT_CODE)) from None

    def hardware(self) -> dict[str, Any]:
        return describe_device(self._layout.devices[0])

    def follow(self) -> None:
        """Runs a rank other than rank 0: makes the leader's calls until the leader finishes."""
        follow(find_rank_info(self._launch, self._layout, self._kernels), self._layout)

    def _connect(self) -> None:
        """Starts this machine's other ranks, and waits for all ranks to join."""
        rank_info = find_rank_info(self._launch, self._layout, self._kernels)
        share_cores(rank_info.ranks_on_machine, rank_info.threads)
        self._rendezvous = Rendezvous(rank_info, self._layout)
        with self._communicating():
            self._group = self._rendezvous.connect()
        self.worker = RankWorker(EmbeddedEngine(rank_info.device, self._kernels, self._group))

    @contextlib.contextmanager
    def _communicating(self) -> Iterator[None]:
        """Wraps code that talks to other ranks, and turns a broken collective into the failure behind it.

        A rank that leaves a call halfway can't rejoin the others, so any error here breaks the engine for
        good.
        """
        assert self._rendezvous
        watchdog = self._rendezvous.watchdog
        watchdog.is_communicating = True
        try:
            if watchdog.failure:
                raise watchdog.failure
            yield
            if watchdog.failure:  # an aborted collective leaves its results undefined
                raise watchdog.failure
        except BaseException as error:
            self.is_broken = True
            if isinstance(error, RuntimeError):
                cause = watchdog.wait_for_failure(FAILURE_REPORT_SECONDS)
                if cause:
                    raise cause from None
            watchdog.report(error)
            if is_broken_connection(error):
                raise as_ctrforge_error(error) from None
            raise
        finally:
            watchdog.is_communicating = False

    def call_all(self, method: str, *arguments: Any, leader_arguments: Sequence[Any] | None = None) -> Any:
        """Calls a `RankWorker` method on every rank, and returns the leader's result.

        The leader uses `leader_arguments` if they are given, for values that are too large to broadcast.
        """
        if self._rendezvous is None:
            self._connect()
        with deferring_sigterm(), self._communicating():
            self._group.broadcast((method, *arguments))
            return getattr(self.worker, method)(*(leader_arguments or arguments))

    def stream_all(self, method: str, *arguments: Any) -> Iterator[Any]:
        """Calls a `RankWorker` generator on every rank, and yields the leader's items."""
        results = self.call_all(method, *arguments)
        with self._communicating():
            yield from results

    def start(self, graph: Graph, schema: Schema, training: TrainConfig) -> Learner:
        self._check(training)
        data = [DatasetReference.of(training.train), DatasetReference.of(training.valid)]
        # The initial tables are not broadcast: the leader later scatters each rank's shard.
        without_tables = replace(training, initial=training.initial and replace(training.initial, tables=()))
        # Only the leader computes metrics.
        without_tables = replace(without_tables, initial_rows={}, valid_groups=None)
        self.call_all(
            "start", graph, schema, without_tables, data, leader_arguments=(graph, schema, training, data)
        )
        return _DistributedLearner(self, STEPS_PER_CALL[self._layout.devices[0].type])

    def load(self, model: Model) -> Scorer:
        weights = model.weights(mapped=True)
        definition = (model.graph, model.schema)
        self.call_all(
            "load", *definition, replace(weights, tables=()), leader_arguments=(*definition, weights)
        )
        return _DistributedScorer(self, model.schema)

    def dry_run(self, graph: Graph, schema: Schema, training: TrainConfig, options: ScriptOptions) -> None:
        self._check(training)

    def _check(self, training: TrainConfig) -> None:
        """Raises an error if the chosen kernels can't train with these settings."""
        choose_kernels(self._kernels, self._layout.devices[0], training, self._layout.size)


class _DistributedLearner(Learner):
    """A learner that forwards each call to the learners of all ranks, or of the leader alone."""

    def __init__(self, engine: DistributedEngine, steps_per_call: int) -> None:
        self._engine = engine
        self.steps_per_call = steps_per_call

    def train(self, steps: int) -> Sequence[float]:
        return self._engine.call_all("call_learner", "train", steps)

    def validate(self) -> Metrics:
        return self._engine.call_all("call_learner", "validate")

    def accuracy(self) -> float | None:
        return self._engine.worker.call_learner("accuracy")

    def start_profile(self) -> None:
        self._engine.call_all("call_learner", "set_profiled", True)
        self._engine.worker.call_learner("start_profile")

    def stop_profile(self, file: Path) -> dict[str, float]:
        self._engine.call_all("call_learner", "set_profiled", False)
        return self._engine.worker.call_learner("stop_profile", file)

    def statistics(self) -> Metrics:
        return self._engine.worker.call_learner("statistics")

    def save(self, folder: Path, files: ModelFiles) -> None:
        if failure := self._engine.call_all("save", "save", folder, files):
            raise failure

    def save_checkpoint(self, folder: Path, files: ModelFiles) -> None:
        if failure := self._engine.call_all("save", "save_checkpoint", folder, files):
            raise failure

    def close(self) -> None:
        if not self._engine.is_broken:
            self._engine.call_all("call_learner", "close")


class _DistributedScorer(Scorer):
    """A scorer that forwards each call to the scorers of all ranks."""

    def __init__(self, engine: DistributedEngine, schema: Schema) -> None:
        self._engine = engine
        self.schema = schema

    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        return self._engine.stream_all("score", DatasetReference.of(data), batch_size, max_batches)

    def close(self) -> None:
        if not self._engine.is_broken:
            self._engine.call_all("unload")
