"""AUC, log loss and accuracy over a stream of scored rows, in four bytes a row."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from ctrforge.errors import DataError
from ctrforge.metrics.stream import Metrics, Scored, finite, over_labels

_CLIP = float(np.finfo(np.float32).eps)
_CHUNK = 1 << 16


def one_class_error(source: str, label: str, value: int, rows: int) -> DataError:
    return DataError(
        f"{source}, column {label!r}: all {rows:,} evaluated rows have label {value}, and AUC needs both "
        "classes. Evaluate on rows with and without clicks."
    )


class Tally:
    """One label's rows. Add them all before asking for anything."""

    def __init__(self) -> None:
        self.scores_by_class = (bytearray(), bytearray())
        self.rows = self.correct = 0
        self.loss = 0.0

    def add(self, labels: np.ndarray, scores: np.ndarray) -> None:
        clicked = labels > 0.5
        self.scores_by_class[0].extend(scores[~clicked].astype(np.float32).tobytes())
        self.scores_by_class[1].extend(scores[clicked].astype(np.float32).tobytes())
        self.rows += len(labels)
        self.correct += int(((scores > 0.5) == clicked).sum())
        clipped = np.clip(scores.astype(np.float64), _CLIP, 1 - _CLIP)
        self.loss -= float(np.log(np.where(clicked, clipped, 1 - clipped)).sum())

    def check_both_classes(self, source: str, label: str) -> None:
        if not all(self.scores_by_class):
            raise one_class_error(source, label, int(bool(self.scores_by_class[1])), self.rows)

    @cached_property
    def ascending(self) -> tuple[np.ndarray, np.ndarray]:
        """The scores of the negatives, and of the positives."""
        negatives, positives = (np.frombuffer(scores, np.float32) for scores in self.scores_by_class)
        negatives.sort()
        positives.sort()
        return negatives, positives

    def metrics(self) -> dict[str, float]:
        """`auc`, the chance that a click outscores a non-click, needs both."""
        negatives, positives = self.ascending
        twice_the_wins = sum(int(twice_below(negatives, part).sum()) for part in in_chunks(positives))
        pairs = len(negatives) * len(positives)
        auc = {"auc": twice_the_wins / (2 * pairs)} if pairs else {}
        return {**auc, "logloss": self.loss / self.rows, "accuracy": self.correct / self.rows}


def in_chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    return (values[start : start + _CHUNK] for start in range(0, len(values), _CHUNK))


def twice_below(ascending: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Twice the count of values below each score, a tie counting half."""
    return np.searchsorted(ascending, scores, "left") + np.searchsorted(ascending, scores, "right")


def measure(stream: Iterable[Scored], label_names: Sequence[str], source: str) -> Metrics:
    """`rows`, `auc`, `logloss` and `accuracy`."""
    tallies = {name: Tally() for name in label_names}
    for labels, scores in finite(stream, source):
        for column, tally in enumerate(tallies.values()):
            tally.add(labels[:, column], scores[:, column])
    for name, tally in tallies.items():
        tally.check_both_classes(source, name)
    return {"rows": tally.rows, **over_labels({name: tally.metrics() for name, tally in tallies.items()})}
