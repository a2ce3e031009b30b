"""Metrics for labels of 0 or 1, such as AUC and log loss. They take four bytes a row for each model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from ctrforge.errors import DataError
from ctrforge.metrics.assessment import (
    CALIBRATION_BINS,
    HISTOGRAM_BINS,
    Assessment,
    Curves,
    ReadScores,
    with_intervals,
)
from ctrforge.metrics.moments import Moments
from ctrforge.metrics.stream import Metrics, Scored, average_over_labels, finite

_EPSILON = float(np.finfo(np.float32).eps)
_CHUNK_SIZE = 1 << 16
_CURVE_POINTS = 200
# Precision over fewer rows than this is too noisy to draw.
_MIN_ROWS_FOR_PRECISION = 10


def one_class_error(source: str, label: str, value: int, rows: int) -> DataError:
    """The error for rows whose labels are all equal, and so have no AUC."""
    return DataError(
        f"{source}, column {label!r}: all {rows:,} evaluated rows have label {value}, "
        "and AUC needs both classes.",
        "Evaluate on rows with and without clicks.",
    )


class BinaryAccumulator:
    """Collects one model's scores for one label, batch by batch. Add all rows before reading any result."""

    def __init__(self) -> None:
        self._scores_by_class = (bytearray(), bytearray())
        self.rows = 0
        self._correct = 0
        self._loss = 0.0

    def add(self, labels: np.ndarray, scores: np.ndarray) -> None:
        is_positive = labels > 0.5
        self._scores_by_class[0].extend(scores[~is_positive].astype(np.float32).tobytes())
        self._scores_by_class[1].extend(scores[is_positive].astype(np.float32).tobytes())
        self.rows += len(labels)
        self._correct += int(((scores > 0.5) == is_positive).sum())
        clipped = np.clip(scores.astype(np.float64), _EPSILON, 1 - _EPSILON)
        self._loss -= float(np.log(np.where(is_positive, clipped, 1 - clipped)).sum())

    def check_both_classes(self, source: str, label: str) -> None:
        """Raises unless there are both positive and negative rows."""
        negatives, positives = self._scores_by_class
        if not negatives or not positives:
            raise one_class_error(source, label, 1 if positives else 0, self.rows)

    @cached_property
    def sorted_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """The scores of the negatives and of the positives, each in ascending order."""
        negatives, positives = (np.frombuffer(scores, np.float32) for scores in self._scores_by_class)
        negatives.sort()
        positives.sort()
        return negatives, positives

    def metrics(self) -> dict[str, float]:
        """The metrics that training and evaluation both report. AUC is absent without both classes."""
        negatives, positives = self.sorted_scores
        metrics = {}
        if len(negatives) and len(positives):
            metrics["auc"] = _auc(negatives, positives)
        metrics["logloss"] = self._loss / self.rows
        metrics["accuracy"] = self._correct / self.rows
        return metrics


def measure(stream: Iterable[Scored], label_names: Sequence[str], source: str) -> Metrics:
    """Computes `rows`, `auc`, `logloss` and `accuracy` in one pass. Each label must have both classes."""
    accumulators = {name: BinaryAccumulator() for name in label_names}
    for labels, scores in finite(stream, source):
        for column, accumulator in enumerate(accumulators.values()):
            accumulator.add(labels[:, column], scores[:, column])
    for name, accumulator in accumulators.items():
        accumulator.check_both_classes(source, name)
    by_label = {name: accumulator.metrics() for name, accumulator in accumulators.items()}
    return {"rows": accumulators[label_names[0]].rows, **average_over_labels(by_label)}


def accumulate_models(read_scores: ReadScores) -> list[BinaryAccumulator]:
    """Reads all rows into an accumulator for the model, and another for any baseline."""
    accumulators: list[BinaryAccumulator] = []
    for labels, scores in read_scores():
        accumulators = accumulators or [BinaryAccumulator() for _ in scores.T]
        for accumulator, model_scores in zip(accumulators, scores.T, strict=True):
            accumulator.add(labels, model_scores)
    return accumulators


def assess(read_scores: ReadScores, with_curves: bool = False) -> Assessment:
    """Computes every binary metric of one label. Those that need both classes are absent without them."""
    accumulators = accumulate_models(read_scores)
    by_model = [accumulator.metrics() for accumulator in accumulators]
    negatives, positives = accumulators[0].sorted_scores
    has_both_classes = "auc" in by_model[0]
    mean_label = len(positives) / accumulators[0].rows
    mean_score = (_sum(negatives) + _sum(positives)) / accumulators[0].rows

    metrics: dict[str, float] = {}
    if has_both_classes:
        aucs = [model["auc"] for model in by_model]
        metrics.update(with_intervals("auc", aucs, _delong_covariance(read_scores, accumulators)))
    metrics["logloss"] = by_model[0]["logloss"]
    if len(by_model) > 1:
        metrics["baseline_logloss"] = by_model[1]["logloss"]
    if has_both_classes:
        entropy = -mean_label * math.log(mean_label) - (1 - mean_label) * math.log1p(-mean_label)
        metrics["normalised_entropy"] = metrics["logloss"] / entropy
        metrics["pr_auc"] = _average_precision(negatives, positives)
    metrics.update(by_model[0])
    if mean_label:
        metrics["calibration"] = mean_score / mean_label
    metrics.update(mean_score=mean_score, mean_label=mean_label)

    if not (with_curves and has_both_classes):
        return Assessment(metrics)
    return Assessment(metrics, [curves(*accumulator.sorted_scores) for accumulator in accumulators])


