"""Turns either engine's scores of a validation dataset into its metrics.

Scores arrive in the order of the files, so the rows' weights and groups are read beside them, and no engine
or rank has to pass them on.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.schema import Schema
from ctrforge.data.weights import read_weights
from ctrforge.metrics.grouped import group_auc
from ctrforge.metrics.stream import Metrics, Scored
from ctrforge.metrics.tasks import measure, merge_labels


def measure_dataset(
    stream: Iterable[Scored], schema: Schema, data: Dataset, groups: np.ndarray | None = None
) -> Metrics:
    """Computes the task's metrics from the scores of a dataset's first rows, with any weights that it has.

    Given the number of each row's group, it also computes `group_auc`.
    """
    if groups is not None:
        stream = list(stream)
    weights = read_weights(data) if data.weight else None
    metrics = measure(stream, schema, str(data.source), data.rows, weights)
    if groups is None:
        return metrics
    by_label = {
        label: {"group_auc": _group_auc(stream, column, data, groups)}
        if schema.task_of(label) != "regression"
        else {}
        for column, label in enumerate(schema.labels)
    }
    return {**metrics, **merge_labels(by_label, schema)}


def _group_auc(stream: Iterable[Scored], column: int, data: Dataset, groups: np.ndarray) -> float:
    """One label's group AUC over a dataset's first rows."""

    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        start = 0
        for labels, scores in stream:
            yield labels[:, column], scores[:, column], groups[start : start + len(labels)]
            start += len(labels)

    return group_auc(chunks(), len(groups), read_weights(data) if data.weight else None)[0]


def corrected_for_downsampling(stream: Iterable[Scored], negative_rate: float) -> Iterator[Scored]:
    """Multiplies each score's odds by the share of the negatives that the model was trained on."""
    for labels, scores in stream:
        if negative_rate != 1:
            positive = scores.astype(np.float64) * negative_rate
            scores = (positive / (positive + (1 - scores))).astype(np.float32)
        yield labels, scores
