"""The result of an evaluation, as a flat dict for programs and as text for a terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctrforge.metrics.definitions import INTERVAL_SUFFIXES, definition_of
from ctrforge.metrics.stream import Metrics
from ctrforge.metrics.tasks import metric_names
from ctrforge.store.model import Model
from inference.evaluation.importance import Importance
from inference.evaluation.measuring import SegmentMetrics
from inference.scoring.unseen import Unseen
from preprocess.execution.summary import aligned

# The text lists at most this many columns' unseen shares, so that the metrics stay on the screen.
_MAX_UNSEEN_COLUMNS = 5
# The share from which the text lists a column that has no share from validation to compare with.
_HIGH_UNSEEN_SHARE = 0.1

_Table = list[list[str]]


@dataclass(frozen=True)
class GateResult:
    """Whether one label passed a gate such as --min_auc, and a sentence with the values compared."""

    passed: bool
    text: str


@dataclass(frozen=True)
class EvaluationResult:
    """Everything that `ctrforge evaluate` prints, returns or puts into its report."""

    model: Model
    # The baseline's folder, or the columns that hold its scores.
    baseline: str | None
    # The name of the data.
    source: str
    overall: SegmentMetrics
    # By column, and then by the condition on that column.
    segments: Mapping[str, Mapping[str, SegmentMetrics]]
    group_column: str | None
    unseen: Unseen
    # Figures about the scoring rather than the model's quality, such as `skipped_rows`.
    diagnostics: Metrics
    gates: Sequence[GateResult]
    importance: Importance | None

    @property
    def main_metric(self) -> str:
        """The key of the task's default metric, such as `auc`."""
        return metric_names(self.model.schema)[0]

    @property
    def importance_meaning(self) -> str:
        """What a column's importance measures, such as `drop in AUC`."""
        metric = definition_of(self.main_metric)
        return f"{'rise' if metric.lower_is_better else 'drop'} in {metric.display_name}"

    def segment_columns(self, label: str) -> list[str]:
        """The metrics that a label's table of segments shows, beginning with the main one of its task."""
        schema = self.model.schema.with_labels([label])
        main = metric_names(schema)[0]
        by_task = {
            "binary": ["logloss", "calibration", "mean_label"],
            "regression": ["mae", "calibration", "mean_label"],
            "ranking": [f"ndcg@{schema.topk}"],
        }
        difference = [f"{main}_difference"] if self.baseline else []
        return [main, *difference, *by_task[schema.task]]

    def to_dict(self) -> Metrics:
        """Every figure under a flat key, such as `auc`, `unseen/user` or `auc[country=US]`."""
        result = self._summary()
        result.update({f"unseen/{column}": share for column, share in self.unseen.shares.items()})
        for column, segments in self.segments.items():
            for condition, segment in segments.items():
                for name, value in segment.metrics.items():
                    result[f"{name}[{column}{condition}]"] = value
        if self.importance:
            result.update(self.importance.to_dict())
        return result

    def to_text(self) -> str:
        """The metrics, a table for each --slice_by column, any importances, and notes on unseen values."""
        summary = self._summary()
        names = [name for name in summary if not name.partition("/")[0].endswith(INTERVAL_SUFFIXES)]
        parts = [_format_table([[name, _with_interval(summary, name, ".6g")] for name in names])]
        for column in self.segments:
            parts += [_format_table(self._segment_table(column, label)) for label in self.overall.by_label]
        if self.importance:
            parts.append(_format_table(self._importance_table(self.importance)))
        if columns := self._columns_with_many_unseen():
            parts.append(self._unseen_text(columns))
        return "\n\n".join(parts)

    def _summary(self) -> Metrics:
        summary = {**self.overall.metrics, **self.diagnostics}
        if self.gates:
            summary["passed"] = all(gate.passed for gate in self.gates)
        return summary

    def _segment_table(self, column: str, label: str) -> _Table:
        names = ["rows", *self.segment_columns(label)]
        table = [["segment" if len(self.overall.by_label) == 1 else f"segment, for {label}", *names]]
        for condition, segment in self.segments[column].items():
            metrics = {"rows": segment.rows_with(label), **segment.by_label[label].metrics}
            table.append([column + condition, *(_with_interval(metrics, name, ".5g") for name in names)])
        return table

    def _importance_table(self, importance: Importance) -> _Table:
        table = [["column", f"{self.importance_meaning} when shuffled, on {importance.rows:,} rows"]]
        for column, figures in importance.by_column.items():
            table.append([column, _with_interval(figures, "importance", ".5g")])
        return table

    def _columns_with_many_unseen(self) -> list[str]:
        """The columns whose unseen share is far above validation's or, without one, high. Worst first."""
        shares = self.unseen.shares
        in_validation = self.unseen.in_validation
        high = [name for name in shares if name not in in_validation and shares[name] >= _HIGH_UNSEEN_SHARE]
        return sorted(
            [*self.unseen.shifted, *high], key=lambda name: in_validation.get(name, 0) - shares[name]
        )

    def _unseen_text(self, columns: Sequence[str]) -> str:
        shares = self.unseen.shares
        in_validation = self.unseen.in_validation
        table = [["column", "unseen", "in validation" if in_validation else ""]]
        for name in columns[:_MAX_UNSEEN_COLUMNS]:
            usual = f"{in_validation[name]:.1%}" if name in in_validation else ""
            table.append([name, f"{shares[name]:.1%}", usual])
        text = _format_table(table)
        if len(columns) > _MAX_UNSEEN_COLUMNS:
            text += f"\nand {len(columns) - _MAX_UNSEEN_COLUMNS} more; --json has every column's unseen share"
        return text


def _format_table(table: _Table) -> str:
    return aligned([[printable(cell) for cell in row] for row in table])


def _with_interval(metrics: Mapping[str, Any], key: str, format_spec: str) -> str:
    """A metric's value as text, followed by its interval if it has one. An absent metric is blank."""
    value = metrics.get(key, "")
    if not isinstance(value, float):
        return str(value)
    name, slash, label = key.partition("/")
    low, high = (metrics.get(f"{name}{suffix}{slash}{label}") for suffix in INTERVAL_SUFFIXES)
    return f"{value:{format_spec}}" + ("" if low is None else f" ({low:.5g} to {high:.5g})")


def printable(text: str) -> str:
    """Escapes control characters, so that a value from the data can neither steer the terminal nor hide."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
