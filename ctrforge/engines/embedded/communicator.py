"""Collective operations between the ranks that train one model."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

T = TypeVar("T")


class Communicator:
    """The collective operations of a group of ranks. This base class is a group of one.

    Every rank must make the same calls in the same order. Rank 0 is the leader, and only it reads and writes
    models.
    """

    rank = 0
    size = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """Returns the leader's value on every rank."""
        return value

    def scatter(self, parts: Sequence[T]) -> T:
        """Returns on each rank the entry of the leader's `parts` that has the rank's number."""
        return parts[0]

    def gather(self, pieces: Iterable[T]) -> Iterator[T]:
        """Yields every rank's pieces to the leader, rank by rank. The other ranks yield nothing."""
        return iter(pieces)

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the mean of a tensor over all ranks. It may overwrite `values`."""
        return values

    def spare(self) -> contextlib.AbstractContextManager["Communicator"]:
        """Returns a context that gives the same ranks, with exchanges whose failure does no harm to these."""
        return contextlib.nullcontext(self)

    def first_problem(self, problem: str | None) -> str | None:
        """Returns on every rank the problem of the first rank that has one, or None."""
        return problem

    def recording(
        self, graph: "torch.cuda.CUDAGraph"
    ) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Returns a context in which exchanges go into a CUDA graph. It gives what to call at each replay."""
        return contextlib.nullcontext(lambda: None)

    def counting_traffic(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the bytes and the time of all exchanges are counted."""
        return contextlib.nullcontext()
