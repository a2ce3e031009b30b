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
from ctrforge.metrics.stream import Metrics, RowWeights, average_over_labels
from ctrforge.metrics.tasks import assess
from inference.evaluation.segments import Grouping, ValueGrouping

# A grouping, and the number of one of its segments.
_SegmentId = tuple[Grouping, int]


@dataclass(frozen=True)
class SegmentMetrics:
    """Each label's metrics over one segment of the rows, or over all of them."""

    rows: int
    by_label: dict[str, Assessment]
    # The sum of the rows' weights, if they have any.
    total_weight: float | None = None

    @property
    def metrics(self) -> Metrics:
        """All labels' metrics in one dict. Several labels give a mean, and each one's as `metric/label`."""
        by_label = {label: assessment.metrics for label, assessment in self.by_label.items()}
        weight = {} if self.total_weight is None else {"total_weight": self.total_weight}
        return {"rows": self.rows, **weight, **average_over_labels(by_label)}


@dataclass(frozen=True)
class ScoredRows:
    """The labels and scores of all evaluated rows, from which any segment's metrics can be computed."""

    schema: Schema
    source: str
    # Each spool has a column for each label.
    labels: Spool
    # The model's, and then any baseline's.
    scores: Sequence[Spool]
    weights: Spool | None = None

    def overall(self, with_curves: bool) -> SegmentMetrics:
        """Computes the metrics of all rows. Raises if a label of 0 or 1 has only one class."""
        result = self._assess(len(self.labels), None, with_curves)
        for column, (label, assessment) in enumerate(result.by_label.items()):
            if self.schema.task != "regression" and "auc" not in assessment.metrics:
                if self.weights:
                    raise one_class_error(self.source, label, int(assessment.metrics["mean_label"]), None)
                value = int(next(iter(self.labels))[0, column] > 0.5)
                raise one_class_error(self.source, label, value, result.rows)
        return result

    def by_segment(self, grouping: Grouping) -> dict[str, SegmentMetrics]:
        """Computes the metrics of each segment whose rows have weight, keyed by a condition such as `=US`."""
        results = {}
        for segment in grouping.segments():
            rows = sum(int(mask.sum()) for mask in self._masks(grouping, segment.number))
            if rows and self._total_weight((grouping, segment.number)) != 0:
                results[segment.condition] = self._assess(rows, (grouping, segment.number), with_curves=False)
        return results

    def add_group_auc(self, overall: SegmentMetrics, groups: ValueGrouping) -> None:
        """Adds `group_auc`, for the model and any baseline, to each label's metrics in `overall`."""
        for column, assessment in enumerate(overall.by_label.values()):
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

    def _read(self, column: int, segment: _SegmentId | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields one label's values and [rows, models] scores, for a segment or for all rows."""
        masks = self._masks(*segment) if segment else None
        for labels, *scores in zip(self.labels, *self.scores, strict=True):
            rows = slice(None) if masks is None else np.flatnonzero(next(masks))
            selected_labels = labels[rows, column]
            if len(selected_labels):
                yield selected_labels, np.stack([model[rows, column] for model in scores], axis=1)

    def _read_weights(self, segment: _SegmentId | None) -> RowWeights:
        """The weights of the rows that `_read` yields."""
        if self.weights is None or segment is None:
            return self.weights
        return (weights[mask] for weights, mask in zip(self.weights, self._masks(*segment), strict=True))

    def _total_weight(self, segment: _SegmentId | None) -> float | None:
        weights = self._read_weights(segment)
        return None if weights is None else sum(float(chunk.sum(dtype=np.float64)) for chunk in weights)

    def _assess(self, rows: int, segment: _SegmentId | None, with_curves: bool) -> SegmentMetrics:
        read_weights = partial(self._read_weights, segment)
        by_label = {
            label: assess(partial(self._read, column, segment), self.schema, with_curves, read_weights)
            for column, label in enumerate(self.schema.labels)
        }
        return SegmentMetrics(rows, by_label, self._total_weight(segment))
