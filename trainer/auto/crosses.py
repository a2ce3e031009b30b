"""Finds the pairs of categorical columns whose combinations explain most of what a linear model misses."""

import itertools
from collections.abc import Collection, Mapping

import numpy as np

_CELLS_BITS = 19
# A cell's correction is shrunk as if by rows with this much curvature and no error.
_PRIOR_CURVATURE = 2.0
_MAX_COLUMNS = 40
# The least gain for which a cross is worth a feature: in mean loss, and in standard errors.
_MIN_GAIN = 2e-4
_MIN_SIGNIFICANCE = 3.0


def best_crosses(
    ids: Mapping[str, np.ndarray],
    large: Collection[str],
    errors: np.ndarray,
    curvatures: np.ndarray,
    count: int,
) -> list[tuple[str, str]]:
    """Up to `count` pairs of columns, best first. Each is chosen for what the earlier ones leave.

    A pair has at least one `large` column, because a network soon learns the crosses of small ones.
    `errors` are the labels minus a model's scores, and `curvatures` the loss's second derivatives. A pair's
    gain is the fall in loss when each half of the rows is corrected with the other half's mean errors.
    """
    varying = sorted((name for name in ids if np.ptp(ids[name])), key=lambda name: -ids[name].max())
    pairs = [pair for pair in itertools.combinations(varying[:_MAX_COLUMNS], 2) if set(pair) & set(large)]
    halves = np.arange(len(errors)) % 2
    errors = errors.copy()
    chosen: list[tuple[str, str]] = []
    while pairs and len(chosen) < count:
        gains = {
            pair: _gain(_corrections(ids, pair, halves, errors, curvatures), errors, curvatures)
            for pair in pairs
        }
        pairs = sorted((pair for pair in pairs if gains[pair] > 0), key=lambda pair: -gains[pair])[
            : 4 * count
        ]
        if pairs:
            chosen.append(pairs.pop(0))
            errors -= curvatures * _corrections(ids, chosen[-1], halves, errors, curvatures)
    return chosen


def _corrections(
    ids: Mapping[str, np.ndarray],
    pair: tuple[str, str],
    halves: np.ndarray,
    errors: np.ndarray,
    curvatures: np.ndarray,
) -> np.ndarray:
    """For each row, a Newton step on the rows of the other half that have the same pair of ids."""
    first, second = (ids[name].astype(np.uint64) for name in pair)
    hashes = (first << np.uint64(32) | second) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - _CELLS_BITS)
    cells = 2 * hashes.astype(np.int64) + halves
    sums, weights = (
        np.bincount(cells, values, 2 << _CELLS_BITS)[cells ^ 1] for values in (errors, curvatures)
    )
    return sums / (weights + _PRIOR_CURVATURE)


def _gain(corrections: np.ndarray, errors: np.ndarray, curvatures: np.ndarray) -> float:
    """The fall in mean loss from the best multiple of the corrections, or 0 if that is within noise."""
    agreement = corrections * errors
    if agreement.sum() <= _MIN_SIGNIFICANCE * np.sqrt(2 * (agreement**2).sum()):
        return 0.0
    gain = agreement.sum() ** 2 / (2 * (curvatures * corrections**2).sum()) / len(errors)
    return float(gain) if gain >= _MIN_GAIN else 0.0
