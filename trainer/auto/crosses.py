"""Finds the pairs of categorical columns whose combinations explain most of what a linear model misses."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

_CELLS_BITS = 20
# A cell's correction is shrunk as if by rows with this much curvature and no error.
_PRIOR_CURVATURE = 2.0
_MAX_COLUMNS = 40
# The least gain for which a cross is worth a feature: in mean loss, and in standard errors.
_MIN_GAIN = 2e-4
_MIN_SIGNIFICANCE = 3.0


@dataclass(frozen=True)
class Residuals:
    """Some rows' ids by column, their labels minus a model's scores, and the loss's second derivatives."""

    ids: Mapping[str, np.ndarray]
    errors: np.ndarray
    curvatures: np.ndarray

    def cells(self, pair: tuple[str, str]) -> np.ndarray:
        """Each row's hash of its two ids."""
        first, second = (self.ids[name].astype(np.uint64) for name in pair)
        hashes = (first << np.uint64(32) | second) * np.uint64(0x9E3779B97F4A7C15)
        return (hashes >> np.uint64(64 - _CELLS_BITS)).astype(np.int64)

    def corrections(self, pair: tuple[str, str]) -> np.ndarray:
        """For each cell, a Newton step on its rows."""
        cells = self.cells(pair)
        sums, weights = (
            np.bincount(cells, each, 1 << _CELLS_BITS) for each in (self.errors, self.curvatures)
        )
        return sums / (weights + _PRIOR_CURVATURE)

    def corrected(self, pair: tuple[str, str], corrections: np.ndarray) -> "Residuals":
        return replace(self, errors=self.errors - self.curvatures * corrections[self.cells(pair)])


def best_crosses(
    train: Residuals, valid: Residuals, large: Collection[str], count: int
) -> list[tuple[str, str]]:
    """Up to `count` pairs of columns, best first. Each is chosen for what the earlier ones leave.

    A pair has at least one `large` column, because a network soon learns the crosses of small ones. A pair's
    gain is the fall in the validation rows' loss when they are corrected with the training rows' mean errors.
    Training rows can't judge one another, because the model has made each id's errors add up to nothing.
    """
    varying = sorted(
        (name for name in train.ids if np.ptp(train.ids[name])), key=lambda n: -train.ids[n].max()
    )
    pairs = [pair for pair in itertools.combinations(varying[:_MAX_COLUMNS], 2) if set(pair) & set(large)]
    chosen: list[tuple[str, str]] = []
    while pairs and len(chosen) < count:
        fits = {pair: _fit(train.corrections(pair)[valid.cells(pair)], valid) for pair in pairs}
        pairs = sorted((pair for pair in pairs if fits[pair][0] > 0), key=lambda pair: -fits[pair][0])
        del pairs[4 * count :]
        if pairs:
            chosen.append(best := pairs.pop(0))
            corrections = fits[best][1] * train.corrections(best)
            train, valid = train.corrected(best, corrections), valid.corrected(best, corrections)
    return chosen


def _fit(corrections: np.ndarray, rows: Residuals) -> tuple[float, float]:
    """The fall in mean loss from the best multiple of the corrections, and that multiple; or 0 for noise."""
    agreement = corrections * rows.errors
    if agreement.sum() <= _MIN_SIGNIFICANCE * np.sqrt((agreement**2).sum()):
        return 0.0, 0.0
    multiple = agreement.sum() / (rows.curvatures * corrections**2).sum()
    gain = multiple * agreement.mean() / 2
    return (float(gain), min(float(multiple), 1.0)) if gain >= _MIN_GAIN else (0.0, 0.0)
