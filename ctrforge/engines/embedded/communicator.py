"""Collective operations between the ranks that train one model."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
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

    def counting_traffic(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the bytes and the time of all exchanges are counted."""
        return contextlib.nullcontext()
