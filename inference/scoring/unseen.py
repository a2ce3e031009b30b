"""Counts the scored values that are not in a model's vocabularies, to detect a drift in the data."""

import math
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import one_array
from ctrforge.data.schema import UNKNOWN_ID
from ctrforge.errors import listing
from ctrforge.log import log
from ctrforge.store.model import Model, SavedModel
from preprocess.execution.transform import count_unseen
from preprocess.readers.values import items_of
from preprocess.workflow.fitted import FittedWorkflow

_ROWS_TO_JUDGE = 10_000


def first_ids(fitted: FittedWorkflow | None) -> dict[str, int]:
    """For each column with a vocabulary, the id of its first value. Without a workflow, there are none."""
    return fitted.first_ids if fitted else {}


def _validation_shares(model: Model) -> dict[str, float]:
    """Each column's share of unseen values in the model's validation data, if the model records it."""
    if not isinstance(model, SavedModel):
        return {}
    with model.folder.reading_manifest() as manifest:
        return {name: float(share) for name, share in manifest.get("unseen", {}).items() if share is not None}


class Unseen:
    """Counts, for each column with a vocabulary, the scored values that the vocabulary lacks.

    Missing values are not counted. `in_validation` holds the shares that the model's validation data had.
    """

    def __init__(self, model: Model, fitted: FittedWorkflow | None) -> None:
        inputs = {slot.name for slot in model.schema.slots}
        self._first_ids = {name: first for name, first in first_ids(fitted).items() if name in inputs}
        self._present: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()
        self.in_validation: Mapping[str, float] = _validation_shares(model)

    @property
    def columns(self) -> list[str]:
        """The columns that `add` needs in each table."""
        return list(self._first_ids)

    def add(self, table: pa.Table) -> None:
        """Counts the present and the unseen values in a table of transformed rows."""
        for name, first_id in self._first_ids.items():
            ids = items_of(one_array(table, name)).to_numpy(zero_copy_only=False)
            self._present[name] += int((ids >= UNKNOWN_ID).sum())
            self._unseen[name] += count_unseen(ids, first_id)

    def add_counts(self, present: Mapping[str, int], unseen: Mapping[str, int]) -> None:
        """Adds counts of values by column that were made elsewhere."""
        self._present.update(present)
        self._unseen.update(unseen)

    @property
    def counts(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        """The present and the unseen values by column, as `add_counts` takes them."""
        return self._present, self._unseen

    @property
    def shares(self) -> dict[str, float]:
        """For each column, the fraction of its present values that are unseen."""
        return {name: self._unseen[name] / max(self._present[name], 1) for name in self._first_ids}

    @property
    def shifted(self) -> list[str]:
        """The columns whose unseen share exceeds that of validation by far more than sampling noise."""

        def is_far(share: float, usual: float, count: int) -> bool:
            noise = 4 * math.sqrt(share * (1 - usual) / max(count, 1))
            return share - usual > max(min(usual, 0.1), 0.02, noise)

        return [
            name
            for name, share in self.shares.items()
            if name in self.in_validation and is_far(share, self.in_validation[name], self._present[name])
        ]

    def warn(self, source: str, known: Collection[str] = ()) -> list[str]:
        """Logs a warning about the `shifted` columns of `source` that are not `known`, and returns those."""
        shares = self.shares
        usual = self.in_validation
        shifted = [name for name in self.shifted if name not in known]
        shifted.sort(key=lambda name: usual[name] - shares[name])
        if shifted:
            columns = (f"{name} ({shares[name]:.0%} against {usual[name]:.0%})" for name in shifted)
            log.warning(
                f"{source} has far more unseen values than validation had, in {listing(columns, 5)}. "
                "Check that the values are written as they were in training, or train on newer rows."
            )
        return shifted


class Drift:
    """Counts unseen values across many calls, and warns once for each column in which they become common.

    `counts[0]` has each of the workflow's slots' present values, and `counts[1]` the unseen ones.
    """

    def __init__(self, model: Model, fitted: FittedWorkflow, counts: np.ndarray | None = None) -> None:
        self._model = model
        self._fitted = fitted
        self._slots = [slot.name for slot in fitted.schema.slots]
        self.counts = np.zeros((2, len(self._slots)), np.int64) if counts is None else counts
        # Only recent rows are judged, or a long past would hide a change.
        self._judged = self.counts.copy()
        self._rows = 0
        self._reported: set[str] = set()

    def add(self, counts: np.ndarray, rows: int) -> None:
        self.counts += counts
        self._rows += rows
        if self._rows >= _ROWS_TO_JUDGE:
            self._rows = 0
            recent, self._judged = self.counts - self._judged, self.counts.copy()
            self._reported.update(self.unseen(recent).warn("the recent input", self._reported))

    def add_pass(self, unseen: Unseen, rows: int) -> None:
        self.add(
            np.array([[counts[name] for name in self._slots] for counts in unseen.counts], np.int64), rows
        )

    def unseen(self, counts: np.ndarray) -> Unseen:
        """Counts in the layout of `counts`, by the names of the model's columns."""
        unseen = Unseen(self._model, self._fitted)
        unseen.add_counts(*(dict(zip(self._slots, row, strict=True)) for row in counts.tolist()))
        return unseen
