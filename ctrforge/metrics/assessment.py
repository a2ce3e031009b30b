"""What a full evaluation finds for one label, and the 95% intervals that go with it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

# Each call starts a pass over the rows: their labels, and [rows, models] scores. A second model is the
# baseline.
Passes = Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]]
BOUNDS = ("_low", "_high")
_Z = 1.959963984540054


@dataclass(frozen=True)
class Assessment:
    metrics: dict[str, float]
    # For the model and then the baseline, if they were asked for. Each curve has one row for each point.
    curves: Sequence[dict[str, np.ndarray]] = field(default_factory=list)


class Moments:
    """The means of a stream of [rows, columns] values, and their uncertainty."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: np.ndarray = np.zeros(1)
        self._products: np.ndarray = np.zeros((1, 1))

    def add(self, values: np.ndarray) -> None:
        if not len(values):
            return
        mean = values.mean(0, dtype=np.float64)
        centred, shift, total = values - mean, mean - self.mean, self.count + len(values)
        between = np.outer(shift, shift) * self.count * len(values) / total
        self._products = self._products + centred.T @ centred + between
        self.mean, self.count = self.mean + shift * len(values) / total, total

    @property
    def covariance(self) -> np.ndarray:
        """Of the means. A single row leaves it unknown."""
        return self._products / (self.count * (self.count - 1) if self.count > 1 else np.nan)


def estimates(
    name: str, values: Sequence[float], covariance: np.ndarray | None, most: float = math.inf
) -> dict[str, float]:
    """A metric from 0 to `most` with its interval and, given two values, the first's lead over the second."""

    def around(key: str, value: float, weights: list[int], least: float) -> dict[str, float]:
        variance = math.nan if covariance is None else float(weights @ covariance @ np.array(weights))
        # Rows that all agree, such as a few hits without a miss, don't show how far a metric could vary.
        if math.isnan(variance) or (key == name and not variance):
            return {key: value}
        reach = _Z * math.sqrt(max(variance, 0))
        return {key: value, f"{key}_low": max(value - reach, least), f"{key}_high": min(value + reach, most)}

    own, *others = map(float, values)
    found = around(name, own, [1, 0][: len(values)], 0.0)
    for other in others:
        found[f"baseline_{name}"] = other
        found.update(around(f"{name}_difference", own - other, [1, -1], -most))
    return found
