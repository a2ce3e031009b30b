"""Deals rows into groups by a column's value, and names the groups that are worth a line each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import Origin, is_list
from ctrforge.data.schema import NULL_ID, UNKNOWN_ID
from ctrforge.log import log
from ctrforge.metrics.spool import Spool
from inference.scoring.feeds import Feed
from inference.scoring.unseen import first_ids
from preprocess.execution.raw_dataset import error_context
from preprocess.readers.values import BadValueError, Decimal, as_numbers, as_text
from preprocess.vocabulary.string_index import StringIndex

MOST_SEGMENTS = 20
_RANGES = 5
_ROWS_SAMPLED = 100_000
_MISSING, _OTHER = -2, -1


@dataclass(frozen=True)
class Segment:
    """`condition` follows the column's name, as in `=US` or ` is missing`."""

    number: int
    condition: str


_LEFT_OVER = [Segment(_OTHER, " is other"), Segment(_MISSING, " is missing")]


class Grouping(ABC):
    """Takes a column piece by piece, and keeps a number for each row on disk."""

    def __init__(self, column: str, feed: Feed, dtype: type) -> None:
        self.column, self.spool, self._source = column, Spool(dtype), feed.name

    def add(self, values: pa.Array, counted: np.ndarray | None = None) -> None:
        """The values of rows that are not `counted` are taken as missing."""
        if counted is not None:
            values = values.take(pa.array(np.arange(len(values)), mask=~counted))
        with error_context(Origin(self._source, len(self.spool) + 1), self.column):
            if is_list(values.type):
                raise BadValueError(
                    "it holds lists, and a row can be in one group only. Name another column."
                )
            self.spool.add(self._read(values))

    @abstractmethod
    def _read(self, values: pa.Array) -> np.ndarray: ...

    @abstractmethod
    def segments(self) -> list[Segment]:
        """Call it once, after the last row. Those for the remaining rows may be empty."""

    @abstractmethod
    def segment_numbers(self) -> Iterator[np.ndarray]:
        """Each row's, in the chunks of a spool."""


class Values(Grouping):
    """Numbers the distinct values. A row without one of its own gets a negative number."""

    def __init__(self, column: str, feed: Feed) -> None:
        super().__init__(column, feed, np.int32)
        self._index, self._fitted = StringIndex(), feed.fitted
        # A dataset has ids in the place of a feature's values, and one id for all the unseen ones.
        self._first_id = None if feed.is_raw else first_ids(feed.fitted).get(column)

    def _read(self, values: pa.Array) -> np.ndarray:
        text = as_text(values)
        is_absent = pc.equal(text, "").fill_null(True).to_numpy(zero_copy_only=False)
        left_over = np.full(len(text), _MISSING)
        if self._first_id is not None:
            ids = values.fill_null(NULL_ID).to_numpy(zero_copy_only=False)
            is_absent, left_over = ids < self._first_id, np.where(ids < UNKNOWN_ID, _MISSING, _OTHER)
        self._index.add(text.filter(pa.array(~is_absent)))
        return np.where(is_absent, left_over, self._index.find(text))

    def release(self) -> StringIndex:
        """The values, which are no longer kept here."""
        index, self._index = self._index, StringIndex()
        if not len(index):  # JSON has no header in which a misspelt name would be missed
            log.warning(f"{self._source}: no row has a value for {self.column}.")
        return index

    def segments(self) -> list[Segment]:
        index = self.release()
        counts = index.counts
        largest = np.argsort(-counts, kind="stable")[:MOST_SEGMENTS]
        names = self._names(index.values.take(largest).to_pylist())
        self._shown = np.zeros(len(counts) + 1, bool)
        self._shown[largest] = True
        named = sorted(zip(largest.tolist(), names, strict=True), key=lambda own: (-counts[own[0]], own[1]))
        return [*(Segment(number, f"={name}") for number, name in named), *_LEFT_OVER]

    def _names(self, words: list[str]) -> list[str]:
        if self._first_id is None or self._fitted is None:
            return words
        places, names, start = [int(word) - self._first_id for word in words], list(words), 0
        for values in self._fitted.vocabularies[self.column].values():
            for position, place in enumerate(places):
                if 0 <= place - start < len(values):
                    names[position] = values[place - start].as_py()
            if (start := start + len(values)) > max(places, default=0):
                break
        return names

    def segment_numbers(self) -> Iterator[np.ndarray]:
        return (np.where((own < 0) | self._shown[own.clip(0)], own, _OTHER) for own in self.spool)


class Ranges(Grouping):
    """A continuous feature's ranges, of about equal counts of rows. A few values get a segment each."""

    def __init__(self, column: str, feed: Feed, decimal: Decimal) -> None:
        super().__init__(column, feed, np.float64)
        self._decimal = decimal
        self._distinct = np.empty(0)

    def _read(self, values: pa.Array) -> np.ndarray:
        numbers = as_numbers(values, self._decimal)
        if len(self._distinct) <= MOST_SEGMENTS:
            self._distinct = np.union1d(self._distinct, numbers[~np.isnan(numbers)])
        return numbers

    def segments(self) -> list[Segment]:
        if len(self._distinct) <= MOST_SEGMENTS:
            self._edges = self._distinct[1:]
            conditions = [f"={_shown(value)}" for value in self._distinct]
        else:
            step = len(self.spool) // _ROWS_SAMPLED + 1
            sample = np.concatenate([own[~np.isnan(own)][::step].copy() for own in self.spool])
            edges = np.unique(np.quantile(sample, np.arange(1, _RANGES) / _RANGES, method="higher"))
            # Where most rows have the least value, they get a range of their own.
            above = sample[sample > sample.min()]
            self._edges = np.unique(
                np.where(edges > sample.min(), edges, above.min() if len(above) else edges)
            )
            conditions = _range_conditions([_shown(edge) for edge in self._edges])
        return [*map(Segment, range(len(conditions)), conditions), *_LEFT_OVER]

    def segment_numbers(self) -> Iterator[np.ndarray]:
        return (np.where(np.isnan(own), _MISSING, np.digitize(own, self._edges)) for own in self.spool)


def _shown(value: float) -> str:
    """In full, so that no two are alike. A dataset's values are float32."""
    narrow = np.float32(value) if abs(value) < 1e38 else value
    return str(narrow if float(narrow) == value else value).removesuffix(".0")


def _range_conditions(edges: Sequence[str]) -> list[str]:
    inner = [f" from {low} to under {high}" for low, high in pairwise(edges)]
    return [f" under {edges[0]}", *inner, f" from {edges[-1]}"]
