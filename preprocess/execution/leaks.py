"""Finds columns that alone decide the label, which were usually recorded after the event."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import one_array
from ctrforge.metrics.binary import BinaryAccumulator
from preprocess.readers.block import ReadStats
from preprocess.readers.labels import as_labels
from preprocess.readers.values import TEXT, BadValueError, as_text, is_a_number

ROWS_PER_BLOCK = 8192
_MAX_ROWS = 32_768
_MIN_ROWS_PER_CLASS = 20
_SUSPICIOUS_AUC = 0.99


def sample_of(columns: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    """Evenly spaced rows of a block's columns, as text. A column that can't be text has only nulls."""
    sample = {}
    for name, column in columns.items():
        rows = column.take(np.arange(0, len(column), len(column) // ROWS_PER_BLOCK + 1))
        try:
            sample[name] = as_text(rows)
        except BadValueError:
            sample[name] = pa.nulls(len(rows), TEXT)
    return sample


class LeakFinder:
    """Keeps a bounded sample of the rows, and measures each column's AUC on it."""

    def __init__(self) -> None:
        self._rows = pa.table({})

    def add(self, sample: Mapping[str, pa.Array]) -> None:
        self._rows = pa.concat_tables([self._rows, pa.table(sample)], promote_options="default")
        if len(self._rows) > _MAX_ROWS:
            self._rows = self._rows.take(np.arange(0, len(self._rows), 2))

    def warnings(self, columns: Sequence[str], positives: Mapping[str, str | None]) -> Iterator[str]:
        """Yields a warning for each of `columns` that decides a label. `positives` has the labels."""
        for label, positive in positives.items():
            rows, labels = _labelled(self._rows, label, positive)
            if min(labels.sum(), (~labels).sum()) < _MIN_ROWS_PER_CLASS:
                continue
            for name in (name for name in columns if name in rows.column_names):
                if (auc := _best_auc(one_array(rows, name), labels)) >= _SUSPICIOUS_AUC:
                    yield (
                        f"column {name!r} alone decides {label!r}, with an AUC of {auc:.3f}. If it is "
                        "recorded after the event, scoring won't have it. Leave it out with --drop."
                    )


def _labelled(rows: pa.Table, label: str, positive: str | None) -> tuple[pa.Table, np.ndarray]:
    """The rows that have a valid label, and whether each is positive. A later pass reports the others."""
    while len(rows):
        try:
            return rows, as_labels(one_array(rows, label), label, positive, ReadStats()) > 0
        except BadValueError as error:
            rows = rows[:0] if error.rows is None else rows.filter(~error.rows)
    return rows, np.zeros(0, bool)


def _best_auc(text: pa.Array, labels: np.ndarray) -> float:
    """The better AUC of a column's numbers, and of its categories' mean labels in other rows."""
    codes = text.dictionary_encode(null_encoding="encode").indices.to_numpy()
    half = np.random.default_rng(0).random(len(labels)) < 0.5
    means = np.empty(len(labels))
    for rows in (half, ~half):
        counts, sums = (np.bincount(codes[~rows], w, len(labels)) for w in (None, labels[~rows]))
        means[rows] = ((sums + 0.1 * labels.mean()) / (counts + 0.1))[codes[rows]]
    numbers = pc.utf8_ltrim(pc.if_else(is_a_number(text), text, None), "+").cast(pa.float64())
    ranks = pc.rank(numbers, tiebreaker="dense").to_numpy() / len(labels)
    by_order = _auc(ranks, labels)
    return max(_auc(means, labels), by_order, 1 - by_order)


def _auc(scores: np.ndarray, labels: np.ndarray) -> float:
    accumulator = BinaryAccumulator()
    accumulator.add(labels, scores)
    return accumulator.metrics()["auc"]
