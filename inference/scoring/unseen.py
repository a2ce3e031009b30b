"""Counts the scored values that are not in a model's vocabularies, to detect a drift in the data."""

import math
from collections import Counter
from collections.abc import Mapping

import pyarrow as pa

from ctrforge.data.decode import one_array
from ctrforge.data.schema import UNKNOWN_ID
from ctrforge.errors import listing
from ctrforge.log import log
from ctrforge.store.model import Model, SavedModel
from preprocess.execution.transform import count_unseen
from preprocess.readers.values import items_of
from preprocess.workflow.fitted import FittedWorkflow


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

    def warn(self, source: str) -> None:
        """Logs a warning that names the `shifted` columns of `source`, if there are any."""
        shares = self.shares
        usual = self.in_validation
        shifted = sorted(self.shifted, key=lambda name: usual[name] - shares[name])
        if shifted:
            columns = (f"{name} ({shares[name]:.0%} against {usual[name]:.0%})" for name in shifted)
            log.warning(
                f"{source} has far more unseen values than validation had, in {listing(columns, 5)}. "
                "Check that the values are written as they were in training, or train on newer rows."
            )
