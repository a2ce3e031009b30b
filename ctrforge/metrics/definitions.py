"""Every metric's name, direction and tasks, declared once.

To add a metric, declare it in `METRICS`, and compute it in its task's module (`binary`, `regression` or
`ranking`). `--metric`, early stopping, tuning, `ctrforge evaluate` and the report all read this table.
"""

import math
from typing import NamedTuple

# A metric's 95% interval is stored under its name with these suffixes, as in `auc_low`.
INTERVAL_SUFFIXES = ("_low", "_high")


class MetricDefinition(NamedTuple):
    """The facts about a metric that don't depend on how it is computed."""

    # Its key in results, which is also its value for --metric.
    name: str
    # Its name within a sentence.
    display_name: str
    # The note under its value in the report.
    description: str
    tasks: tuple[str, ...]
    lower_is_better: bool = False
    maximum: float = math.inf
    # Whether it takes a cutoff, as in `hr@10`.
    at_k: bool = False
    # Whether validation during training computes it, so that a run can stop on it.
    in_training: bool = True
    # Whether it is computed only with --group_by.
    needs_groups: bool = False
    # Whether early stopping measures a gain as a share of the value, which may be of any size.
    relative_gain: bool = False


_BINARY, _RANKING, _REGRESSION = ("binary",), ("ranking",), ("regression",)

# In the order of the report. A task's first metric is its default for --metric.
METRICS = (
    MetricDefinition(
        "hr", "hit rate", "Held-out items that reach the top of their list", _RANKING, maximum=1, at_k=True
    ),
    MetricDefinition("ndcg", "NDCG", "Hits, weighted by their rank", _RANKING, maximum=1, at_k=True),
    MetricDefinition("auc", "AUC", "0.5 is chance, and 1 is perfect", _BINARY + _RANKING, maximum=1),
    MetricDefinition(
        "group_auc", "group AUC", "AUC within each group", _BINARY + _RANKING, maximum=1, needs_groups=True
    ),
    MetricDefinition("logloss", "log loss", "Lower is better", _BINARY + _RANKING, lower_is_better=True),
    MetricDefinition(
        "normalised_entropy",
        "normalised entropy",
        "1 is no better than a constant",
        _BINARY,
        lower_is_better=True,
    ),
    MetricDefinition("pr_auc", "PR-AUC", "Average precision", _BINARY, maximum=1, in_training=False),
    MetricDefinition(
        "rmse", "RMSE", "In the label's units", _REGRESSION, lower_is_better=True, relative_gain=True
    ),
    MetricDefinition(
        "rmspe",
        "RMSPE",
        "Error as a share of the label",
        _REGRESSION,
        lower_is_better=True,
        relative_gain=True,
    ),
    MetricDefinition(
        "mae", "MAE", "Mean absolute error", _REGRESSION, lower_is_better=True, in_training=False
    ),
    MetricDefinition(
        "calibration", "calibration", "Predicted over observed", _BINARY + _REGRESSION, in_training=False
    ),
    MetricDefinition("accuracy", "accuracy", "At a threshold of 0.5", _BINARY + _RANKING, maximum=1),
)


def definition_of(key: str) -> MetricDefinition:
    """The definition of the metric in a result's key, such as `auc`, `auc/click` or `hr@10`."""
    name = key.partition("/")[0].partition("@")[0]
    for metric in METRICS:
        if metric.name == name:
            return metric
    raise KeyError(key)
