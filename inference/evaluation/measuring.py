"""Computes metrics over all scored rows and over each segment. The rows are read from disk each time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ctrforge.data.schema import Schema
from ctrforge.errors import DataError
from ctrforge.metrics.assessment import Assessment
from ctrforge.metrics.binary import one_class_error
from ctrforge.metrics.grouped import group_auc
from ctrforge.metrics.spool import Spool
from ctrforge.metrics.stream import Metrics, RowWeights, no_labels_error, with_weights
from ctrforge.metrics.tasks import LABELLED_ROWS, assess, labelled_rows, merge_labels
from inference.evaluation.segments import Grouping, ValueGrouping

# A grouping, and the number of one of its segments.
_SegmentId = tuple[Grouping, int]


@dataclass(frozen=True)
class SegmentMetrics:
    """Each label's metrics over one segment of the rows, or over all of them."""

    schema: Schema
    rows: int
    # A label that none of the rows has gets only its count of rows.
    by_label: dict[str, Assessment]
    # The sum of the rows' weights, if they have any.
    total_weight: float | None = None

    def rows_with(self, label: str) -> int:
        """The count of the rows that have a label."""
        return int(self.by_label[label].metrics.get(LABELLED_ROWS, self.rows))

    @property
    def metrics(self) -> Metrics:
        """All labels' metrics in one dict. Several labels give a mean, and each one's as `metric/label`."""
        by_label = {label: assessment.metrics for label, assessment in self.by_label.items()}
        weight = {} if self.total_weight is None else {"total_weight": self.total_weight}
        return {"rows": self.rows, **weight, **merge_labels(by_label, self.schema)}


@dataclass(frozen=True)
class ScoredRows:
    """The labels and scores of all evaluated rows, from which any segment's metrics can be computed."""

    schema: Schema
    source: str
    # Each spool has a column for each label. A label that a row lacks is NaN.
    labels: Spool
    # The model's, and then any baseline's.
    scores: Sequence[Spool]
    weights: Spool | None = None

    def overall(self, with_curves: bool) -> SegmentMetrics:
        """Computes the metrics of all rows. Raises if a label of 0 or 1 has only one class."""
        result = self._assess(len(self.labels), None, with_curves)
        for label, (metrics, _) in result.by_label.items():
            if metrics.keys() == {LABELLED_ROWS}:
                raise no_labels_error(self.source, label)
            if self.schema.task_of(label) != "regression" and "auc" not in metrics:
                rows = None if self.weights else result.rows_with(label)
                raise one_class_error(self.source, label, self._first_value(label), rows)
        return result

    def _first_value(self, label: str) -> int:
        """A binary label's value in the first row that counts."""
        column = self.schema.labels.index(label)
        for (labels, _), weights in with_weights(self._read(column, None), self._read_weights(column, None)):
            if len(counted := labels if weights is None else labels[weights > 0]):
                return int(counted[0] > 0.5)
        raise no_labels_error(self.source, label)

    def by_segment(self, grouping: Grouping) -> dict[str, SegmentMetrics]:
        """Computes the metrics of each segment whose rows have weight, keyed by a condition such as `=US`."""
        results = {}
        for segment in grouping.segments():
            rows = sum(int(mask.sum()) for mask in self._masks(grouping, segment.number))
            if rows and self._total_weight((grouping, segment.number)) != 0:
                results[segment.condition] = self._assess(rows, (grouping, segment.number), with_curves=False)
        return results

    def add_group_auc(self, overall: SegmentMetrics, groups: ValueGrouping) -> None:
        """Adds `group_auc`, for the model and any baseline, to each binary label's metrics in `overall`."""
        for column, (label, assessment) in enumerate(overall.by_label.items()):
            if self.schema.task_of(label) == "regression":
                continue
            auc, rows = self._group_auc(self.scores[0], column, groups)
            if not rows:
                raise DataError(
                    f"{self.source}, column {groups.column!r}: no value has rows of both classes, "
                    "so there is no AUC within a group.",
                    "Give --group_by a column such as the user.",
                )
            assessment.metrics.update(group_auc=auc, group_auc_rows=rows)
            if len(self.scores) > 1:
                assessment.metrics["baseline_group_auc"], _ = self._group_auc(self.scores[1], column, groups)

    def _group_auc(self, model_scores: Spool, column: int, groups: ValueGrouping) -> tuple[float, int]:
        chunks = zip(self.labels, model_scores, groups.spool, strict=True)
        stream = ((labels[:, column], scores[:, column], numbers) for labels, scores, numbers in chunks)
        return group_auc(stream, len(self.labels), self.weights)

    def _masks(self, grouping: Grouping, number: int) -> Iterator[np.ndarray]:
        """Yields, for each chunk of rows, which of them are in the segment with this number."""
        last_row_is_inside = False
        for labels, numbers in zip(self.labels, grouping.segment_numbers(), strict=True):
            mask = numbers == number
            if self.schema.task == "ranking":  # negatives are in the segment of their held-out item
                is_item = labels[:, 0] > 0.5
                mask = np.r_[last_row_is_inside, mask[is_item]][is_item.cumsum()]
                last_row_is_inside = mask[-1]
            yield mask

    def _selections(self, column: int | None, segment: _SegmentId | None) -> Iterator[np.ndarray | slice]:
        """Yields, for each chunk of rows, those that are in any segment and have any column's label."""
        masks = self._masks(*segment) if segment else None
        for labels in self.labels:
            mask = np.ones(len(labels), bool) if masks is None else next(masks)
            if column is not None:
                mask = mask & ~np.isnan(labels[:, column])
            yield slice(None) if mask.all() else np.flatnonzero(mask)

    def _read(self, column: int, segment: _SegmentId | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields one label's values and [rows, models] scores, for a segment or for all rows."""
        selections = self._selections(column, segment)
        for rows, labels, *scores in zip(selections, self.labels, *self.scores, strict=True):
            selected_labels = labels[rows, column]
            if len(selected_labels):
                yield selected_labels, np.stack([model[rows, column] for model in scores], axis=1)

    def _read_weights(self, column: int | None, segment: _SegmentId | None) -> RowWeights:
        """The weights of the rows that `_read` yields. Without a `column`, those of all labels."""
        if self.weights is None:
            return None
        selections = self._selections(column, segment)
        return (weights[rows] for weights, rows in zip(self.weights, selections, strict=True))

    def _total_weight(self, segment: _SegmentId | None, column: int | None = None) -> float | None:
        weights = self._read_weights(column, segment)
        return None if weights is None else sum(float(chunk.sum(dtype=np.float64)) for chunk in weights)

    def _assess(self, rows: int, segment: _SegmentId | None, with_curves: bool) -> SegmentMetrics:
        by_label = {}
        for column, label in enumerate(self.schema.labels):
            read = partial(self._read, column, segment)
            count = sum(len(labels) for labels, _ in read())
            assessment = Assessment({})
            if count and self._total_weight(segment, column) != 0:
                read_weights = partial(self._read_weights, column, segment)
                assessment = assess(read, self.schema, label, with_curves, read_weights)
            assessment.metrics.update(labelled_rows(count, rows))
            by_label[label] = assessment
        return SegmentMetrics(self.schema, rows, by_label, self._total_weight(segment))
