"""AUC and log loss over a stream of scored rows, in four bytes a row."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ctrforge.errors import DataError

# Labels and probabilities, each [rows, labels].
Scored = tuple[np.ndarray, np.ndarray]
Metrics = dict[str, Any]

_CLIP = float(np.finfo(np.float32).eps)
_CHUNK = 1 << 20


class NonFiniteScoresError(DataError):
    """The model's arithmetic overflowed."""


def one_class_error(source: str, label: str, value: int, rows: int) -> DataError:
    return DataError(
        f"{source}, column {label!r}: all {rows:,} evaluated rows have label {value}, and AUC needs both "
        "classes. Evaluate on rows with and without clicks."
    )


class _Label:
    def __init__(self) -> None:
        self.scores_by_class = (bytearray(), bytearray())
        self.loss = 0.0

    def add(self, labels: np.ndarray, scores: np.ndarray) -> None:
        clicked = labels > 0.5
        self.scores_by_class[0].extend(scores[~clicked].astype(np.float32).tobytes())
        self.scores_by_class[1].extend(scores[clicked].astype(np.float32).tobytes())
        clipped = np.clip(scores.astype(np.float64), _CLIP, 1 - _CLIP)
        self.loss -= float(np.log(np.where(clicked, clipped, 1 - clipped)).sum())

    def auc(self) -> float:
        """The chance that a click outscores a non-click, a tie counting half."""
        negatives, positives = (np.frombuffer(scores, np.float32) for scores in self.scores_by_class)
        negatives.sort()
        positives.sort()
        twice_the_wins = sum(
            int(np.searchsorted(negatives, positives[start : start + _CHUNK], side).sum())
            for start in range(0, len(positives), _CHUNK)
            for side in ("left", "right")
        )
        return twice_the_wins / (2 * len(negatives) * len(positives))


def measure(stream: Iterable[Scored], label_names: Sequence[str], source: str) -> Metrics:
    """`rows`, `auc` and `logloss`. With several labels these are means, and each label's own follow."""
    totals = {name: _Label() for name in label_names}
    rows = 0
    for labels, scores in stream:
        if not np.isfinite(scores).all():
            raise NonFiniteScoresError(
                f"{source}: the model's score for row {rows + int(np.isfinite(scores).all(1).argmin()) + 1} "
                "is not a number. Look for huge values in the continuous columns."
            )
        rows += len(labels)
        for column, total in enumerate(totals.values()):
            total.add(labels[:, column], scores[:, column])
    for name, total in totals.items():
        if not all(total.scores_by_class):
            raise one_class_error(source, name, int(bool(total.scores_by_class[1])), rows)

    by_label = {name: {"auc": total.auc(), "logloss": total.loss / rows} for name, total in totals.items()}
    metrics: Metrics = {"rows": rows}
    for metric in ("auc", "logloss"):
        metrics[metric] = sum(values[metric] for values in by_label.values()) / len(by_label)
        if len(by_label) > 1:
            metrics.update({f"{metric}/{name}": values[metric] for name, values in by_label.items()})
    return metrics
