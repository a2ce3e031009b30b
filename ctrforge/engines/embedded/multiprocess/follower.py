"""Every rank but the first does as the leader says. Only the leader runs the trainer."""

import os
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.engines.embedded.devices import Layout, share_cores
from ctrforge.engines.embedded.engine import EmbeddedEngine
from ctrforge.engines.embedded.multiprocess.rendezvous import RankInfo, Rendezvous
from ctrforge.engines.interface import TrainConfig
from ctrforge.errors import CtrforgeError, DataError, as_typed
from ctrforge.graph.graph import Graph
from ctrforge.io.paths import local_path
from ctrforge.metrics.stream import Scored
from ctrforge.runtime.processes import on_sigterm
from ctrforge.store.weights import Weights

# A peer's going breaks an exchange before its cause arrives.
CAUSE_SECONDS = 3


@dataclass(frozen=True)
class SentDataset:
    """The leader's dataset. Another machine may have to find its files again."""

    dataset: Dataset
    location: str
    file_sizes: list[int]

    @classmethod
    def of(cls, dataset: Dataset) -> "SentDataset":
        return cls(dataset, as_typed(dataset.source), _file_sizes(dataset))

    def open(self) -> Dataset:
        if _file_sizes(self.dataset) == self.file_sizes:
            return self.dataset
        if _file_sizes(own := Dataset.open(local_path(self.location))) != self.file_sizes:
            raise DataError(f"{self.location} differs from rank 0's. Give every machine the same data.")
        return own


def _file_sizes(dataset: Dataset) -> list[int]:
    return [os.path.getsize(part.path) if os.path.exists(part.path) else -1 for part in dataset.parts]


class Member:
    """A rank's part in each of the leader's orders."""

    def __init__(self, engine: EmbeddedEngine) -> None:
        self._engine = engine

    def start(self, graph: Graph, schema: Schema, training: TrainConfig, data: list[SentDataset]) -> None:
        train, valid = (sent.open() for sent in data)
        self._learner = self._engine.start(graph, schema, replace(training, train=train, valid=valid))

    def ask_learner(self, method: str, *arguments: Any) -> Any:
        return getattr(self._learner, method)(*arguments)

    def save(self, method: str, *arguments: Any) -> OSError | None:
        """Returns a failed write's error instead of raising it, because the ranks can go on after one."""
        try:
            self.ask_learner(method, *arguments)
        except OSError as error:
            return error
        return None

    def load(self, graph: Graph, schema: Schema, weights: Weights) -> None:
        self._scorer = self._engine.scorer(graph, schema, weights)

    def unload(self) -> None:
        del self._scorer

    def score(self, data: SentDataset, batch_size: int, max_batches: int | None) -> Iterator[Scored]:
        return self._scorer.score(data.open(), batch_size, max_batches)


def follow(rank_info: RankInfo, layout: Layout | None) -> None:
    """Returns when the leader has finished well. Any failure ends the process."""
    share_cores(rank_info.ranks_on_machine, rank_info.threads)
    rendezvous = Rendezvous(rank_info, layout)
    watchdog = rendezvous.watchdog
    try:
        with on_sigterm(lambda: setattr(watchdog, "wants_to_stop", True)):
            group = rendezvous.connect()
            member = Member(EmbeddedEngine(rank_info.device, rank_info.kernels, group))
            order: Any = None
            while order := group.broadcast(order):
                if isinstance(result := getattr(member, order[0])(*order[1:]), Iterator):
                    list(result)
    except BaseException as error:
        if not isinstance(error, CtrforgeError):
            watchdog.wait_for_failure(CAUSE_SECONDS)
        watchdog.give_up(error)
    rendezvous.leave(is_orderly=True)


def main() -> None:
    follow(pickle.load(sys.stdin.buffer), None)
