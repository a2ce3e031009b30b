"""Reads the candidate lists that a ranking model is evaluated on: a held-out item and its negatives."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctrforge.data.batch import offsets_of
from ctrforge.errors import DataError
from preprocess.ranking.pairs import first_lines
from preprocess.ranking.tensors import read_matrix
from preprocess.readers.lines import read_lines
from preprocess.readers.sources import Source
from preprocess.readers.text import MISSING_WORDS
from preprocess.readers.values import TEXT, as_text

_LINE = re.compile(r"""\s*"?\(\s*([^\s,()]+)\s*,\s*([^\s,()]+)\s*\)"?(.*)""")
_ID = re.compile(r'[^\s,;|"]+')


@dataclass(frozen=True)
class Candidates:
    """One list of items to rank for each entry of `users`, with all ids as text.

    `items` holds the lists one after another, and `lengths` their sizes. The held-out item is first in each.
    """

    users: pa.Array
    items: pa.Array
    lengths: np.ndarray

    @property
    def held_out(self) -> pa.Array:
        """The held-out item of each list."""
        return self.items.take(offsets_of(self.lengths)[:-1])

    def rows(self, names: Sequence[str]) -> pa.Table:
        """The lists as a table of user, item and label. An item repeated within a list is kept once."""
        lists = np.arange(len(self.users)).repeat(self.lengths)
        items = self.items.dictionary_encode()
        _, kept = np.unique(lists * len(items.dictionary) + items.indices.to_numpy(), return_index=True)
        kept.sort()
        labels = np.zeros(len(lists), np.float32)
        labels[offsets_of(self.lengths)[:-1]] = 1
        return pa.table(
            [self.users.take(lists[kept]), self.items.take(kept), labels[kept]], names=list(names)
        )


def has_negatives(source: Source) -> bool:
    """Whether a source is a text file with lines such as `(user,item) negative negative ...`."""
    return any(map(_LINE.match, first_lines(source)))


def read_candidates(source: Source) -> Candidates:
    """Reads a text file with lines such as `(user,item) negative negative ...`."""
    users = []
    items = []
    length = 0
    for first, chunk in read_lines(source):
        chunk_items: list[str] = []
        for number, line in enumerate(chunk.decode().split("\n"), start=first):
            if not _ID.search(line):
                continue
            location = f"{source.name}, line {number}"
            user, *line_items = _parse_line(line, location)
            length = length or len(line_items)
            # A line that was cut short would inflate every model's metrics.
            if len(line_items) != length:
                raise DataError(
                    f"{location}: it has {len(line_items) - 1} negatives, and the first line {length - 1}.",
                    "Give every user the same number of negatives.",
                )
            users.append(user)
            chunk_items += line_items
        items.append(as_text(pa.array(chunk_items, TEXT)))
    return Candidates(as_text(pa.array(users, TEXT)), pa.concat_arrays(items), np.full(len(users), length))


def _parse_line(line: str, location: str) -> list[str]:
    """The ids on one line: the user, the held-out item, and then the negatives."""
    match = _LINE.match(line)
    negatives = _ID.findall(match[3]) if match else []
    if not match or not negatives:
        raise DataError(f"{location}: {line[:40]!r} is not `(user,item)` and negatives.", "Correct the line.")
    ids = [match[1], match[2], *negatives]
    for word in ids:
        if word in MISSING_WORDS or word[0] == "#":
            raise DataError(f"{location}: {word!r} is no id.", "Correct the line.")
    return ids


def with_tensor_negatives(pairs: pa.Table, source: Source) -> Candidates:
    """Joins held-out pairs with a tensor file that has one row of negatives for each pair."""
    negatives = read_matrix(source)
    if len(negatives) != len(pairs):
        raise DataError(
            f"{source.name} has {len(negatives):,} rows for {len(pairs):,} pairs.",
            "Give one row of negatives for each pair.",
        )
    count, width = negatives.shape
    items = pa.concat_arrays([pairs["item"].combine_chunks(), as_text(pa.array(negatives.ravel()))])
    order = np.column_stack([np.arange(count), count + np.arange(negatives.size).reshape(count, width)])
    return Candidates(pairs["user"].combine_chunks(), items.take(order.ravel()), np.full(count, 1 + width))
