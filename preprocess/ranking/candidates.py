"""The lists to rank: for each user, a held-out item and its negatives."""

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
    """`items` has each user's `lengths` of them in turn, the held-out one first. Ids are text."""

    users: pa.Array
    items: pa.Array
    lengths: np.ndarray

    @property
    def held_out(self) -> pa.Array:
        return self.items.take(offsets_of(self.lengths)[:-1])

    def rows(self, names: Sequence[str]) -> pa.Table:
        """User, item and label. An item that a list repeats is there once, at its first place."""
        lists, items = np.arange(len(self.users)).repeat(self.lengths), self.items.dictionary_encode()
        _, kept = np.unique(lists * len(items.dictionary) + items.indices.to_numpy(), return_index=True)
        kept.sort()
        labels = np.zeros(len(lists), np.float32)
        labels[offsets_of(self.lengths)[:-1]] = 1
        return pa.table(
            [self.users.take(lists[kept]), self.items.take(kept), labels[kept]], names=list(names)
        )


def has_negatives(source: Source) -> bool:
    return any(map(_LINE.match, first_lines(source)))


def read_candidates(source: Source) -> Candidates:
    """Of lines such as `(user,item) negative negative ...`."""
    users, items, length = [], [], 0
    for first, chunk in read_lines(source.content):
        own: list[str] = []
        for number, line in enumerate(chunk.decode().split("\n"), start=first):
            if not _ID.search(line):
                continue
            if not (match := _LINE.match(line)) or not (negatives := _ID.findall(match[3])):
                raise DataError(
                    f"{source.name}, line {number}: {line[:40]!r} is not `(user,item)` and negatives. "
                    "Correct it."
                )
            if blank := [
                word for word in (match[1], match[2], *negatives) if word in MISSING_WORDS or word[0] == "#"
            ]:
                raise DataError(f"{source.name}, line {number}: {blank[0]!r} is no id. Correct it.")
            # A line that was cut short would flatter every model.
            if 1 + len(negatives) != (length := length or 1 + len(negatives)):
                raise DataError(
                    f"{source.name}, line {number}: it has {len(negatives)} negatives, and the first line "
                    f"{length - 1}. Give every user as many."
                )
            users.append(match[1])
            own += [match[2], *negatives]
        items.append(as_text(pa.array(own, TEXT)))
    return Candidates(as_text(pa.array(users, TEXT)), pa.concat_arrays(items), np.full(len(users), length))


def with_tensor_negatives(pairs: pa.Table, source: Source) -> Candidates:
    """The tensor has a row for each pair."""
    negatives = read_matrix(source)
    if len(negatives) != len(pairs):
        raise DataError(
            f"{source.name} has {len(negatives):,} rows for {len(pairs):,} pairs. Give one for each."
        )
    count, width = negatives.shape
    items = pa.concat_arrays([pairs["item"].combine_chunks(), as_text(pa.array(negatives.ravel()))])
    order = np.column_stack([np.arange(count), count + np.arange(negatives.size).reshape(count, width)])
    return Candidates(pairs["user"].combine_chunks(), items.take(order.ravel()), np.full(count, 1 + width))
