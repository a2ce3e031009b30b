"""Everything that is measured for a label that is a quantity, in constant memory."""

import numpy as np

from ctrforge.metrics import regression
from ctrforge.metrics.assessment import Assessment, Moments, Passes, estimates

_ROWS_SAMPLED = 100_000
_CALIBRATION_BINS = 10
_HISTOGRAM_BINS = 30


def assess(passes: Passes, with_curves: bool = False) -> Assessment:
    squares, plain = Moments(), Moments()
    for labels, scores in passes():
        errors = scores.astype(np.float64) - labels[:, None]
        squares.add(np.square(errors))
        plain.add(np.c_[np.abs(errors[:, 0]), scores[:, 0], labels])
    roots = np.sqrt(squares.mean)
    slopes = np.divide(0.5, roots, np.zeros_like(roots), where=roots > 0)  # the delta method
    metrics = estimates("rmse", roots.tolist(), squares.covariance * np.outer(slopes, slopes))
    for model, prefix in zip(range(len(roots)), ("", "baseline_"), strict=False):
        own = ((labels[:, None], scores[:, [model]]) for labels, scores in passes())
        if "rmspe" in (found := regression.measure(own, [""], "")):
            metrics[f"{prefix}rmspe"] = found["rmspe"]
    metrics.update(zip(("mae", "mean_score", "mean_label"), plain.mean.tolist(), strict=True))
    if metrics["mean_label"] > 0:
        metrics["calibration"] = metrics["mean_score"] / metrics["mean_label"]
    models = range(len(roots) if with_curves else 0)
    return Assessment(metrics, [_curves(passes, model, plain.count) for model in models])


def _curves(passes: Passes, model: int, rows: int) -> dict[str, np.ndarray]:
    """A sample places the bins, and then every row is counted."""
    step = rows // _ROWS_SAMPLED + 1
    sample = np.concatenate([np.c_[labels, scores[:, model]][::step] for labels, scores in passes()])
    deciles = np.unique(np.quantile(sample[:, 1], np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS))
    value_edges, error_edges = _even_edges(sample), _even_edges(sample[:, 1] - sample[:, 0])
    sums, counts = np.zeros((3, len(deciles) + 1)), np.zeros((3, _HISTOGRAM_BINS))
    for labels, all_scores in passes():
        scores = all_scores[:, model]
        bins = np.searchsorted(deciles, scores, "right")
        sums += [np.bincount(bins, weights, len(deciles) + 1) for weights in (scores, labels, None)]
        counts += [
            np.bincount(np.searchsorted(edges[1:-1], values, "right"), minlength=_HISTOGRAM_BINS)
            for edges, values in (
                (value_edges, labels),
                (value_edges, scores),
                (error_edges, scores - labels),
            )
        ]
    scores, labels, sizes = sums[:, sums[2] > 0]
    return {
        "calibration": np.c_[scores / sizes, labels / sizes, sizes],
        "histogram": np.c_[value_edges[:-1], value_edges[1:], counts[:2].T / rows],
        "errors": np.c_[error_edges[:-1], error_edges[1:], counts[2] / rows],
    }


def _even_edges(values: np.ndarray) -> np.ndarray:
    """The outermost bins take in the outliers."""
    low, high = np.quantile(values.astype(np.float64), [0.002, 0.998])
    return np.linspace(low, high if high > low else low + max(abs(low), 1), _HISTOGRAM_BINS + 1)
