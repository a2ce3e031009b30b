"""Everything that is measured for a label of 0 or 1, in four bytes a row for each model."""

import math

import numpy as np

from ctrforge.metrics.assessment import Assessment, Moments, Passes, estimates
from ctrforge.metrics.binary import Tally, in_chunks, twice_below

_CURVE_POINTS = 200
_LEAST_FOR_PRECISION = 10
_CALIBRATION_BINS = 10
_HISTOGRAM_BINS = 30


def tallies_of(passes: Passes) -> list[Tally]:
    """One for each model."""
    tallies: list[Tally] = []
    for labels, scores in passes():
        tallies = tallies or [Tally() for _ in scores.T]
        for tally, own in zip(tallies, scores.T, strict=True):
            tally.add(labels, own)
    return tallies


def assess(passes: Passes, with_curves: bool = False) -> Assessment:
    """What needs both classes is absent without them."""
    tallies = tallies_of(passes)
    own, *others = found = [tally.metrics() for tally in tallies]
    negatives, positives = tallies[0].ascending
    rows, is_mixed = tallies[0].rows, "auc" in own
    rate, mean = len(positives) / rows, (_total(negatives) + _total(positives)) / rows
    metrics: dict[str, float] = {}
    if is_mixed:
        metrics.update(estimates("auc", [each["auc"] for each in found], _delong(passes, tallies), 1.0))
    metrics["logloss"] = own["logloss"]
    if others:
        metrics["baseline_logloss"] = others[0]["logloss"]
    if is_mixed:
        entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
        metrics["normalised_entropy"] = own["logloss"] / entropy
        metrics["pr_auc"] = _average_precision(negatives, positives)
    metrics["accuracy"] = own["accuracy"]
    if rate:
        metrics["calibration"] = mean / rate
    metrics.update(mean_score=mean, mean_label=rate)
    return Assessment(metrics, [curves(*tally.ascending) for tally in tallies if with_curves and is_mixed])


def _total(scores: np.ndarray) -> float:
    return float(scores.sum(dtype=np.float64))


def _delong(passes: Passes, tallies: list[Tally]) -> np.ndarray:
    """The covariance of the models' AUCs (DeLong et al., 1988), from each row's place in the other class."""
    by_class = Moments(), Moments()
    for labels, scores in passes():
        for label, moments in enumerate(by_class):
            chosen = scores[(labels > 0.5) == label]
            chosen = chosen[np.argsort(chosen[:, 0])]  # searches in order stay in the cache
            rivals = [tally.ascending[1 - label] for tally in tallies]
            places = [
                twice_below(them, own) / (2 * len(them)) for them, own in zip(rivals, chosen.T, strict=True)
            ]
            moments.add(np.stack(places, axis=1))
    return by_class[0].covariance + by_class[1].covariance


def _at_least(ascending: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(ascending) - np.searchsorted(ascending, thresholds)


def _average_precision(negatives: np.ndarray, positives: np.ndarray) -> float:
    total = 0.0
    for scores in in_chunks(positives):
        hits = _at_least(positives, scores)
        total += float((hits / (hits + _at_least(negatives, scores))).sum())
    return total / len(positives)


def _spaced(ascending: np.ndarray) -> np.ndarray:
    return ascending[np.linspace(0, len(ascending) - 1, _CURVE_POINTS).round().astype(int)]


def curves(negatives: np.ndarray, positives: np.ndarray) -> dict[str, np.ndarray]:
    """Points of the exact curves. The scores ascend."""
    rising = np.unique(np.r_[_spaced(negatives), _spaced(positives)])
    misses, hits = _at_least(negatives, rising), _at_least(positives, rising)
    rows = len(negatives) + len(positives)

    def parts(edges: np.ndarray) -> list[list[np.ndarray]]:
        return [
            np.split(own, np.searchsorted(own, edges.astype(np.float32))) for own in (negatives, positives)
        ]

    def at_share_below(shares: np.ndarray) -> np.ndarray:
        return rising[np.searchsorted(1 - (misses + hits) / rows, shares).clip(max=len(rising) - 1)]

    deciles = np.unique(at_share_below(np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS))
    calibration = [
        ((_total(others) + _total(clicks)) / count, len(clicks) / count, count)
        for others, clicks in zip(*parts(deciles), strict=True)
        if (count := len(others) + len(clicks))
    ]
    # A few high scores would squeeze all the others into one bar, so the last bar takes them in.
    top = max(float(at_share_below(np.array([0.99]))[0]), float(positives[len(positives) * 9 // 10]), 1e-6)
    edges = np.linspace(0, min(1.1 * top, 1), _HISTOGRAM_BINS + 1)
    shares = [np.array(list(map(len, own))) / sum(map(len, own)) for own in parts(edges[1:-1])]
    is_steady = hits + misses >= min(_LEAST_FOR_PRECISION, rows // 10)
    return {
        "roc": np.r_[[[0, 0]], np.c_[misses / len(negatives), hits / len(positives)][::-1]],
        "precision_recall": np.c_[hits / len(positives), hits / (hits + misses)][is_steady][::-1],
        "calibration": np.array(calibration),
        "histogram": np.c_[edges[:-1], edges[1:], shares[0], shares[1]],
    }
