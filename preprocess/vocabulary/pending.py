"""Keeps a bounded number of counts of values without an id, so that they add up over several extensions."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocess.vocabulary.counting import ValueCounts
from preprocess.vocabulary.hashing import text_hashes
from preprocess.vocabulary.history import FIELDS_BY_KIND, PENDING
from preprocess.vocabulary.string_index import StringIndex
from preprocess.vocabulary.vocabulary import FIELDS, Vocabulary

_RANKED_FIELDS = FIELDS_BY_KIND[PENDING].append(pa.field("priority", pa.int64()))


class PendingValues:
    """Selects the `limit` most promising values without an id, from a stream of their total counts.

    A value's priority is its count divided by one more than its idle time. Without that decay, values that
    have vanished would in time fill every place, and keep the new ones out.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._tables = [_RANKED_FIELDS.empty_table()]
        self._rows = 0
        self._lowest_priority = 0
        # The stored values that the new rows lack. Each one's count in the index is its idle time.
        self._absent = StringIndex()

    def carry_over(self, stored: pa.Table, counts: ValueCounts, expire_after: int) -> None:
        """Adds the `stored` counts to the new rows' `counts`, except those idle for `expire_after`."""
        is_seen = counts.contains(Vocabulary((stored.select(FIELDS.names),)))
        idle = np.where(is_seen, 0, stored["idle"].to_numpy() + 1)
        is_kept = idle < (expire_after or np.inf)
        is_absent = is_kept & ~is_seen
        self._absent.add(stored["value"].combine_chunks().filter(is_absent), idle[is_absent].astype(np.int64))
        counts.add(stored.filter(is_kept))

    def add(self, counted: pa.Table) -> None:
        """Offers values that got no id, with their total counts. Each value must come once."""
        values = counted["value"].combine_chunks()
        idle = np.zeros(len(values), np.int32)
        if len(self._absent):
            codes = self._absent.find(values)
            idle[codes >= 0] = self._absent.counts[codes[codes >= 0]]
        rate = np.minimum(256 * counted["count"].to_numpy() // (1 + idle), 2**31 - 1)
        # Ties go by hash. By text, the newest of a sequence of numbered ids would always lose.
        priority = rate << 32 | text_hashes(values)
        table = pa.table([values, counted["count"], idle, priority], schema=_RANKED_FIELDS)
        self._tables.append(table.filter(priority >= self._lowest_priority))
        self._rows += len(self._tables[-1])
        if self._rows > 2 * self._limit:
            self._trim()

    def table(self) -> pa.Table:
        """The selected values by descending priority, whatever the order in which they came."""
        self._trim()
        table = self._tables[0]
        priority = table["priority"].to_numpy()
        order = np.argsort(-priority)
        # Sorting by text is slow, so only the few values whose hashes collide are ordered by it.
        is_like_next = np.diff(priority[order]) == 0
        if is_like_next.any():
            tied = np.flatnonzero(np.r_[is_like_next, False] | np.r_[False, is_like_next])
            keys = [("priority", "descending"), ("value", "ascending")]
            order[tied] = order[tied][pc.sort_indices(table.take(order[tied]), keys).to_numpy()]
        return table.drop_columns("priority").take(order[: self._limit])

    def _trim(self) -> None:
        table = pa.concat_tables(self._tables)
        if len(table) > self._limit:
            priority = table["priority"].to_numpy()
            self._lowest_priority = np.partition(priority, -self._limit)[-self._limit]
            table = table.filter(priority >= self._lowest_priority)
        self._tables = [table]
        self._rows = len(table)
