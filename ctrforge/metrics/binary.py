"""Metrics for labels of 0 or 1, such as AUC and log loss.

They take four bytes a row for each model, or 16 with weights.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from ctrforge.errors import DataError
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
from ctrforge.metrics.class_scores import ClassScores
from ctrforge.metrics.moments import Moments
from ctrforge.metrics.stream import (
    Metrics,
    RowWeights,
    Scored,
    accumulate,
    average_over_labels,
    no_labels_error,
    weighted_sum,
    with_weights,
)

_EPSILON = float(np.finfo(np.float32).eps)
_CURVE_POINTS = 200
# Precision over fewer rows than this is too noisy to draw.
_MIN_ROWS_FOR_PRECISION = 10


def one_class_error(source: str, label: str, value: int, rows: int | None) -> DataError:
    """The error for rows whose labels are all equal, and so have no AUC. `rows` is None with weights."""
    which = "evaluated rows with a weight above 0" if rows is None else f"{rows:,} evaluated rows"
    return DataError(
        f"{source}, column {label!r}: all {which} have label {value}, and AUC needs both classes.",
        "Evaluate on rows with and without clicks.",
    )


class BinaryAccumulator:
    """Collects one model's scores for one label, batch by batch. Add all rows before reading any result."""

    def __init__(self) -> None:
        self._scores_by_class = (bytearray(), bytearray())
        self._weights_by_class = (bytearray(), bytearray())
        self.rows = 0
        self._correct = 0.0
        self._loss = 0.0

    def add(self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Adds rows. Either every call has `weights`, or none has."""
        self.rows += len(labels)
        if weights is not None:
            labels, scores, weights = (values[weights > 0] for values in (labels, scores, weights))
        is_positive = labels > 0.5
        for label, in_class in enumerate((~is_positive, is_positive)):
            self._scores_by_class[label].extend(scores[in_class].astype(np.float32).tobytes())
            if weights is not None:
                self._weights_by_class[label].extend(weights[in_class].astype(np.float32).tobytes())
        self._correct += float(weighted_sum((scores > 0.5) == is_positive, weights))
        clipped = np.clip(scores.astype(np.float64), _EPSILON, 1 - _EPSILON)
        self._loss -= float(weighted_sum(np.log(np.where(is_positive, clipped, 1 - clipped)), weights))

    def checked_metrics(self, source: str, label: str) -> dict[str, float]:
        """The metrics of training. Raises unless there are both positive and negative rows."""
        negatives, positives = self._scores_by_class
        if not self.rows:
            raise no_labels_error(source, label)
        if not negatives or not positives:
            raise one_class_error(source, label, 1 if positives else 0, self.rows)
        return self.metrics()

    @cached_property
    def sorted_scores(self) -> tuple[ClassScores, ClassScores]:
        """The scores of the negatives and of the positives, without the rows of weight 0."""
        negatives, positives = (
            ClassScores(
                np.frombuffer(scores, np.float32), np.frombuffer(weights, np.float32) if weights else None
            )
            for scores, weights in zip(self._scores_by_class, self._weights_by_class, strict=True)
        )
        return negatives, positives

    def metrics(self) -> dict[str, float]:
        """The metrics that training and evaluation both report. Some are absent without both classes."""
        negatives, positives = self.sorted_scores
        weight = negatives.weight + positives.weight
        metrics = {"logloss": self._loss / weight}
        if len(negatives) and len(positives):
            # log1p keeps the entropy above 0 even if one class has nearly all the weight.
            rare = min(negatives.weight, positives.weight) / weight
            entropy = -rare * math.log(rare) - (1 - rare) * math.log1p(-rare)
            metrics = {"auc": _auc(negatives, positives), **metrics}
            metrics["normalised_entropy"] = metrics["logloss"] / entropy
        metrics["accuracy"] = self._correct / weight
        return metrics


def measure(
    stream: Iterable[Scored], label_names: Sequence[str], source: str, weights: RowWeights = None
) -> Metrics:
    """Computes `rows` and the metrics of training in one pass. Each label must have both classes."""
    accumulators = {name: BinaryAccumulator() for name in label_names}
    rows = accumulate(stream, list(accumulators.values()), source, weights)
    by_label = {name: accumulator.checked_metrics(source, name) for name, accumulator in accumulators.items()}
    return {"rows": rows, **average_over_labels(by_label)}


def accumulate_models(read_scores: ReadScores, weights: RowWeights = None) -> list[BinaryAccumulator]:
    """Reads all rows into an accumulator for the model, and another for any baseline."""
    accumulators: list[BinaryAccumulator] = []
    for (labels, scores), row_weights in with_weights(read_scores(), weights):
        accumulators = accumulators or [BinaryAccumulator() for _ in scores.T]
        for accumulator, model_scores in zip(accumulators, scores.T, strict=True):
            accumulator.add(labels, model_scores, row_weights)
    return accumulators


def assess(
    read_scores: ReadScores, with_curves: bool = False, read_weights: ReadWeights = no_weights
) -> Assessment:
    """Computes every binary metric of one label. Those that need both classes are absent without them."""
    accumulators = accumulate_models(read_scores, read_weights())
    by_model = [accumulator.metrics() for accumulator in accumulators]
    negatives, positives = accumulators[0].sorted_scores
    has_both_classes = "auc" in by_model[0]
    weight = negatives.weight + positives.weight
    mean_label = positives.weight / weight
    mean_score = (negatives.score_sum() + positives.score_sum()) / weight

    metrics: dict[str, float] = {}
    if has_both_classes:
        aucs = [model["auc"] for model in by_model]
        covariance = _delong_covariance(read_scores, read_weights(), accumulators, np.array(aucs))
        metrics.update(with_intervals("auc", aucs, covariance))
    metrics["logloss"] = by_model[0]["logloss"]
    if len(by_model) > 1:
        metrics["baseline_logloss"] = by_model[1]["logloss"]
    if has_both_classes:
        metrics["normalised_entropy"] = by_model[0]["normalised_entropy"]
        metrics["pr_auc"] = _average_precision(negatives, positives)
    metrics.update(by_model[0])
    if mean_label:
        metrics["calibration"] = mean_score / mean_label
    metrics.update(mean_score=mean_score, mean_label=mean_label)

    if not (with_curves and has_both_classes):
        return Assessment(metrics)
    return Assessment(metrics, [curves(*accumulator.sorted_scores) for accumulator in accumulators])


def _auc(negatives: ClassScores, positives: ClassScores) -> float:
    """The exact AUC: the chance that a positive outscores a negative, each drawn by its weight."""
    twice_the_wins = 0
    for scores, weights in positives.chunks():
        wins = negatives.twice_weight_below(scores)
        twice_the_wins += int(wins.sum()) if weights is None else weighted_sum(wins, weights).item()
    return min(twice_the_wins / (2 * negatives.weight * positives.weight), 1.0)  # weights are rounded


def _average_precision(negatives: ClassScores, positives: ClassScores) -> float:
    """The mean precision at the threshold of each positive's score."""
    total = 0.0
    for thresholds, weights in positives.chunks():
        precisions = _precision(positives.weight_from(thresholds), negatives.weight_from(thresholds))
        total += float(weighted_sum(precisions, weights))
    return total / positives.weight


def _precision(true_positives: np.ndarray, false_positives: np.ndarray) -> np.ndarray:
    # Both are 0 if rounding has lost the top rows' weights among far larger ones.
    return true_positives / np.maximum(true_positives + false_positives, np.finfo(np.float64).tiny)


def _delong_covariance(
    read_scores: ReadScores, weights: RowWeights, accumulators: list[BinaryAccumulator], aucs: np.ndarray
) -> np.ndarray:
    """The covariance of the models' AUCs (DeLong et al., 1988), from each row's rank in the other class."""
    by_class = Moments(), Moments()
    for (labels, scores), row_weights in with_weights(read_scores(), weights):
        for label, moments in enumerate(by_class):
            in_class = (labels > 0.5) == label
            rows = np.flatnonzero(in_class if row_weights is None else in_class & (row_weights > 0))
            rows = rows[np.argsort(scores[rows, 0])]  # searches in order stay in the cache
            by_model = []
            for accumulator, model_scores in zip(accumulators, scores[rows].T, strict=True):
                other_class = accumulator.sorted_scores[1 - label]
                by_model.append(other_class.twice_weight_below(model_scores) / (2 * other_class.weight))
            placements = np.stack(by_model, axis=1)
            if row_weights is not None:
                own_class = accumulators[0].sorted_scores[label]
                means = aucs if label else 1 - aucs
                mean_weight = own_class.weight / len(own_class)
                placements = weighted_deviations(placements, means, row_weights[rows], mean_weight)
            moments.add(Moments.of_columns(placements))
    return by_class[0].covariance_of_means + by_class[1].covariance_of_means


def curves(negatives: ClassScores, positives: ClassScores) -> Curves:
    """The ROC, precision-recall and calibration curves and the histogram, from each class's scores."""
    thresholds = np.unique([scores.evenly_sampled(_CURVE_POINTS) for scores in (negatives, positives)])
    false_positives = negatives.weight_from(thresholds)
    true_positives = positives.weight_from(thresholds)
    share_below = 1 - (true_positives + false_positives) / (negatives.weight + positives.weight)
    recall = true_positives / positives.weight

    def quantiles(shares: np.ndarray) -> np.ndarray:
        return thresholds[np.searchsorted(share_below, shares).clip(max=len(thresholds) - 1)]

    deciles = np.unique(quantiles(np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS))
    # A few high scores would squeeze all the others into one bar, so the last bar takes them in.
    top = max(float(quantiles(np.array([0.99]))[0]), float(positives.scores[len(positives) * 9 // 10]), 1e-6)
    rows = len(negatives) + len(positives)
    rows_below = np.searchsorted(negatives.scores, thresholds) + np.searchsorted(positives.scores, thresholds)
    has_enough_rows = rows - rows_below >= min(_MIN_ROWS_FOR_PRECISION, rows // 10)
    return {
        "roc": np.r_[[[0, 0]], np.c_[false_positives / negatives.weight, recall][::-1]],
        "precision_recall": np.c_[recall, _precision(true_positives, false_positives)][has_enough_rows][::-1],
        "calibration": _calibration_curve(negatives, positives, deciles),
        "histogram": _histogram(negatives, positives, np.linspace(0, min(1.1 * top, 1), HISTOGRAM_BINS + 1)),
    }


def _calibration_curve(negatives: ClassScores, positives: ClassScores, edges: np.ndarray) -> np.ndarray:
    """The mean score, the share of positives and the weight of each bin that has rows."""
    negative_weights, negative_sums = negatives.bins(edges)
    positive_weights, positive_sums = positives.bins(edges)
    weights = negative_weights + positive_weights
    totals = np.c_[negative_sums + positive_sums, positive_weights][weights > 0]
    weights = weights[weights > 0]
    return np.c_[totals / weights[:, None], weights]


def _histogram(negatives: ClassScores, positives: ClassScores, edges: np.ndarray) -> np.ndarray:
    """Each bin's two edges, its share of the negatives and its share of the positives."""
    negative_shares, positive_shares = (
        scores.bins(edges[1:-1])[0] / scores.weight for scores in (negatives, positives)
    )
    return np.c_[edges[:-1], edges[1:], negative_shares, positive_shares]
