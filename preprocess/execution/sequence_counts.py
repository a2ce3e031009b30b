"""Counts what transformed rows show about their sequences, for the summary and for warnings."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import one_array
from ctrforge.data.schema import UNKNOWN_ID
from preprocess.readers.values import items_of, lengths_of
from preprocess.workflow.fitted import FittedWorkflow

# With fewer positives to expect than this, a shortage of them may be chance.
_MIN_EXPECTED_POSITIVES = 20


class SequenceCounts:
    """Accumulates counts for each sequence and for its column of items."""

    def __init__(self, fitted: FittedWorkflow) -> None:
        workflow = fitted.workflow
        self._first_ids = fitted.first_ids
        # Each sequence's number of empty lists.
        self.empty = dict.fromkeys(workflow.sequences, 0)
        pairs = [(name, each.item) for name, each in workflow.sequences.items()]
        self._pairs = [pair for pair in pairs if set(pair) <= self._first_ids.keys()]
        self._has_id = {
            name: np.zeros(fitted.cardinality(name) or 0, bool) for pair in self._pairs for name in pair
        }
        self._label = workflow.labels[0] if workflow.labels and workflow.task == "binary" else None
        # For each column of items, the rows by whether the item lacks an id, and by whether the label is 1.
        self._outcomes = {
            item: np.zeros((2, 2), np.int64)
            for _, item in self._pairs
            if self._label and item not in fitted.lists
        }

    def add(self, table: pa.Table) -> None:
        for name in self.empty:
            self.empty[name] += int((lengths_of(one_array(table, name)) == 0).sum())
        for name, has_id in self._has_id.items():
            has_id[items_of(one_array(table, name)).to_numpy()] = True
        for item, outcomes in self._outcomes.items():
            ids = table[item].to_numpy()
            lacks_id = (ids >= UNKNOWN_ID) & (ids < self._first_ids[item])
            is_positive = table[self._label].to_numpy() == 1
            outcomes += np.bincount(2 * lacks_id + is_positive, minlength=4).reshape(2, 2)

    def warnings(self) -> Iterator[str]:
        """Yields warnings about items that two columns write differently, and ids that leak the label."""
        for name, item in self._pairs:
            history, items = (self._has_id[each][self._first_ids[each] :] for each in (name, item))
            if history.any() and items.any() and not (history & items).any():
                yield (
                    f"no item of the sequence {name} is a value of {item}, although the two share their ids. "
                    "Check that both write an item alike, and name their separator with --list_separator."
                )
        for item, outcomes in self._outcomes.items():
            rate = outcomes[:, 1].sum() / max(outcomes.sum(), 1)
            rows, positives = outcomes[1].sum(), outcomes[1, 1]
            if rate * rows >= _MIN_EXPECTED_POSITIVES and 4 * positives < rate * rows:
                yield (
                    f"{self._label} is 1 in {positives / rows:.1%} of the rows whose {item} has no id, and "
                    f"in {rate:.1%} of all rows. If clicked items get their ids through later histories, a "
                    "model will score new items far too low. Then preprocess with --freq_threshold 1."
                )
