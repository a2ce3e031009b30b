"""Holds the training pairs in memory, to split them and to draw negatives."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.negatives import Interactions
from ctrforge.errors import DataError
from preprocess.ranking.candidates import Candidates
from preprocess.readers.times import time_parts


class Feedback:
    """The distinct user-item pairs of the training data, in order of time.

    A pair that is repeated counts at its latest time.
    """

    def __init__(self, pairs: pa.Table) -> None:
        users, items = (pairs[name].combine_chunks().dictionary_encode() for name in ("user", "item"))
        self._user_ids = users.dictionary
        self._item_ids = items.dictionary
        self._users, self._items = (column.indices.to_numpy().astype(np.int64) for column in (users, items))
        # Of equal times, the later row counts as later.
        has_times = "time" in pairs.column_names
        order = np.lexsort(time_parts(pairs["time"])[::-1]) if has_times else np.arange(len(pairs))
        self._keep(order[_last_of_each(self._keys(self._users, self._items)[order])])

    def _keys(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """One integer for each pair of user and item indices."""
        return users * len(self._item_ids) + items

    def _keep(self, rows: np.ndarray) -> None:
        self._users = self._users[rows]
        self._items = self._items[rows]

    def _indices_of(self, users: pa.Array, items: pa.Array) -> list[np.ndarray]:
        """Converts user and item ids to indices. An unknown id gets -1."""
        found = pc.index_in(users, self._user_ids), pc.index_in(items, self._item_ids)
        return [numbers.fill_null(-1).to_numpy().astype(np.int64) for numbers in found]

    def hold_out_latest(self, source: str) -> pa.Table:
        """Removes each user's latest pair, and returns the removed pairs.

        A user with a single item keeps it, and is not evaluated.
        """
        latest = _last_of_each(self._users)
        latest = latest[np.bincount(self._users)[self._users[latest]] > 1]
        if not len(latest):
            raise DataError(f"{source}: no user has two items, so none can be held out. Give more rows.")
        held_out = self.rows(["user", "item", "label"], latest)
        self._keep(np.delete(np.arange(len(self._users)), latest))
        return held_out

    def draw_negatives(self, pairs: pa.Table, count: int, seed: int) -> Candidates:
        """Draws `count` distinct negatives for each held-out pair, or all there are if they are fewer.

        A negative is an item that the user has neither in training nor among `pairs`.
        """
        user_ids, held_out = (pairs[name].combine_chunks() for name in ("user", "item"))
        users, items = self._indices_of(user_ids, held_out)
        users[users < 0] = len(self._user_ids)  # unknown users share an extra index, which has no items
        is_known = (items >= 0) & (users < len(self._user_ids))
        all_pairs = np.r_[self._users, users[is_known]], np.r_[self._items, items[is_known]]
        taken = Interactions.of(*all_pairs, len(self._user_ids) + 1, len(self._item_ids))
        free = taken.free_counts(users)
        random = np.random.default_rng(seed)
        lengths = np.minimum(free, count)
        positions = np.zeros((len(users), min(count, int(free.max()))), np.int64)
        for row, length in enumerate(lengths):
            positions[row, :length] = random.choice(free[row], length, replace=False)
        has_negatives = lengths > 0
        if not has_negatives.any():
            raise DataError(
                "all_pairs user has all_pairs item, so there is nothing to rank. Give more items."
            )
        # Indices into the training items followed by the held-out ones, which training may lack.
        indices = np.column_stack(
            [len(self._item_ids) + np.arange(len(users)), taken.free_items(users, positions)]
        )
        chosen = indices[(np.arange(indices.shape[1]) <= lengths[:, None]) & has_negatives[:, None]]
        items = pa.concat_arrays([self._item_ids, held_out]).take(chosen)
        return Candidates(user_ids.filter(pa.array(has_negatives)), items, 1 + lengths[has_negatives])

    def count_known(self, user_ids: pa.Array, item_ids: pa.Array) -> int:
        """Counts how many of the given pairs are training pairs."""
        users, items = self._indices_of(user_ids, item_ids)
        keys = self._keys(users, items)[(users >= 0) & (items >= 0)]
        return int(np.isin(keys, self._keys(self._users, self._items)).sum())

    def rows(self, names: Sequence[str], chosen: np.ndarray | slice = slice(None)) -> pa.Table:
        """The `chosen` pairs as a table of user, item and a label of 1."""
        users = self._user_ids.take(self._users[chosen])
        items = self._item_ids.take(self._items[chosen])
        return pa.table([users, items, np.ones(len(users), np.float32)], names=list(names))


def _last_of_each(values: np.ndarray) -> np.ndarray:
    """The position of the last occurrence of each distinct value, in ascending order."""
    return np.sort(len(values) - 1 - np.unique(values[::-1], return_index=True)[1])
