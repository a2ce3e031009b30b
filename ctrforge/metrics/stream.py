"""Scored rows, as every metric takes them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ctrforge.errors import DataError

# Labels and scores, each [rows, labels]. A score is a probability, or a quantity in its label's units.
Scored = tuple[np.ndarray, np.ndarray]
Metrics = dict[str, Any]


class NonFiniteScoresError(DataError):
    """The model's arithmetic overflowed."""


def finite(stream: Iterable[Scored], source: str) -> Iterator[Scored]:
    rows = 0
    for labels, scores in stream:
        if not np.isfinite(scores).all():
            raise NonFiniteScoresError(
                f"{source}: the model's score for row {rows + int(np.isfinite(scores).all(1).argmin()) + 1} "
                "is not a number. Look for huge values in the continuous columns."
            )
        rows += len(labels)
        yield labels, scores


def over_labels(by_label: Mapping[str, Mapping[str, float]]) -> Metrics:
    """The mean of each metric that all labels have. Where they are several, each one's own follows it."""
    metrics: Metrics = {}
    for metric in next(iter(by_label.values())):
        if all(metric in values for values in by_label.values()):
            metrics[metric] = sum(values[metric] for values in by_label.values()) / len(by_label)
            if len(by_label) > 1:
                metrics.update({f"{metric}/{name}": values[metric] for name, values in by_label.items()})
    return metrics
