"""Implicit feedback has only positives. Negatives are items drawn from those that a user has no row for."""

from dataclasses import dataclass

import numpy as np

from ctrforge.data.batch import offsets_of
from ctrforge.jit.decorators import serial


@serial
def _skip_taken(starts: np.ndarray, items: np.ndarray, users: np.ndarray, draws: np.ndarray) -> None:
    """Turns each draw n into its user's n-th free item."""
    for row in range(len(users)):
        first, stop = starts[users[row]], starts[users[row] + 1]
        for column in range(draws.shape[1]):
            low, high = first, stop
            while low < high:
                middle = (low + high) >> 1
                if items[middle] - (middle - first) <= draws[row, column]:
                    low = middle + 1
                else:
                    high = middle
            draws[row, column] += low - first


@dataclass(frozen=True)
class Interactions:
    """User `u` has `items[starts[u]:starts[u + 1]]`, ascending. Users and items are numbered from 0."""

    starts: np.ndarray
    items: np.ndarray
    item_count: int

    @classmethod
    def of(cls, users: np.ndarray, items: np.ndarray, user_count: int, item_count: int) -> "Interactions":
        pairs = users.astype(np.int64) * item_count + items
        pairs.sort()
        owners, own = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], item_count)
        return cls(offsets_of(np.bincount(owners, minlength=user_count)), own.astype(np.int32), item_count)

    def free_counts(self, users: np.ndarray) -> np.ndarray:
        return self.item_count - (self.starts[users + 1] - self.starts[users])

    def free_items(self, users: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """`positions` has a row for each user, of numbers below the count of their free items."""
        items = positions.astype(np.int64)
        _skip_taken(self.starts, self.items, users.astype(np.int64), items)
        return items
