"""The ranks that hold one model together. Alone, as here, each exchange is with oneself."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch

T = TypeVar("T")


class Communicator:
    """Every rank makes the same calls in the same order. Rank 0 leads, and alone reads and writes models."""

    rank = 0
    size = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """The leader's value."""
        return value

    def scatter(self, parts: Sequence[T]) -> T:
        """This rank's one of the leader's parts."""
        return parts[0]

    def gather(self, pieces: Iterable[T]) -> Iterator[T]:
        """Gives the leader every rank's pieces in turn, one at a time. The others get none."""
        return iter(pieces)

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return values
