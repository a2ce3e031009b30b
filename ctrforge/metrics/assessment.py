"""The result of evaluating one label in full, and the 95% confidence intervals in it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ctrforge.metrics.definitions import definition_of
from ctrforge.metrics.stream import RowWeights

# Starts a pass over one label's rows. Each chunk has [rows] labels and [rows, models] scores, where the first
# model is the one that is evaluated, and a second is its baseline.
ReadScores = Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]]
# Starts a pass over the weights of the same rows.
ReadWeights = Callable[[], RowWeights]
# The points of each curve, by name, with one row for each point.
Curves = dict[str, np.ndarray]

CALIBRATION_BINS = 10
HISTOGRAM_BINS = 30
# The 97.5th percentile of the standard normal distribution.
_Z_95 = 1.959963984540054


class Assessment(NamedTuple):
    """One label's metrics with their intervals, and the curves of the model and then of any baseline."""

    metrics: dict[str, float]
    curves: Sequence[Curves] = ()


def no_weights() -> RowWeights:
    """The `ReadWeights` of rows that all count alike."""
    return None


def weighted_deviations(
    values: np.ndarray, means: Any, weights: np.ndarray, mean_weight: float
) -> np.ndarray:
    """Each row's influence on the weighted `means` of the columns of `values`.

    The plain mean of the result varies as the weighted mean does, if each row is one draw whatever its
    weight. Counting a weight as that many draws would make an interval depend on the weights' unit.
    """
    return (values - means) * (weights.astype(np.float64) / mean_weight)[:, None]


def with_intervals(name: str, values: Sequence[float], covariance: np.ndarray | None) -> dict[str, float]:
    """A metric with its 95% interval and, given a baseline's value too, the difference with its interval.

    `values` are the model's and then any baseline's. Without their `covariance`, there are no intervals.
    """

    def variance(*weights: int) -> float:
        return math.nan if covariance is None else float(np.array(weights) @ covariance @ np.array(weights))

    maximum, value = float(definition_of(name).maximum), float(values[0])
    has_baseline = len(values) > 1
    metrics = {name: value}
    model_variance = variance(1, 0) if has_baseline else variance(1)
    # Rows that all agree, such as a few hits without a miss, don't show how far a metric could vary.
    if model_variance != 0:
        metrics.update(_interval(name, value, model_variance, 0.0, maximum))
    if has_baseline:
        baseline = float(values[1])
        metrics[f"baseline_{name}"] = baseline
        metrics[f"{name}_difference"] = value - baseline
        metrics.update(_interval(f"{name}_difference", value - baseline, variance(1, -1), -maximum, maximum))
    return metrics


def _interval(key: str, value: float, variance: float, minimum: float, maximum: float) -> dict[str, float]:
    """The ends of a value's normal 95% interval, or nothing if the variance is NaN."""
    if math.isnan(variance):
        return {}
    margin = _Z_95 * math.sqrt(max(variance, 0))
    return {f"{key}_low": max(value - margin, minimum), f"{key}_high": min(value + margin, maximum)}
