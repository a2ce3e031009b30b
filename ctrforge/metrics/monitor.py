"""The metric that early stopping, model selection and tuning optimise."""

import re
from dataclasses import dataclass

from ctrforge.errors import SettingsError
from ctrforge.metrics.definitions import METRICS, definition_of
from ctrforge.metrics.stream import Metrics


def display_name(metric: str) -> str:
    """A metric's key as logs and messages write it, such as `log loss`, `AUC/click` or `HR@10`."""
    name, slash, label = metric.partition("/")
    definition = definition_of(name)
    return (name.upper() if definition.at_k else definition.display_name) + slash + label


def _simplified(name: str) -> str:
    return re.sub(r"[ _-]", "", name.lower()).replace("normalized", "normalised")


def _parse_metric(text: str, source: str) -> str:
    """The key in validation's results of the metric that a user named."""
    name, slash, label = text.partition("/")
    name, at, cutoff = _simplified(name).partition("@")
    choices = [metric for metric in METRICS if metric.in_training]
    for metric in choices:
        if _simplified(metric.name) != name:
            continue
        if metric.at_k and re.fullmatch(r"[1-9]\d*", cutoff) and not slash:
            return f"{metric.name}@{cutoff}"
        if not metric.at_k and not at and (label or not slash):
            return metric.name + slash + label
    choices.sort(key=lambda metric: metric.tasks[0])
    *others, last = (f"{metric.name}@K" if metric.at_k else metric.name for metric in choices)
    raise SettingsError(f"{source} must be {', '.join(others)} or {last}, not {text!r}.")


@dataclass(frozen=True)
class Monitor:
    """The validation metric that a run or a study optimises, and the value at which a run stops."""

    # A key of validation's results, such as `auc`, `auc/click` or `hr@10`.
    metric: str = "auc"
    target: float | None = None

    @classmethod
    def named(cls, name: str, source: str, target: float | None = None) -> "Monitor":
        """Parses a user's spelling of a metric, such as `AUC`, `log_loss`, `HR@10` or `auc/click`.

        `source` is the flag or field that the name came from, for the error message.
        """
        monitor = cls(_parse_metric(name, source), target)
        if target is not None and not 0 <= target <= definition_of(monitor.metric).maximum:
            raise SettingsError(f"{monitor} can never be {target:g}. Correct --target.")
        return monitor

    def __str__(self) -> str:
        return display_name(self.metric)

    @property
    def tag(self) -> str:
        """The metric's name in a tuning service, such as `AUC` or `LOGLOSS/click`."""
        name, slash, label = self.metric.partition("/")
        return name.upper() + slash + label

    @property
    def topk(self) -> int | None:
        """The cutoff of a ranking metric, such as 10 for `hr@10`."""
        match = re.fullmatch(r"\w+@(\d+)", self.metric)
        return int(match[1]) if match else None

    @property
    def is_minimised(self) -> bool:
        return definition_of(self.metric).lower_is_better

    @property
    def has_relative_gain(self) -> bool:
        """Whether early stopping measures a gain as a share of the metric's value."""
        return definition_of(self.metric).relative_gain

    def signed_value(self, value: float) -> float:
        """A value of the metric, negated if the metric is minimised, so that higher is always better."""
        return -value if self.is_minimised else value

    def is_reached(self, metrics: Metrics) -> bool:
        """Whether there is a target, and the metric is at least as good."""
        if self.target is None:
            return False
        return self.signed_value(metrics[self.metric]) >= self.signed_value(self.target)
