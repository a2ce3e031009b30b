"""Each column's share of values that got no id of their own in training."""

import math
from collections import Counter
from collections.abc import Mapping

import pyarrow as pa

from ctrforge.data.decode import one_array
from ctrforge.data.schema import UNKNOWN_ID
from ctrforge.errors import listing
from ctrforge.log import log
from ctrforge.store.model import Model, SavedModel
from preprocess.readers.values import items_of
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.operators import Categorify


def first_ids(fitted: FittedWorkflow | None) -> dict[str, int]:
    """For each column with a vocabulary, the id of its first value."""
    chains = fitted.workflow.chains.items() if fitted else ()
    return {name: chain[-1].first_id for name, chain in chains if chain and isinstance(chain[-1], Categorify)}


def in_validation(model: Model) -> dict[str, float]:
    """Older models don't record them."""
    if not isinstance(model, SavedModel):
        return {}
    with model.folder.reading_manifest() as manifest:
        return {name: float(share) for name, share in manifest.get("unseen", {}).items() if share is not None}


class Unseen:
    """Missing values don't count."""

    def __init__(self, model: Model, fitted: FittedWorkflow | None) -> None:
        fed = {slot.name for slot in model.schema.slots}
        self._first_ids = {name: first for name, first in first_ids(fitted).items() if name in fed}
        self._present: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()
        self.in_validation: Mapping[str, float] = in_validation(model)

    @property
    def columns(self) -> list[str]:
        return list(self._first_ids)

    def add(self, table: pa.Table) -> None:
        for name, first_id in self._first_ids.items():
            ids = items_of(one_array(table, name)).to_numpy(zero_copy_only=False)
            present = int((ids >= UNKNOWN_ID).sum())
            self._present[name] += present
            self._unseen[name] += present - int((ids >= first_id).sum())

    @property
    def shares(self) -> dict[str, float]:
        return {name: self._unseen[name] / max(self._present[name], 1) for name in self._first_ids}

    @property
    def shifted(self) -> list[str]:
        """The columns whose share is far above validation's, and not by the chance of a few rows."""

        def is_far(share: float, usual: float, count: int) -> bool:
            noise = 4 * math.sqrt(share * (1 - usual) / max(count, 1))
            return share - usual > max(min(usual, 0.1), 0.02, noise)

        usual = self.in_validation
        return [
            n for n, share in self.shares.items() if n in usual and is_far(share, usual[n], self._present[n])
        ]

    def warn(self, source: str) -> None:
        shares, usual = self.shares, self.in_validation
        if shifted := sorted(self.shifted, key=lambda name: usual[name] - shares[name]):
            columns = (f"{name} ({shares[name]:.0%} against {usual[name]:.0%})" for name in shifted)
            log.warning(
                f"{source} has far more unseen values than validation had, in {listing(columns, 5)}. "
                "Check that they are written as they were in training, or train on newer rows."
            )
