"""The statistics that numeric operators learn, and exact quantiles in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_VALUES_PER_CHUNK = 1 << 20
# Each rank needs 65,536 counters during a pass.
_RANKS_PER_PASS = 32
_SIGN_BIT = np.uint64(1 << 63)


@dataclass(frozen=True)
class MeanStd:
    """The mean and the sample standard deviation that Normalize learned for a column."""

    mean: float
    std: float


@dataclass(frozen=True)
class Median:
    """The median that FillMedian learned for a column."""

    value: float


@dataclass(frozen=True)
class Boundaries:
    """The upper limits of the ranges that QuantileBuckets learned. The last range has no limit."""

    values: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Encoding:
    """The number that an encoder learned for each category, followed by the number for an unseen one."""

    values: np.ndarray


class ExactQuantiles:
    """Finds exact quantiles of any number of float64 values, which it keeps in a file.

    It uses radix selection: each of four passes over the file determines 16 bits of the answer.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self.count = 0

    def add(self, values: np.ndarray) -> None:
        """Appends the values to the file, leaving out NaN."""
        bits = values[~np.isnan(values)].view(np.uint64)
        with open(self._file, "ab") as stream:
            # Flipping these bits gives unsigned integers that sort as the floats do.
            stream.write(np.where(bits >= _SIGN_BIT, ~bits, bits | _SIGN_BIT).data)
        self.count += len(bits)

    def _chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, self.count, _VALUES_PER_CHUNK):
            yield np.fromfile(self._file, np.uint64, _VALUES_PER_CHUNK, offset=8 * start)

    def at(self, rank: int) -> float:
        """The value at position `rank` in ascending order, where 0 is the smallest."""
        return float(self._at_ranks([rank])[0])

    def quantiles(self, parts: int) -> np.ndarray:
        """The last value of each of `parts` equal parts of the sorted values, except the last part."""
        ranks = [-(-self.count * part // parts) - 1 for part in range(1, parts) if self.count]
        batches = (ranks[start : start + _RANKS_PER_PASS] for start in range(0, len(ranks), _RANKS_PER_PASS))
        return np.concatenate([np.empty(0), *map(self._at_ranks, batches)])

    def _at_ranks(self, ranks: Sequence[int]) -> np.ndarray:
        if self.count <= _VALUES_PER_CHUNK:
            bits = np.sort(next(self._chunks()))[list(ranks)]
        else:
            bits = self._select(np.array(ranks))
        return np.where(bits >= _SIGN_BIT, bits ^ _SIGN_BIT, ~bits).view(np.float64)

    def _select(self, ranks: np.ndarray) -> np.ndarray:
        """The stored integers at these ranks, which it finds 16 bits at a time."""
        prefixes = np.zeros(len(ranks), np.uint64)
        for shift in map(np.uint64, (48, 32, 16, 0)):
            distinct, numbers = np.unique(prefixes, return_inverse=True)
            counts = np.zeros(len(distinct) << 16, np.int64)
            for chunk in self._chunks():
                leading = chunk >> shift
                above = leading >> np.uint64(16)
                found = np.searchsorted(distinct[:-1], above)
                cells = found << 16 | (leading & np.uint64(0xFFFF)).astype(np.int64)
                counts += np.bincount(cells[distinct[found] == above], minlength=len(counts))
            for position, number in enumerate(numbers):
                own = counts.reshape(len(distinct), -1)[number]
                digit = int(np.searchsorted(own.cumsum(), ranks[position], "right"))
                prefixes[position] = int(prefixes[position]) << 16 | digit
                ranks[position] -= own[:digit].sum()
        return prefixes

    def median(self) -> float:
        """The median of the values, or 0 if there are none."""
        if not self.count:
            return 0.0
        return self.at((self.count - 1) // 2) / 2 + self.at(self.count // 2) / 2
