"""Metrics of scored rows, as a whole and by segment. The rows lie on disk, and are read for each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ctrforge.data.schema import Schema
from ctrforge.errors import DataError
from ctrforge.metrics import clicks, held_out, quantities
from ctrforge.metrics.assessment import BOUNDS, Assessment
from ctrforge.metrics.binary import one_class_error
from ctrforge.metrics.grouped import group_auc
from ctrforge.metrics.spool import Spool
from ctrforge.metrics.stream import Metrics
from inference.evaluation.segments import Grouping, Values


@dataclass(frozen=True)
class Measured:
    """Some rows' assessment for each label."""

    rows: int
    by_label: dict[str, Assessment]

    @property
    def metrics(self) -> Metrics:
        """Several labels give a mean, and each one's own as `metric/label`. A mean has no interval."""
        found = [own.metrics for own in self.by_label.values()]
        if len(found) == 1:
            return {"rows": self.rows, **found[0]}
        metrics: Metrics = {"rows": self.rows}
        for name in dict.fromkeys(name for own in found for name in own):
            if all(name in own for own in found) and not name.endswith((*BOUNDS, "_rows")):
                metrics[name] = sum(own[name] for own in found) / len(found)
            for label, own in zip(self.by_label, found, strict=True):
                metrics.update({f"{name}/{label}": own[name]} if name in own else {})
        return metrics


@dataclass(frozen=True)
class ScoredRows:
    """`scores` are the model's and then the baseline's. Each spool has a column for each label."""

    schema: Schema
    source: str
    labels: Spool
    scores: Sequence[Spool]

    def overall(self, with_curves: bool) -> Measured:
        measured = self._measured(len(self.labels), None, with_curves)
        for column, (label, found) in enumerate(measured.by_label.items()):
            if self.schema.task != "regression" and "auc" not in found.metrics:
                value = int(next(iter(self.labels))[0, column] > 0.5)
                raise one_class_error(self.source, label, value, measured.rows)
        return measured

    def by_segment(self, grouping: Grouping) -> dict[str, Measured]:
        """By the condition that follows the column's name."""
        found = {}
        for segment in grouping.segments():
            masks = partial(self._masks, grouping, segment.number)
            if rows := sum(int(mask.sum()) for mask in masks()):
                found[segment.condition] = self._measured(rows, masks, with_curves=False)
        return found

    def add_group_auc(self, measured: Measured, groups: Values) -> None:
        for column, found in enumerate(measured.by_label.values()):
            for model, scores in enumerate(self.scores):
                chunks = zip(self.labels, scores, groups.spool, strict=True)
                stream = ((labels[:, column], own[:, column], numbers) for labels, own, numbers in chunks)
                auc, rows = group_auc(stream, len(self.labels))
                if not rows:
                    raise DataError(
                        f"{self.source}, column {groups.column!r}: no value has rows of both classes, so "
                        "there is no AUC within one. Give --group_by a column such as the user."
                    )
                found.metrics.update(
                    {"baseline_group_auc": auc} if model else {"group_auc": auc, "group_auc_rows": rows}
                )

    def _masks(self, grouping: Grouping, number: int) -> Iterator[np.ndarray]:
        is_inside = False
        for labels, numbers in zip(self.labels, grouping.segment_numbers(), strict=True):
            mask = numbers == number
            if self.schema.task == "ranking":  # rivals go where their held-out item goes
                is_item = labels[:, 0] > 0.5
                mask = np.r_[is_inside, mask[is_item]][is_item.cumsum()]
                is_inside = mask[-1]
            yield mask

    def _measured(
        self, rows: int, masks: Callable[[], Iterable[np.ndarray]] | None, with_curves: bool
    ) -> Measured:
        def passes(column: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            chosen = iter(masks()) if masks else None
            for labels, *scores in zip(self.labels, *self.scores, strict=True):
                mask = slice(None) if chosen is None else np.flatnonzero(next(chosen))
                if len(own := labels[mask, column]):
                    yield own, np.stack([model[mask, column] for model in scores], axis=1)

        assess = quantities.assess if self.schema.task == "regression" else clicks.assess
        if self.schema.task == "ranking":
            assess = partial(held_out.assess, topk=self.schema.topk)
        labels = enumerate(self.schema.labels)
        return Measured(rows, {label: assess(partial(passes, n), with_curves) for n, label in labels})
