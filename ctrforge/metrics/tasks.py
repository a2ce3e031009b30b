"""Computes the metrics of whichever task a model has: binary, regression or ranking.

Each task's module has two entry points over the same accumulator. `measure` reads the scores once, for
validation during training. `assess` may read them several times, and adds what only `ctrforge evaluate`
shows: intervals, a baseline, curves and costlier metrics.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

from ctrforge.metrics import binary, ranking, regression
from ctrforge.metrics.assessment import Assessment, ReadScores, ReadWeights, no_weights
from ctrforge.metrics.definitions import METRICS
from ctrforge.metrics.stream import Metrics, RowWeights, Scored


class TaskSchema(Protocol):
    """The part of a dataset's schema that decides which metrics are computed."""

    @property
    def task(self) -> str: ...

    @property
    def labels(self) -> Sequence[str]: ...

    @property
    def topk(self) -> int: ...


def measure(
    stream: Iterable[Scored],
    schema: TaskSchema,
    source: str,
    all_rows: int | None = None,
    weights: RowWeights = None,
) -> Metrics:
    """Computes the validation metrics of a task, in one pass over the scored batches.

    `all_rows` is the dataset's count of rows, for a stream that may stop before the dataset's end. Data for
    ranking has no `weights`.
    """
    if schema.task == "ranking":
        return ranking.measure(stream, schema.labels[0], source, schema.topk, all_rows)
    if schema.task == "regression":
        return regression.measure(stream, schema.labels, source, weights)
    return binary.measure(stream, schema.labels, source, weights)


def assess(
    read_scores: ReadScores,
    schema: TaskSchema,
    with_curves: bool = False,
    read_weights: ReadWeights = no_weights,
) -> Assessment:
    """Computes all of a task's metrics for one label, with their intervals and optionally their curves."""
    if schema.task == "ranking":
        return ranking.assess(read_scores, with_curves, topk=schema.topk)
    if schema.task == "regression":
        return regression.assess(read_scores, with_curves, read_weights)
    return binary.assess(read_scores, with_curves, read_weights)


def metric_names(schema: TaskSchema, has_groups: bool = False) -> list[str]:
    """The keys of the metrics that a run of this task can stop on, with the default first."""
    return [
        f"{metric.name}@{schema.topk}" if metric.at_k else metric.name
        for metric in METRICS
        if metric.in_training and schema.task in metric.tasks and (has_groups or not metric.needs_groups)
    ]
