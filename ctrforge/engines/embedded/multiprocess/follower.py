"""The loop of every rank but rank 0: it receives calls from the leader, and makes them on its own engine.

Only the leader, rank 0, runs the trainer.
"""

import os
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ctrforge.data.dataset import Dataset
from ctrforge.data.joined import JoinedDataset, join_datasets
from ctrforge.data.schema import Schema
from ctrforge.engines.embedded.devices import Layout, share_cores
from ctrforge.engines.embedded.engine import EmbeddedEngine
from ctrforge.engines.embedded.multiprocess.rendezvous import RankInfo, Rendezvous
from ctrforge.engines.interface import TrainConfig
from ctrforge.errors import CtrforgeError, DataError, as_typed, listing
from ctrforge.graph.graph import Graph
from ctrforge.io.paths import local_path
from ctrforge.metrics.stream import Scored
from ctrforge.runtime.processes import on_sigterm
from ctrforge.store.weights import Weights

# When a rank fails, the others' collectives break before its report arrives. They wait this long for it.
FAILURE_REPORT_SECONDS = 3


@dataclass(frozen=True)
class DatasetReference:
    """The leader's dataset as it is sent to other ranks, which may have to find its files again."""

    dataset: Dataset
    locations: list[str]
    file_sizes: list[int]

    @classmethod
    def of(cls, dataset: Dataset) -> "DatasetReference":
        members = dataset.members if isinstance(dataset, JoinedDataset) else [dataset]
        return cls(dataset, [as_typed(member.source) for member in members], _file_sizes(dataset))

    def open(self) -> Dataset:
        """Returns the dataset on this machine, after checking that its files have the leader's sizes."""
        if _file_sizes(self.dataset) == self.file_sizes:
            return self.dataset
        local_copy = join_datasets([Dataset.open(local_path(location)) for location in self.locations])
        if _file_sizes(local_copy) != self.file_sizes:
            raise DataError(
                f"{listing(self.locations)} differs from rank 0's.", "Give every machine the same data."
            )
        return local_copy


def _file_sizes(dataset: Dataset) -> list[int]:
    """Returns the size of each of a dataset's files, or -1 for a file that is missing."""
    return [os.path.getsize(part.path) if os.path.exists(part.path) else -1 for part in dataset.parts]


class RankWorker:
    """The methods that the leader calls by name on every rank, including its own."""

    def __init__(self, engine: EmbeddedEngine) -> None:
        self._engine = engine

    def start(
        self, graph: Graph, schema: Schema, training: TrainConfig, data: list[DatasetReference]
    ) -> None:
        """Creates this rank's learner. `data` is the training set and the validation set."""
        train, valid = (reference.open() for reference in data)
        self._learner = self._engine.start(graph, schema, replace(training, train=train, valid=valid))

    def call_learner(self, method: str, *arguments: Any) -> Any:
        """Calls the learner's method of this name."""
        return getattr(self._learner, method)(*arguments)

    def save(self, method: str, *arguments: Any) -> OSError | None:
        """Calls one of the learner's saving methods, and returns the error if a write fails.

        The error is not raised, because the ranks can go on training after it.
        """
        try:
            self.call_learner(method, *arguments)
        except OSError as error:
            return error
        return None

    def load(self, graph: Graph, schema: Schema, weights: Weights) -> None:
        """Creates this rank's scorer."""
        self._scorer = self._engine.scorer(graph, schema, weights)

    def unload(self) -> None:
        """Frees this rank's scorer."""
        del self._scorer

    def score(self, data: DatasetReference, batch_size: int, max_batches: int | None) -> Iterator[Scored]:
        return self._scorer.score(data.open(), batch_size, max_batches)


def follow(rank_info: RankInfo, layout: Layout | None) -> None:
    """Joins a run and makes the leader's calls until the leader finishes. Any failure ends the process."""
    share_cores(rank_info.ranks_on_machine, rank_info.threads)
    rendezvous = Rendezvous(rank_info, layout)
    watchdog = rendezvous.watchdog
    try:
        with on_sigterm(lambda: setattr(watchdog, "wants_to_stop", True)):
            group = rendezvous.connect()
            worker = RankWorker(EmbeddedEngine(rank_info.device, rank_info.kernels, group))
            call: Any = None
            while call := group.broadcast(call):
                method, *arguments = call
                result = getattr(worker, method)(*arguments)
                if isinstance(result, Iterator):
                    list(result)  # a generator takes part in the collectives only while it is consumed
    except BaseException as error:
        if not isinstance(error, CtrforgeError):
            watchdog.wait_for_failure(FAILURE_REPORT_SECONDS)
        watchdog.exit_process(error)
    rendezvous.leave(is_orderly=True)


def main() -> None:
    """The entry point of a child rank, which reads its `RankInfo` from its parent on standard input."""
    follow(pickle.load(sys.stdin.buffer), None)
