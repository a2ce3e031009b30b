"""All that an evaluation found, as one flat object and as text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctrforge.metrics.assessment import BOUNDS
from ctrforge.metrics.stream import Metrics
from ctrforge.metrics.tasks import metric_names
from ctrforge.store.model import Model
from inference.evaluation.measuring import Measured
from inference.scoring.unseen import Unseen
from preprocess.execution.summary import aligned


@dataclass(frozen=True)
class Check:
    """A gate's verdict, in a sentence."""

    passed: bool
    text: str


@dataclass(frozen=True)
class Findings:
    model: Model
    baseline: Model | None
    source: str
    overall: Measured
    # By column, and then by the condition on it.
    segments: Mapping[str, Mapping[str, Measured]]
    group_column: str | None
    unseen: Unseen
    # Of the run, and not of the model's quality.
    facts: Metrics
    checks: Sequence[Check]

    @property
    def leading_metric(self) -> str:
        return metric_names(self.model.schema)[0]

    @property
    def segment_metrics(self) -> list[str]:
        """Those that a table of segments has room for, beside the leading one."""
        schema = self.model.schema
        others = {
            "binary": ["logloss", "calibration", "mean_label"],
            "regression": ["mae", "calibration", "mean_label"],
            "ranking": [f"ndcg@{schema.topk}"],
        }
        return [*([f"{self.leading_metric}_difference"] if self.baseline else []), *others[schema.task]]

    def flat(self) -> Metrics:
        result = self._whole()
        result.update({f"unseen/{name}": share for name, share in self.unseen.shares.items()})
        for column, segments in self.segments.items():
            for condition, measured in segments.items():
                result.update({f"{name}[{column}{condition}]": x for name, x in measured.metrics.items()})
        return result

    def _whole(self) -> Metrics:
        verdict = {"passed": all(check.passed for check in self.checks)} if self.checks else {}
        return {**self.overall.metrics, **self.facts, **verdict}

    def text(self) -> str:
        whole = self._whole()
        named = [name for name in whole if not name.partition("/")[0].endswith(BOUNDS)]
        tables = [[[name, _with_interval(whole, name, ".6g")] for name in named]]
        shown = ["rows", self.leading_metric, *self.segment_metrics]
        for column, segments in self.segments.items():
            rows = [
                [column + condition, *(_with_interval(own.metrics, name, ".5g") for name in shown)]
                for condition, own in segments.items()
            ]
            tables.append([["segment", *shown], *rows])
        usual = self.unseen.in_validation
        shares = [
            [name, f"{share:.1%}", f"{usual[name]:.1%}" if name in usual else ""]
            for name, share in self.unseen.shares.items()
            if share
        ]
        if shares:
            tables.append([["column", "unseen", "in validation" if usual else ""], *shares])
        return "\n\n".join(aligned([list(map(printable, row)) for row in table]) for table in tables)


def _with_interval(metrics: Mapping[str, Any], key: str, form: str) -> str:
    if not isinstance(value := metrics.get(key, ""), float):
        return str(value)
    name, slash, label = key.partition("/")
    low, high = (metrics.get(f"{name}{bound}{slash}{label}") for bound in BOUNDS)
    return f"{value:{form}}" + ("" if low is None else f" ({low:.5g} to {high:.5g})")


def printable(text: str) -> str:
    """A value's control characters must neither steer the terminal nor hide."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
