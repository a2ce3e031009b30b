"""Assigns rows to segments by the value of a column, for --slice_by and --group_by."""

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

MAX_SEGMENTS = 20
_RANGE_COUNT = 5
_SAMPLE_ROWS = 100_000
# The segment numbers of rows without a value, and of rows whose value has no segment of its own.
MISSING, OTHER = -2, -1


@dataclass(frozen=True)
class Segment:
    """A subset of the rows that gets metrics of its own."""

    number: int
    # The text that follows the column's name in the segment's name, such as `=US` or ` is missing`.
    condition: str


REMAINING_SEGMENTS = [Segment(OTHER, " is other"), Segment(MISSING, " is missing")]


class Grouping(ABC):
    """Divides rows into segments by one column, which it takes in chunks and keeps on disk as numbers."""

    def __init__(self, column: str, feed: Feed, dtype: type) -> None:
        self.column = column
        self.spool = Spool(dtype)
        self._source = feed.name

    def add(self, values: pa.Array, counted: np.ndarray | None = None) -> None:
        """Adds the column's next rows. Given the mask `counted`, rows outside it are taken as missing."""
        if counted is not None:
            values = values.take(pa.array(np.arange(len(values)), mask=~counted))
        with error_context(Origin(self._source, len(self.spool) + 1), self.column):
            if is_list(values.type):
                raise BadValueError(
                    "it holds lists, and a row can be in one group only. Name another column."
                )
            self.spool.add(self._read(values))

    @abstractmethod
    def _read(self, values: pa.Array) -> np.ndarray:
        """Converts a chunk of the column to the numbers that are kept on disk."""

    @abstractmethod
    def segments(self) -> list[Segment]:
        """Chooses the segments, some of which may have no rows. Call it once, after the last `add`."""

    @abstractmethod
    def segment_numbers(self) -> Iterator[np.ndarray]:
        """Yields each row's segment number, in the same chunks as a spool. Call `segments` first."""

    def close(self) -> None:
        """Deletes the temporary files."""
        self.spool.close()


class ValueGrouping(Grouping):
    """Groups rows by each distinct value of a column. The commonest values get a segment each.

    The spool has each row's group number, which is negative for a missing or an unseen value.
    """

    def __init__(self, column: str, feed: Feed) -> None:
        super().__init__(column, feed, np.int32)
        self._index = StringIndex()
        self._fitted = feed.fitted
        # A dataset has ids in the place of a feature's values, and one id for all the unseen ones.
        self._first_id = None if feed.is_raw else first_ids(feed.fitted).get(column)

    def _read(self, values: pa.Array) -> np.ndarray:
        text = as_text(values)
        is_absent = pc.equal(text, "").fill_null(True).to_numpy(zero_copy_only=False)
        left_over = np.full(len(text), MISSING)
        if self._first_id is not None:
            ids = values.fill_null(NULL_ID).to_numpy(zero_copy_only=False)
            is_absent = ids < self._first_id
            left_over = np.where(ids < UNKNOWN_ID, MISSING, OTHER)
        self._index.add(text.filter(pa.array(~is_absent)))
        return np.where(is_absent, left_over, self._index.find(text))

    def release_index(self) -> StringIndex:
        """Returns the index of the distinct values, and drops this grouping's reference to free memory."""
        index = self._index
        self._index = StringIndex()
        if not len(index):  # JSON has no header in which a misspelt name would be missed
            log.warning(f"{self._source}: no row has a value for {self.column}.")
        return index

    def segments(self) -> list[Segment]:
        index = self.release_index()
        counts = index.counts
        largest = np.argsort(-counts, kind="stable")[:MAX_SEGMENTS]
        names = self._raw_values(index.values.take(largest).to_pylist())
        self._has_segment = np.zeros(len(counts) + 1, bool)
        self._has_segment[largest] = True
        named = sorted(
            zip(largest.tolist(), names, strict=True), key=lambda pair: (-counts[pair[0]], pair[1])
        )
        return [*(Segment(number, f"={name}") for number, name in named), *REMAINING_SEGMENTS]

    def _raw_values(self, texts: list[str]) -> list[str]:
        """Looks up a dataset's ids in the column's vocabulary. Other values are returned as they are."""
        if self._first_id is None or self._fitted is None:
            return texts
        indices = [int(text) - self._first_id for text in texts]
        names = list(texts)
        start = 0
        for values in self._fitted.vocabularies[self.column].values():
            for position, index in enumerate(indices):
                if 0 <= index - start < len(values):
                    names[position] = values[index - start].as_py()
            start += len(values)
            if start > max(indices, default=0):
                break
        return names

    def segment_numbers(self) -> Iterator[np.ndarray]:
        for groups in self.spool:
            yield np.where((groups < 0) | self._has_segment[groups.clip(0)], groups, OTHER)


class RangeGrouping(Grouping):
    """Groups rows by ranges of a continuous feature, each with about as many rows as the others.

    A feature with few distinct values gets a segment for each value instead.
    """

    def __init__(self, column: str, feed: Feed, decimal: Decimal) -> None:
        super().__init__(column, feed, np.float64)
        self._decimal = decimal
        self._distinct = np.empty(0)

    def _read(self, values: pa.Array) -> np.ndarray:
        numbers = as_numbers(values, self._decimal)
        if len(self._distinct) <= MAX_SEGMENTS:
            self._distinct = np.union1d(self._distinct, numbers[~np.isnan(numbers)])
        return numbers

    def segments(self) -> list[Segment]:
        if len(self._distinct) <= MAX_SEGMENTS:
            self._edges = self._distinct[1:]
            conditions = [f"={_format_value(value)}" for value in self._distinct]
        else:
            step = len(self.spool) // _SAMPLE_ROWS + 1
            sample = np.concatenate([chunk[~np.isnan(chunk)][::step].copy() for chunk in self.spool])
            edges = np.unique(np.quantile(sample, np.arange(1, _RANGE_COUNT) / _RANGE_COUNT, method="higher"))
            # Where many rows have the lowest value, they get a range of their own.
            above = sample[sample > sample.min()]
            self._edges = np.unique(
                np.where(edges > sample.min(), edges, above.min() if len(above) else edges)
            )
            conditions = _range_conditions([_format_value(edge) for edge in self._edges])
        return [*map(Segment, range(len(conditions)), conditions), *REMAINING_SEGMENTS]

    def segment_numbers(self) -> Iterator[np.ndarray]:
        return (np.where(np.isnan(chunk), MISSING, np.digitize(chunk, self._edges)) for chunk in self.spool)


def _format_value(value: float) -> str:
    """Writes a number with all its digits, so that no two segments have the same name."""
    # A dataset's values are float32, whose shortest form has fewer digits.
    narrow = np.float32(value) if abs(value) < 1e38 else value
    return str(narrow if float(narrow) == value else value).removesuffix(".0")


def _range_conditions(edges: Sequence[str]) -> list[str]:
    """Names the ranges below, between and above the edges."""
    inner = [f" from {low} to under {high}" for low, high in pairwise(edges)]
    return [f" under {edges[0]}", *inner, f" from {edges[-1]}"]
