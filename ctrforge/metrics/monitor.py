"""The metric that a run or a study is judged by."""

import re
from dataclasses import dataclass

from ctrforge.errors import SettingsError
from ctrforge.metrics.stream import Metrics

_KNOWN = r"(auc|logloss|accuracy|rmse|rmspe)(/.+)?|(hr|ndcg)@([1-9]\d*)"
_MINIMISED = ("logloss", "rmse", "rmspe")


def display_name(metric: str) -> str:
    kind, slash, label = metric.partition("/")
    return {"logloss": "log loss", "accuracy": "accuracy"}.get(kind, kind.upper()) + slash + label


@dataclass(frozen=True)
class Monitor:
    metric: str = "auc"
    # Reaching it ends a run.
    target: float | None = None

    @classmethod
    def named(cls, name: str, source: str, target: float | None = None) -> "Monitor":
        """Takes `AUC`, `log_loss` or `HR@10`; `auc/click` is one label's."""
        kind, slash, label = name.partition("/")
        metric = re.sub(r"[ _-]", "", kind.lower()) + slash + label
        if not re.fullmatch(_KNOWN, metric):
            raise SettingsError(
                f"{source} must be auc, logloss, accuracy, hr@K, ndcg@K, rmse or rmspe, not {name!r}."
            )
        goal = cls(metric, target)
        if target is not None and (target < 0 or (target > 1 and not goal.is_minimised)):
            raise SettingsError(f"{goal} can never be {target:g}. Correct --target.")
        return goal

    def __str__(self) -> str:
        return display_name(self.metric)

    @property
    def tag(self) -> str:
        """Its name in a tuning service."""
        kind, slash, label = self.metric.partition("/")
        return kind.upper() + slash + label

    @property
    def topk(self) -> int | None:
        return int(found[1]) if (found := re.fullmatch(r"\w+@(\d+)", self.metric)) else None

    @property
    def is_minimised(self) -> bool:
        return self.metric.partition("/")[0] in _MINIMISED

    def signed_value(self, value: float) -> float:
        """Higher is better."""
        return -value if self.is_minimised else value

    def is_reached(self, metrics: Metrics) -> bool:
        return self.target is not None and self.signed_value(metrics[self.metric]) >= self.signed_value(
            self.target
        )
