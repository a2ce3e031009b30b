"""Negative sampling for implicit feedback, whose rows are all positives.

A user's "free" items are those that the user has not interacted with. Negatives are drawn from them.
"""

from dataclasses import dataclass

import numpy as np

from ctrforge.data.batch import offsets_of
from ctrforge.jit.decorators import serial


@serial
def _positions_to_items(starts: np.ndarray, items: np.ndarray, users: np.ndarray, draws: np.ndarray) -> None:
    """Replaces each number n in `draws` with the n-th free item of that row's user, by binary search."""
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
    """The items that each user has interacted with, as a sparse matrix in CSR form.

    User `u` has `items[starts[u]:starts[u + 1]]`, ascending. Users and items are numbered from 0.
    """

    starts: np.ndarray
    items: np.ndarray
    item_count: int

    @classmethod
    def of(cls, users: np.ndarray, items: np.ndarray, user_count: int, item_count: int) -> "Interactions":
        """Builds the matrix from parallel arrays of user and item numbers. A repeated pair counts once."""
        pairs = users.astype(np.int64) * item_count + items
        pairs.sort()
        distinct_pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        pair_users, pair_items = np.divmod(distinct_pairs, item_count)
        starts = offsets_of(np.bincount(pair_users, minlength=user_count))
        return cls(starts, pair_items.astype(np.int32), item_count)

    def free_counts(self, users: np.ndarray) -> np.ndarray:
        """The number of items that each of `users` has not interacted with."""
        return self.item_count - (self.starts[users + 1] - self.starts[users])

    def free_items(self, users: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Picks, by position, among the items that each of `users` has not interacted with.

        `positions` has one row per user. Its values are below that user's `free_counts`.
        """
        items = positions.astype(np.int64)
        _positions_to_items(self.starts, self.items, users.astype(np.int64), items)
        return items
