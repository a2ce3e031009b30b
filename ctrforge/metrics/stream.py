"""The types that all metrics take and return, and the steps that all tasks share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from ctrforge.errors import DataError
from ctrforge.metrics.definitions import INTERVAL_SUFFIXES

# A batch's labels and scores, each [rows, labels]. A score is a probability, or a value in the label's units.
# A label that a row lacks is NaN.
Scored = tuple[np.ndarray, np.ndarray]
Metrics = dict[str, Any]
# The weights of a stream's rows, in the same order and in chunks of any size. None gives every row weight 1.
RowWeights = Iterable[np.ndarray] | None
_Chunk = TypeVar("_Chunk", bound=tuple[np.ndarray, ...])


class Accumulator(Protocol):
    """Collects one label's values and scores, batch by batch."""

    rows: int

    def add(self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None) -> None: ...

    def checked_metrics(self, source: str, label: str) -> dict[str, float]: ...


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


def accumulate(
    stream: Iterable[Scored], accumulators: Sequence[Accumulator], source: str, weights: RowWeights
) -> int:
    """Adds to each label's accumulator the rows that have that label, and returns the count of all rows."""
    rows = 0
    for (labels, scores), row_weights in with_weights(finite(stream, source), weights):
        rows += len(labels)
        for column, accumulator in enumerate(accumulators):
            is_missing = np.isnan(labels[:, column])
            known = ~is_missing if is_missing.any() else slice(None)
            own_weights = None if row_weights is None else row_weights[known]
            accumulator.add(labels[known, column], scores[known, column], own_weights)
    return rows


def no_labels_error(source: str, label: str) -> DataError:
    """The error for a label that no evaluated row has, or only rows of weight 0."""
    return DataError(
        f"{source}, column {label!r}: the label is missing in every row that counts, so it has no metrics.",
        "Give rows that have it.",
    )


def average_over_labels(
    by_label: Mapping[str, Mapping[str, float]], groups: Iterable[Sequence[str]] | None = None
) -> Metrics:
    """Merges several labels' metrics into their mean, followed by each label's value as `metric/label`.

    A metric gets a mean if the labels that have it are exactly one of the `groups`, by default all labels.
    Intervals and counts of rows get none. One label's metrics are kept as they are.
    """
    results = list(by_label.values())
    if len(results) == 1:
        return dict(results[0])
    averaged = [set(by_label)] if groups is None else list(map(set, groups))
    merged: Metrics = {}
    for name in dict.fromkeys(name for result in results for name in result):
        values = {label: result[name] for label, result in by_label.items() if name in result}
        if set(values) in averaged and not name.endswith((*INTERVAL_SUFFIXES, "_rows")):
            merged[name] = sum(values.values()) / len(values)
        merged.update({f"{name}/{label}": value for label, value in values.items()})
    return merged
