"""The mean and variance of a stream of numbers, in constant memory."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Moments:
    """The count, mean and variance of some numbers, which can be merged with those of more numbers.

    Values are measured from the first one, so that a large offset loses no precision and a constant has a
    deviation of exactly 0. Fingerprints include the results, so the order of the arithmetic is fixed.
    """

    count: int = 0
    # Each is a float after `of`. After `of_columns`, the first two are vectors and the last is a matrix.
    origin: Any = 0.0
    shifted_mean: Any = 0.0
    squared_deviations: Any = 0.0

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """The moments of a vector of floats, leaving out NaN."""
        present = values[~np.isnan(values)]
        if not len(present):
            return cls()
        with np.errstate(over="ignore", invalid="ignore"):
            shifted = present - present[0]
            mean = shifted.mean()
            return cls(len(present), present[0], mean, np.square(shifted - mean).sum())

    @classmethod
    def of_columns(cls, values: np.ndarray) -> "Moments":
        """The joint moments of the columns of a [rows, columns] array without NaN."""
        if not len(values):
            return cls()
        origin = values[0].astype(np.float64)
        shifted = values - origin
        mean = shifted.mean(0)
        centred = shifted - mean
        return cls(len(values), origin, mean, centred.T @ centred)

    def add(self, other: "Moments") -> None:
        """Merges in the moments of more numbers, by the formula of Chan et al. (1979)."""
        if not other.count:
            return
        if not self.count:
            self.origin = other.origin
        total = self.count + other.count
        with np.errstate(over="ignore", invalid="ignore"):
            gap = other.origin - self.origin + other.shifted_mean - self.shifted_mean
            between = np.multiply.outer(gap, gap) * self.count * other.count / total
            self.squared_deviations += other.squared_deviations + between
            self.shifted_mean += gap * other.count / total
        self.count = total

    @property
    def mean(self) -> float:
        """The mean of the numbers, or 0 if there are none."""
        return float(self.origin + self.shifted_mean)

    @property
    def std(self) -> float:
        """The sample standard deviation, or 0 for fewer than two numbers."""
        return math.sqrt(self.squared_deviations / (self.count - 1)) if self.count > 1 else 0.0

    @property
    def covariance_of_means(self) -> np.ndarray:
        """The covariance matrix of the columns' means after `of_columns`, which is NaN for a single row."""
        divisor = self.count * (self.count - 1) if self.count > 1 else np.nan
        return np.asarray(self.squared_deviations / divisor)
