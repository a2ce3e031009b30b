"""What operators learn from the training data, gathered block by block."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocess.string_index import MISSING, UNKNOWN, StringIndex

# NVTabular 23.08's ids. 0 is kept for padding and never given out.
NULL_ID = 1
UNKNOWN_ID = 2
FIRST_ID = 3


@dataclass(frozen=True)
class Scale:
    mean: float
    std: float


class Moments:
    """Mean and sample deviation, merged in a way that survives large offsets."""

    def __init__(self) -> None:
        self._count = 0
        self._origin = 0.0
        self._mean = 0.0
        self._squares = 0.0

    def add(self, values: np.ndarray) -> None:
        present = values[~np.isnan(values)]
        if not len(present):
            return
        if not self._count:
            # Measured from the first value, a constant column has a deviation of exactly 0.
            self._origin = float(present[0])
        with np.errstate(over="ignore", invalid="ignore"):
            shifted = present - self._origin
            mean, total = shifted.mean(), self._count + len(present)
            gap = mean - self._mean
            self._squares += np.square(shifted - mean).sum() + gap * gap * self._count * len(present) / total
            self._mean += gap * len(present) / total
        self._count = total

    def scale(self) -> Scale:
        std = math.sqrt(self._squares / (self._count - 1)) if self._count > 1 else 0.0
        return Scale(float(self._origin + self._mean), std)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The values that have ids of their own, in the order of those ids."""

    values: pa.Array
    counts: np.ndarray

    @classmethod
    def most_frequent(cls, seen: StringIndex, at_least: int, at_most: int | None) -> "Vocabulary":
        """By falling count. Ties go by value, so the order of the rows doesn't matter."""
        frequent = pa.table({"value": seen.values, "count": seen.counts}).filter(seen.counts >= at_least)
        order = pc.sort_indices(frequent, [("count", "descending"), ("value", "ascending")])
        kept = frequent.take(order[:at_most])
        return cls(kept["value"].combine_chunks(), kept["count"].to_numpy())

    @property
    def cardinality(self) -> int:
        return FIRST_ID + len(self.values)

    @cached_property
    def digest(self) -> str:
        lengths = pc.binary_length(self.values).to_numpy().astype("<i8")
        digest = hashlib.sha256(lengths.tobytes())
        for start in range(0, len(self.values), 65_536):
            digest.update("".join(self.values[start : start + 65_536].to_pylist()).encode())
        return digest.hexdigest()

    @cached_property
    def _index(self) -> StringIndex:
        index = StringIndex()
        if len(self.values):
            index.add(self.values)
        return index

    def encode(self, text: pa.Array) -> np.ndarray:
        numbers = self._index.find(text)
        return np.select([numbers == MISSING, numbers == UNKNOWN], [NULL_ID, UNKNOWN_ID], numbers + FIRST_ID)
