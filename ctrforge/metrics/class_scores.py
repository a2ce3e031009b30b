"""The sorted scores of one class's rows, which tell how much of the class lies below or above any score."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ctrforge.metrics.stream import weighted_sum

_CHUNK_SIZE = 1 << 16


class ClassScores:
    """The scores of the negatives or of the positives in ascending order, with any weights.

    Without weights, each row weighs 1, every weight that a method returns is an exact whole number, and
    `scores` is sorted in place.
    """

    def __init__(self, scores: np.ndarray, weights: np.ndarray | None = None) -> None:
        if weights is None:
            scores.sort()
            self._cumulative = None
        else:
            order = scores.argsort()
            scores[:], weights[:] = scores[order], weights[order]
            del order
            self._cumulative = np.zeros(len(scores) + 1)
            np.cumsum(weights, dtype=np.float64, out=self._cumulative[1:])
        self.scores = scores
        self._weights = weights
        self.weight: float = len(scores) if self._cumulative is None else float(self._cumulative[-1])

    def __len__(self) -> int:
        return len(self.scores)

    def _weight_before(self, positions: Any) -> Any:
        return positions if self._cumulative is None else self._cumulative[positions]

    def _part(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray | None]:
        return self.scores[start:stop], None if self._weights is None else self._weights[start:stop]

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yields the scores and their weights, a part at a time."""
        return (self._part(start, start + _CHUNK_SIZE) for start in range(0, len(self), _CHUNK_SIZE))

    def twice_weight_below(self, scores: np.ndarray) -> np.ndarray:
        """Twice the weight below each of `scores`, where a tie counts half. Doubling keeps a count whole."""
        left, right = (np.searchsorted(self.scores, scores, side) for side in ("left", "right"))
        return self._weight_before(left) + self._weight_before(right)

    def weight_from(self, thresholds: np.ndarray) -> np.ndarray:
        """The weight of the rows that score at least each threshold."""
        return self.weight - self._weight_before(np.searchsorted(self.scores, thresholds))

    def score_sum(self) -> float:
        return sum(float(weighted_sum(*chunk)) for chunk in self.chunks())

    def bins(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weight and the weighted sum of scores in each bin. The outermost bins have no outer edge."""
        bounds = np.r_[0, np.searchsorted(self.scores, edges.astype(np.float32)), len(self)]
        sums = [weighted_sum(*self._part(start, stop)) for start, stop in pairwise(bounds)]
        return np.diff(self._weight_before(bounds)), np.array(sums)

    def evenly_sampled(self, count: int) -> np.ndarray:
        """`count` scores from the lowest to the highest, with about equal weights between them."""
        if self._cumulative is None:
            return self.scores[np.linspace(0, len(self) - 1, count).round().astype(int)]
        positions = np.searchsorted(self._cumulative[1:], np.linspace(0, self.weight, count))
        return self.scores[positions.clip(max=len(self) - 1)]
