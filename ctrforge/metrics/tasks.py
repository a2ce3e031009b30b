"""Computes the metrics of whichever task a label has: binary, regression or ranking.

There are two entry points over each task's accumulator. `measure` reads the scores once, for
validation during training. `assess` may read them several times, and adds what only `ctrforge evaluate`
shows: intervals, a baseline, curves and costlier metrics.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from ctrforge.metrics import binary, ranking, regression
from ctrforge.metrics.assessment import Assessment, ReadScores, ReadWeights, no_weights
from ctrforge.metrics.definitions import METRICS
from ctrforge.metrics.stream import Accumulator, Metrics, RowWeights, Scored, accumulate, average_over_labels

LABELLED_ROWS = "labelled_rows"
_ACCUMULATORS: dict[str, Callable[[], Accumulator]] = {
    "binary": binary.BinaryAccumulator,
    "regression": regression.RegressionAccumulator,
}


class TaskSchema(Protocol):
    """The part of a dataset's schema that decides which metrics are computed."""

    @property
    def labels(self) -> Sequence[str]: ...

    @property
    def topk(self) -> int: ...

    def task_of(self, label: str) -> str: ...


def measure(
    stream: Iterable[Scored],
    schema: TaskSchema,
    source: str,
    all_rows: int | None = None,
    weights: RowWeights = None,
) -> Metrics:
    """Computes the validation metrics of each label, in one pass over the scored batches.

    `all_rows` is the dataset's count of rows, for a stream that may stop before the dataset's end. Data for
    ranking has no `weights`.
    """
    if schema.task_of(schema.labels[0]) == "ranking":
        return ranking.measure(stream, schema.labels[0], source, schema.topk, all_rows)
    accumulators = [_ACCUMULATORS[schema.task_of(label)]() for label in schema.labels]
    rows = accumulate(stream, accumulators, source, weights)
    by_label = {
        label: accumulator.checked_metrics(source, label) | labelled_rows(accumulator.rows, rows)
        for label, accumulator in zip(schema.labels, accumulators, strict=True)
    }
    return {"rows": rows, **merge_labels(by_label, schema)}


def labelled_rows(count: int, rows: int) -> dict[str, int]:
    """The entry that says how many of `rows` rows have a label, unless all of them do."""
    return {LABELLED_ROWS: count} if count < rows else {}


def merge_labels(by_label: Mapping[str, Mapping[str, float]], schema: TaskSchema) -> Metrics:
    """All labels' metrics in one dict: each one's as `metric/label`, and the means over each task's labels.

    With labels of two tasks, a metric that both have gets no mean.
    """
    by_task: dict[str, list[str]] = {}
    for label in schema.labels:
        by_task.setdefault(schema.task_of(label), []).append(label)
    return average_over_labels(by_label, by_task.values())


def assess(
    read_scores: ReadScores,
    schema: TaskSchema,
    label: str,
    with_curves: bool = False,
    read_weights: ReadWeights = no_weights,
) -> Assessment:
    """Computes all metrics of one label's task, with their intervals and optionally their curves."""
    if schema.task_of(label) == "ranking":
        return ranking.assess(read_scores, with_curves, topk=schema.topk)
    if schema.task_of(label) == "regression":
        return regression.assess(read_scores, with_curves, read_weights)
    return binary.assess(read_scores, with_curves, read_weights)


def metric_names(schema: TaskSchema, has_groups: bool = False) -> list[str]:
    """The keys of the metrics that a run on these labels can stop on, with the default first."""
    tasks = set(map(schema.task_of, schema.labels))
    return [
        f"{metric.name}@{schema.topk}" if metric.at_k else metric.name
        for metric in METRICS
        if metric.in_training and tasks.intersection(metric.tasks) and (has_groups or not metric.needs_groups)
    ]
