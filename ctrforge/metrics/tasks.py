"""Which metrics go with which kind of label."""

from collections.abc import Iterable

from ctrforge.data.schema import Schema
from ctrforge.metrics import binary, ranking, regression
from ctrforge.metrics.stream import Metrics, Scored


def measure(stream: Iterable[Scored], schema: Schema, source: str, all_rows: int | None = None) -> Metrics:
    """`all_rows` is the count in the data, of which the stream may have only the first."""
    if schema.task == "ranking":
        return ranking.measure(stream, schema.labels[0], source, schema.topk, all_rows)
    return (regression if schema.task == "regression" else binary).measure(stream, schema.labels, source)


def metric_names(schema: Schema) -> list[str]:
    """The usual one first."""
    if schema.task == "regression":
        return ["rmse", "rmspe"]
    by_rank = [f"hr@{schema.topk}", f"ndcg@{schema.topk}"] if schema.task == "ranking" else []
    return [*by_rank, "auc", "logloss", "accuracy"]
