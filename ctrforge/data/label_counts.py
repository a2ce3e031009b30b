"""Counts the rows of a dataset in which each label is 1 or missing, and finds what explains the gaps."""

from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.schema import Schema

# The share of a label's values that must be in rows where another label is 1, to count as known after it.
_MIN_SHARE_AFTER = 0.9


class LabelCounts:
    """Counts, table by table, in which rows each label is 1, and in which it is missing."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        count = len(schema.labels)
        self._rows = 0
        self._missing = np.zeros(count, np.int64)
        self._positives = np.zeros(count, np.int64)
        # For labels i and j, the rows that lack i and in which j is 1.
        self._missing_with_positive = np.zeros((count, count), np.int64)

    def add(self, table: pa.Table) -> None:
        values = np.stack([table[name].to_numpy() for name in self._schema.labels])
        is_missing, is_positive = np.isnan(values), values == 1
        self._rows += len(table)
        self._missing += is_missing.sum(1)
        self._positives += is_positive.sum(1)
        for label in np.flatnonzero(is_missing.any(1)):
            self._missing_with_positive[label] += (is_positive & is_missing[label]).sum(1)

    def positive_rates(self) -> dict[str, float]:
        """For each of several binary labels, the share of 1 among the rows that have the label."""
        known = self._rows - self._missing
        return {
            name: float(self._positives[label] / known[label])
            for label, name in enumerate(self._schema.labels)
            if len(known) > 1 and known[label] and self._schema.task_of(name) == "binary"
        }

    def missing_labels(self) -> dict[str, dict[str, Any]]:
        """For each label that some rows lack, the count of those `rows`.

        A label such as a conversion also has `known_after`, the name of the click label, and `unexplained`,
        the count of clicked rows that lack it.
        """
        return {
            name: {"rows": int(self._missing[label]), **self._pattern(label)}
            for label, name in enumerate(self._schema.labels)
            if self._missing[label]
        }

    def _pattern(self, label: int) -> dict[str, Any]:
        known = self._rows - self._missing[label]
        candidates: list[dict[str, Any]] = []
        for other, name in enumerate(self._schema.labels):
            unexplained = int(self._missing_with_positive[label, other])
            follows = known and self._positives[other] - unexplained >= _MIN_SHARE_AFTER * known
            is_absent_otherwise = (
                2 * (self._missing[label] - unexplained) > self._rows - self._positives[other]
            )
            if other != label and self._schema.task_of(name) == "binary" and follows and is_absent_otherwise:
                candidates.append({"known_after": name, "unexplained": unexplained})
        return min(candidates, key=lambda pattern: pattern["unexplained"], default={})
