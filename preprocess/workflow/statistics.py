"""The statistics that numeric operators learn, and exact quantiles in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_VALUES_PER_CHUNK = 1 << 20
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
        prefix = 0
        for shift in map(np.uint64, (48, 32, 16, 0)):
            counts = np.zeros(1 << 16, np.int64)
            for chunk in self._chunks():
                leading = chunk >> shift
                digits = leading[leading >> np.uint64(16) == np.uint64(prefix)] & np.uint64(0xFFFF)
                counts += np.bincount(digits.astype(np.int64), minlength=len(counts))
            digit = int(np.searchsorted(counts.cumsum(), rank, "right"))
            prefix = prefix << 16 | digit
            rank -= int(counts[:digit].sum())
        bits = np.array([prefix], np.uint64)
        return float(np.where(bits >= _SIGN_BIT, bits ^ _SIGN_BIT, ~bits).view(np.float64)[0])

    def median(self) -> float:
        """The median of the values, or 0 if there are none."""
        if not self.count:
            return 0.0
        return self.at((self.count - 1) // 2) / 2 + self.at(self.count // 2) / 2