def _sum(scores: np.ndarray) -> float:
    return float(scores.sum(dtype=np.float64))


def _in_chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    return (values[start : start + _CHUNK_SIZE] for start in range(0, len(values), _CHUNK_SIZE))


def _twice_count_below(ascending: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Twice the count of sorted values below each score, where a tie counts half. Doubling keeps it whole."""
    return np.searchsorted(ascending, scores, "left") + np.searchsorted(ascending, scores, "right")


def _count_at_least(ascending: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(ascending) - np.searchsorted(ascending, thresholds)


def _auc(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The exact AUC of sorted scores: the chance that a positive outscores a negative."""
    twice_the_wins = sum(int(_twice_count_below(negatives, chunk).sum()) for chunk in _in_chunks(positives))
    return twice_the_wins / (2 * len(negatives) * len(positives))


def _average_precision(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The mean precision at the threshold of each positive's score, from sorted scores."""
    total = 0.0
    for thresholds in _in_chunks(positives):
        true_positives = _count_at_least(positives, thresholds)
        false_positives = _count_at_least(negatives, thresholds)
        total += float((true_positives / (true_positives + false_positives)).sum())
    return total / len(positives)


def _delong_covariance(read_scores: ReadScores, accumulators: list[BinaryAccumulator]) -> np.ndarray:
    """The covariance of the models' AUCs (DeLong et al., 1988), from each row's rank in the other class."""
    by_class = Moments(), Moments()
    for labels, scores in read_scores():
        for label, moments in enumerate(by_class):
            class_scores = scores[(labels > 0.5) == label]
            class_scores = class_scores[np.argsort(class_scores[:, 0])]  # searches in order stay in the cache
            placements = []
            for accumulator, model_scores in zip(accumulators, class_scores.T, strict=True):
                other_class = accumulator.sorted_scores[1 - label]
                placements.append(_twice_count_below(other_class, model_scores) / (2 * len(other_class)))
            moments.add(Moments.of_columns(np.stack(placements, axis=1)))
    return by_class[0].covariance_of_means + by_class[1].covariance_of_means


def curves(negatives: np.ndarray, positives: np.ndarray) -> Curves:
    """The ROC, precision-recall and calibration curves and the histogram, from each class's sorted scores."""
    thresholds = np.unique(np.r_[_evenly_sampled(negatives), _evenly_sampled(positives)])
    false_positives = _count_at_least(negatives, thresholds)
    true_positives = _count_at_least(positives, thresholds)
    predicted = true_positives + false_positives
    rows = len(negatives) + len(positives)
    recall = true_positives / len(positives)

    def quantiles(shares: np.ndarray) -> np.ndarray:
        return thresholds[np.searchsorted(1 - predicted / rows, shares).clip(max=len(thresholds) - 1)]

    deciles = np.unique(quantiles(np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS))
    # A few high scores would squeeze all the others into one bar, so the last bar takes them in.
    top = max(float(quantiles(np.array([0.99]))[0]), float(positives[len(positives) * 9 // 10]), 1e-6)
    has_enough_rows = predicted >= min(_MIN_ROWS_FOR_PRECISION, rows // 10)
    return {
        "roc": np.r_[[[0, 0]], np.c_[false_positives / len(negatives), recall][::-1]],
        "precision_recall": np.c_[recall, true_positives / predicted][has_enough_rows][::-1],
        "calibration": _calibration_curve(negatives, positives, deciles),
        "histogram": _histogram(negatives, positives, np.linspace(0, min(1.1 * top, 1), HISTOGRAM_BINS + 1)),
    }


def _evenly_sampled(ascending: np.ndarray) -> np.ndarray:
    return ascending[np.linspace(0, len(ascending) - 1, _CURVE_POINTS).round().astype(int)]


def _split_at(ascending: np.ndarray, edges: np.ndarray) -> list[np.ndarray]:
    return np.split(ascending, np.searchsorted(ascending, edges.astype(np.float32)))


def _calibration_curve(negatives: np.ndarray, positives: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The mean score, the share of positives and the count of rows of each bin that has rows."""
    points = []
    for negative, positive in zip(_split_at(negatives, edges), _split_at(positives, edges), strict=True):
        if count := len(negative) + len(positive):
            points.append(((_sum(negative) + _sum(positive)) / count, len(positive) / count, count))
    return np.array(points)


def _histogram(negatives: np.ndarray, positives: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Each bin's two edges, its share of the negatives and its share of the positives."""
    negative_shares, positive_shares = (
        np.array([len(part) for part in _split_at(scores, edges[1:-1])]) / len(scores)
        for scores in (negatives, positives)
    )
    return np.c_[edges[:-1], edges[1:], negative_shares, positive_shares]
