"""Several ranks behind the engine interface. The first one passes each call on, and takes part in it."""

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
from ctrforge.engines.embedded.multiprocess.follower import CAUSE_SECONDS, Member, SentDataset, follow
from ctrforge.engines.embedded.multiprocess.rendezvous import Rendezvous, find_rank_info
from ctrforge.engines.embedded.multiprocess.watchdog import as_fault, is_broken_connection, retried_exit_code
from ctrforge.engines.interface import Engine, Learner, ScriptOptions, TrainConfig
from ctrforge.engines.scorer import Scorer
from ctrforge.graph.graph import Graph
from ctrforge.metrics.stream import Metrics, Scored
from ctrforge.runtime.launch import Launch
from ctrforge.runtime.processes import deferring_sigterm
from ctrforge.store.model import Model
from ctrforge.store.weights import ModelFiles

# Vertex AI shuts the others down when the primary exits, and they need a moment to exit by themselves.
_OTHERS_EXIT_SECONDS = 3
_STOPPED = 128 + signal.SIGTERM


class DistributedEngine(Engine):
    name = EmbeddedEngine.name

    def __init__(self, launch: Launch, layout: Layout, kernels: str) -> None:
        self._launch, self._layout, self._kernels = launch, layout, kernels
        self.device, self.gpu_count, self.is_leader = str(layout), layout.size, layout.rank == 0
        self._rendezvous: Rendezvous | None = None
        self.is_broken = False
        self._threads = torch.get_num_threads()

    def __enter__(self) -> "DistributedEngine":
        # Launched ranks are already waiting, and must hear of it even if the run ends before it starts.
        if self.is_leader and self._launch.count > 1:
            try:
                self._meet()
            except BaseException as error:
                self.__exit__(type(error), error, None)
                raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if (rendezvous := self._rendezvous) is None:
            return
        is_orderly = error is None and not self.is_broken and not rendezvous.watchdog.failure
        if is_orderly:
            rendezvous.watchdog.end()
            with contextlib.suppress(RuntimeError):  # the work is done, whoever has gone since
                self._group.broadcast(None)
        elif error:
            rendezvous.watchdog.report(error)
        if not is_orderly and self._launch.count > 1:
            time.sleep(1)  # for the others to read the cause
        rendezvous.leave(is_orderly)
        if is_orderly and self._launch.by == "CLUSTER_SPEC":
            time.sleep(_OTHERS_EXIT_SECONDS)
        torch.set_num_threads(self._threads)
        share_cores()
        if isinstance(error, SystemExit) and error.code == _STOPPED and self._launch.count > 1:
            # The signal may have been for one machine only, and then the job must start again.
            raise SystemExit(retried_exit_code(_STOPPED)) from None

    def hardware(self) -> dict[str, Any]:
        return describe_device(self._layout.devices[0])

    def follow(self) -> None:
        follow(find_rank_info(self._launch, self._layout, self._kernels), self._layout)

    def _meet(self) -> None:
        rank_info = find_rank_info(self._launch, self._layout, self._kernels)
        share_cores(rank_info.ranks_on_machine, rank_info.threads)
        self._rendezvous = Rendezvous(rank_info, self._layout)
        with self._exchanging():
            self._group = self._rendezvous.connect()
        self.member = Member(EmbeddedEngine(rank_info.device, self._kernels, self._group))

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        """A rank that leaves an order halfway can't rejoin the others, so any fault here is final."""
        assert self._rendezvous
        watchdog = self._rendezvous.watchdog
        watchdog.is_exchanging = True
        try:
            if watchdog.failure:
                raise watchdog.failure
            yield
            if watchdog.failure:  # an aborted exchange leaves its results undefined
                raise watchdog.failure
        except BaseException as error:
            self.is_broken = True
            if isinstance(error, RuntimeError) and (cause := watchdog.wait_for_failure(CAUSE_SECONDS)):
                raise cause from None
            watchdog.report(error)
            if is_broken_connection(error):
                raise as_fault(error) from None
            raise
        finally:
            watchdog.is_exchanging = False

    def order(self, method: str, *arguments: Any, own: Sequence[Any] | None = None) -> Any:
        """`own` are the leader's arguments, if they are more than the others need."""
        if self._rendezvous is None:
            self._meet()
        with deferring_sigterm(), self._exchanging():
            self._group.broadcast((method, *arguments))
            return getattr(self.member, method)(*(own or arguments))

    def stream(self, method: str, *arguments: Any) -> Iterator[Any]:
        results = self.order(method, *arguments)
        with self._exchanging():
            yield from results

    def start(self, graph: Graph, schema: Schema, training: TrainConfig) -> Learner:
        self._check(training)
        data = [SentDataset.of(training.train), SentDataset.of(training.valid)]
        light = replace(training, initial=training.initial and replace(training.initial, tables=()))
        self.order("start", graph, schema, light, data, own=(graph, schema, training, data))
        return _Learner(self, STEPS_PER_CALL[self._layout.devices[0].type])

    def load(self, model: Model) -> Scorer:
        weights, shape = model.weights(mapped=True), (model.graph, model.schema)
        self.order("load", *shape, replace(weights, tables=()), own=(*shape, weights))
        return _Scorer(self, model.schema)

    def dry_run(self, graph: Graph, schema: Schema, training: TrainConfig, course: ScriptOptions) -> None:
        self._check(training)

    def _check(self, training: TrainConfig) -> None:
        choose_kernels(self._kernels, self._layout.devices[0], training, self._layout.size)


class _Learner(Learner):
    def __init__(self, engine: DistributedEngine, steps_per_call: int) -> None:
        self._engine, self.steps_per_call = engine, steps_per_call

    def train(self, steps: int) -> Sequence[float]:
        return self._engine.order("ask_learner", "train", steps)

    def validate(self) -> Metrics:
        return self._engine.order("ask_learner", "validate")

    def accuracy(self) -> float | None:
        return self._engine.member.ask_learner("accuracy")

    def start_profile(self) -> None:
        self._engine.member.ask_learner("start_profile")

    def stop_profile(self, file: Path) -> dict[str, float]:
        return self._engine.member.ask_learner("stop_profile", file)

    def statistics(self) -> Metrics:
        return self._engine.member.ask_learner("statistics")

    def save(self, folder: Path, files: ModelFiles) -> None:
        if failure := self._engine.order("save", "save", folder, files):
            raise failure

    def save_checkpoint(self, folder: Path, files: ModelFiles) -> None:
        if failure := self._engine.order("save", "save_checkpoint", folder, files):
            raise failure

    def close(self) -> None:
        if not self._engine.is_broken:
            self._engine.order("ask_learner", "close")


class _Scorer(Scorer):
    def __init__(self, engine: DistributedEngine, schema: Schema) -> None:
        self._engine, self.schema = engine, schema

    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        return self._engine.stream("score", SentDataset.of(data), batch_size, max_batches)

    def close(self) -> None:
        if not self._engine.is_broken:
            self._engine.order("unload")
