"""Computes HugeCTR's evaluation metrics: AUC, AverageLoss and HitRate."""

import math
from collections.abc import Iterable

import numpy as np

from ctrforge.compat.limits import warn_once
from ctrforge.errors import DataError
from ctrforge.metrics.binary import measure
from ctrforge.metrics.stream import Scored

SUPPORTED_METRICS = ("AUC", "AverageLoss", "HitRate")
# HugeCTR's HitRate is the share of positives among the rows that score above this value.
_HIT_THRESHOLD = 0.8


def mean_auc(scored: list[Scored]) -> float:
    """The AUC of scored batches, averaged over the labels.

    An undefined AUC gives NaN instead of an error, because HugeCTR carries on too.
    """
    if not scored:
        return math.nan
    try:
        return measure(scored, list(map(str, range(scored[0][0].shape[1]))), "the evaluation data")["auc"]
    except DataError as error:
        warn_once(str(error))
        return math.nan


class MetricAccumulator:
    """Collects the labels, scores and losses of evaluated batches, to compute metrics over all of them."""

    def __init__(self) -> None:
        self._scored: list[Scored] = []
        self._losses: list[float] = []

    def add(self, labels: np.ndarray, scores: np.ndarray, loss: float) -> None:
        self._scored.append((labels.copy(), scores))
        self._losses.append(loss)

    def compute(self, names: Iterable[str]) -> list[tuple[str, float]]:
        """The name and value of each metric in `names`, in HugeCTR's order."""
        hits = np.concatenate([[], *(labels[scores > _HIT_THRESHOLD] for labels, scores in self._scored)])
        values = {
            "AUC": mean_auc(self._scored),
            "AverageLoss": float(np.mean(self._losses)) if self._losses else math.nan,
            "HitRate": float((hits == 1).mean()) if len(hits) else math.nan,
        }
        return [(name, values[name]) for name in SUPPORTED_METRICS if name in names]
