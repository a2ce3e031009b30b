"""AUC, log loss and accuracy over a stream of scored rows, in four bytes a row."""

from collections.abc import Iterable, Sequence

import numpy as np

from ctrforge.errors import DataError
from ctrforge.metrics.stream import Metrics, Scored, finite, over_labels

_CLIP = float(np.finfo(np.float32).eps)
_CHUNK = 1 << 20


def one_class_error(source: str, label: str, value: int, rows: int) -> DataError:
    return DataError(
        f"{source}, column {label!r}: all {rows:,} evaluated rows have label {value}, and AUC needs both "
        "classes. Evaluate on rows with and without clicks."
    )


class _Label:
    def __init__(self) -> None:
        self.scores_by_class = (bytearray(), bytearray())
        self.loss = 0.0
        self.correct = 0

    def add(self, labels: np.ndarray, scores: np.ndarray) -> None:
        clicked = labels > 0.5
        self.scores_by_class[0].extend(scores[~clicked].astype(np.float32).tobytes())
        self.scores_by_class[1].extend(scores[clicked].astype(np.float32).tobytes())
        self.correct += int(((scores > 0.5) == clicked).sum())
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
    """`rows`, `auc`, `logloss` and `accuracy`."""
    totals = {name: _Label() for name in label_names}
    rows = 0
    for labels, scores in finite(stream, source):
        rows += len(labels)
        for column, total in enumerate(totals.values()):
            total.add(labels[:, column], scores[:, column])
    for name, total in totals.items():
        if not all(total.scores_by_class):
            raise one_class_error(source, name, int(bool(total.scores_by_class[1])), rows)

    by_label = {
        name: {"auc": total.auc(), "logloss": total.loss / rows, "accuracy": total.correct / rows}
        for name, total in totals.items()
    }
    return {"rows": rows, **over_labels(by_label)}
