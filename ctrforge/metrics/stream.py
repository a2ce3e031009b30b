"""The types that all metrics take and return, and the steps that all tasks share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from ctrforge.errors import DataError
from ctrforge.metrics.definitions import INTERVAL_SUFFIXES

# A batch's labels and scores, each [rows, labels]. A score is a probability, or a value in the label's units.
Scored = tuple[np.ndarray, np.ndarray]
Metrics = dict[str, Any]
# The weights of a stream's rows, in the same order and in chunks of any size. None gives every row weight 1.
RowWeights = Iterable[np.ndarray] | None
_Chunk = TypeVar("_Chunk", bound=tuple[np.ndarray, ...])


class NonFiniteScoresError(DataError):
    """A model gave a score of NaN or infinity, because its arithmetic overflowed."""


def finite(stream: Iterable[Scored], source: str) -> Iterator[Scored]:
    """Yields the scored batches unchanged, and raises at the first score that is NaN or infinite."""
    rows = 0
    for labels, scores in stream:
        if not np.isfinite(scores).all():
            row = rows + int(np.isfinite(scores).all(1).argmin()) + 1
            raise NonFiniteScoresError(
                f"{source}: the model's score for row {row} is not a number.",
                "Look for huge values in the continuous columns.",
            )
        rows += len(labels)
        yield labels, scores


def with_weights(stream: Iterable[_Chunk], weights: RowWeights) -> Iterator[tuple[_Chunk, np.ndarray | None]]:
    """Yields each chunk of a stream with the weights of its rows."""
    if weights is None:
        yield from ((chunk, None) for chunk in stream)
        return
    source = iter(weights)
    pending = np.empty(0, np.float32)
    for chunk in stream:
        rows = len(chunk[0])
        while len(pending) < rows:
            pending = np.concatenate([pending, next(source)])
        yield chunk, pending[:rows]
        pending = pending[rows:]


def weighted_sum(values: np.ndarray, weights: np.ndarray | None) -> Any:
    """The float64 sum of `values` over the first axis, with each row times its weight."""
    if weights is None:
        return values.sum(0, dtype=np.float64)
    return weights.astype(np.float64) @ values


def average_over_labels(by_label: Mapping[str, Mapping[str, float]]) -> Metrics:
    """Merges several labels' metrics into their mean, followed by each label's value as `metric/label`.

    Intervals, counts of rows and metrics that some label lacks get no mean. One label's are kept as they are.
    """
    results = list(by_label.values())
    if len(results) == 1:
        return dict(results[0])
    merged: Metrics = {}
    for name in dict.fromkeys(name for result in results for name in result):
        values = {label: result[name] for label, result in by_label.items() if name in result}
        if len(values) == len(results) and not name.endswith((*INTERVAL_SUFFIXES, "_rows")):
            merged[name] = sum(values.values()) / len(values)
        merged.update({f"{name}/{label}": value for label, value in values.items()})
    return merged
