"""Metrics for labels that are numbers, such as RMSE. They take constant memory."""

import math

import numpy as np

from ctrforge.metrics.assessment import (
    CALIBRATION_BINS,
    HISTOGRAM_BINS,
    Assessment,
    Curves,
    ReadScores,
    ReadWeights,
    no_weights,
    weighted_deviations,
    with_intervals,
)
from ctrforge.metrics.moments import Moments
from ctrforge.metrics.stream import RowWeights, no_labels_error, weighted_sum, with_weights

_SAMPLE_ROWS = 100_000


class RegressionAccumulator:
    """Sums the errors of each model's scores for one label, batch by batch."""

    def __init__(self, models: int = 1) -> None:
        self.rows = 0
        self.weight = 0.0
        self._squared_errors = np.zeros(models)
        self._squared_relative_errors = np.zeros(models)
        self._nonzero_labels = np.zeros(models)

    def add(self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Adds one label's values and [rows, models] scores. One model's scores may be a vector."""
        labels = labels[:, None]
        errors = scores.astype(np.float64).reshape(len(labels), len(self._squared_errors)) - labels
        is_nonzero = labels != 0
        relative_errors = np.divide(errors, labels, np.zeros_like(errors), where=is_nonzero)
        self.rows += len(labels)
        self.weight += len(labels) if weights is None else float(weights.sum(dtype=np.float64))
        self._squared_errors += weighted_sum(np.square(errors), weights)
        self._squared_relative_errors += weighted_sum(np.square(relative_errors), weights)
        self._nonzero_labels += weighted_sum(is_nonzero, weights)

    def checked_metrics(self, source: str, label: str) -> dict[str, float]:
        """The first model's metrics. Raises if no row counts."""
        if not self.weight:
            raise no_labels_error(source, label)
        return self.metrics(0)

    def metrics(self, model: int) -> dict[str, float]:
        """The metrics that training and evaluation both report. RMSPE leaves out rows whose label is 0."""
        metrics = {"rmse": math.sqrt(self._squared_errors[model] / self.weight)}
        if self._nonzero_labels[model]:
            metrics["rmspe"] = math.sqrt(self._squared_relative_errors[model] / self._nonzero_labels[model])
        return metrics


def assess(
    read_scores: ReadScores, with_curves: bool = False, read_weights: ReadWeights = no_weights
) -> Assessment:
    """Computes every regression metric of one label."""
    models = next(read_scores())[1].shape[1]
    accumulator = RegressionAccumulator(models)
    sums = np.zeros(3)
    for (labels, scores), weights in with_weights(read_scores(), read_weights()):
        accumulator.add(labels, scores, weights)
        errors = scores[:, 0].astype(np.float64) - labels
        sums += [weighted_sum(values, weights) for values in (np.abs(errors), scores[:, 0], labels)]
    by_model = [accumulator.metrics(model) for model in range(models)]

    # The delta method turns the covariance of the mean squared errors into that of their roots.
    rmses = np.array([model["rmse"] for model in by_model])
    squared_errors = Moments()
    for (labels, scores), weights in with_weights(read_scores(), read_weights()):
        values = np.square(scores.astype(np.float64) - labels[:, None])
        if weights is not None:
            values = weighted_deviations(values, rmses**2, weights, accumulator.weight / accumulator.rows)
        squared_errors.add(Moments.of_columns(values))
    slopes = np.divide(0.5, rmses, np.zeros_like(rmses), where=rmses > 0)
    covariance = squared_errors.covariance_of_means * np.outer(slopes, slopes)
    metrics = with_intervals("rmse", rmses.tolist(), covariance)
    metrics.update(by_model[0])
    if models > 1 and "rmspe" in metrics:
        metrics["baseline_rmspe"] = by_model[1]["rmspe"]
    mae, mean_score, mean_label = (sums / accumulator.weight).tolist()
    metrics.update(mae=mae, mean_score=mean_score, mean_label=mean_label)
    if mean_label > 0:
        metrics["calibration"] = mean_score / mean_label

    if not with_curves:
        return Assessment(metrics)
    curves = [_curves(read_scores, read_weights(), model, accumulator.rows) for model in range(models)]
    return Assessment(metrics, curves)


def _curves(read_scores: ReadScores, row_weights: RowWeights, model: int, rows: int) -> Curves:
    """One model's calibration curve, and its histograms of values and of errors.

    A sample of the rows places the bins, and then every row is counted.
    """
    step = rows // _SAMPLE_ROWS + 1
    sample = np.concatenate([np.c_[labels, scores[:, model]][::step] for labels, scores in read_scores()])
    deciles = np.unique(np.quantile(sample[:, 1], np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS))
    value_edges = _histogram_edges(sample)
    error_edges = _histogram_edges(sample[:, 1] - sample[:, 0])

    sums = np.zeros((3, len(deciles) + 1))
    label_counts, score_counts, error_counts = np.zeros((3, HISTOGRAM_BINS))
    for (labels, all_scores), weights in with_weights(read_scores(), row_weights):
        scores = all_scores[:, model]
        bins = np.searchsorted(deciles, scores, "right")
        factors = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
        sums += [np.bincount(bins, factors * values, len(deciles) + 1) for values in (scores, labels, 1)]
        label_counts += _bin_counts(labels, value_edges, weights)
        score_counts += _bin_counts(scores, value_edges, weights)
        error_counts += _bin_counts(scores - labels, error_edges, weights)
    score_sums, label_sums, sizes = sums[:, sums[2] > 0]
    total = sizes.sum()
    return {
        "calibration": np.c_[score_sums / sizes, label_sums / sizes, sizes],
        "histogram": np.c_[value_edges[:-1], value_edges[1:], label_counts / total, score_counts / total],
        "errors": np.c_[error_edges[:-1], error_edges[1:], error_counts / total],
    }


def _histogram_edges(values: np.ndarray) -> np.ndarray:
    """Evenly spaced bin edges that span all but the outliers of the values."""
    low, high = np.quantile(values.astype(np.float64), [0.002, 0.998])
    return np.linspace(low, high if high > low else low + max(abs(low), 1), HISTOGRAM_BINS + 1)


def _bin_counts(values: np.ndarray, edges: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The weighted count of values in each bin, where the outermost bins take in the outliers."""
    return np.bincount(np.searchsorted(edges[1:-1], values, "right"), weights, minlength=HISTOGRAM_BINS)
