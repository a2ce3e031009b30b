"""Statistics of numbers, gathered block by block in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_VALUES_AT_ONCE = 1 << 20
_SIGN = np.uint64(1 << 63)


@dataclass(frozen=True)
class Scale:
    mean: float
    std: float


@dataclass(frozen=True)
class Median:
    value: float


@dataclass
class Moments:
    """Measured from the first value, which survives large offsets and gives a constant a deviation of 0."""

    count: int = 0
    origin: float = 0.0
    mean: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        if not len(present := values[~np.isnan(values)]):
            return cls()
        with np.errstate(over="ignore", invalid="ignore"):
            shifted = present - present[0]
            mean = shifted.mean()
            return cls(len(present), present[0], mean, np.square(shifted - mean).sum())

    def add(self, other: "Moments") -> None:
        if not other.count:
            return
        self.origin = self.origin if self.count else other.origin
        with np.errstate(over="ignore", invalid="ignore"):
            gap, total = other.origin - self.origin + other.mean - self.mean, self.count + other.count
            self.squares += other.squares + gap * gap * self.count * other.count / total
            self.mean += gap * other.count / total
        self.count = total

    def scale(self) -> Scale:
        std = math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else 0.0
        return Scale(float(self.origin + self.mean), std)


class ExactQuantiles:
    """Keeps numbers in a file, and finds the one of any rank exactly, sixteen bits a pass."""

    def __init__(self, file: Path) -> None:
        self._file, self.count = file, 0

    def add(self, values: np.ndarray) -> None:
        bits = values[~np.isnan(values)].view(np.uint64)
        with open(self._file, "ab") as stream:  # as integers, in the same order
            stream.write(np.where(bits >= _SIGN, ~bits, bits | _SIGN).data)
        self.count += len(bits)

    def _pieces(self) -> Iterator[np.ndarray]:
        for start in range(0, self.count, _VALUES_AT_ONCE):
            yield np.fromfile(self._file, np.uint64, _VALUES_AT_ONCE, offset=8 * start)

    def at(self, rank: int) -> float:
        """Counted from 0, for the smallest."""
        prefix = 0
        for shift in map(np.uint64, (48, 32, 16, 0)):
            counts = np.zeros(1 << 16, np.int64)
            for piece in self._pieces():
                leading = piece >> shift
                digits = leading[leading >> np.uint64(16) == np.uint64(prefix)] & np.uint64(0xFFFF)
                counts += np.bincount(digits.astype(np.int64), minlength=len(counts))
            digit = int(np.searchsorted(counts.cumsum(), rank, "right"))
            prefix, rank = prefix << 16 | digit, rank - int(counts[:digit].sum())
        bits = np.array([prefix], np.uint64)
        return float(np.where(bits >= _SIGN, bits ^ _SIGN, ~bits).view(np.float64)[0])

    def median(self) -> float:
        """0 for no numbers."""
        return self.at((self.count - 1) // 2) / 2 + self.at(self.count // 2) / 2 if self.count else 0.0
