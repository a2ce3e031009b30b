"""Reads the scores of a model made elsewhere from columns of the evaluated data, for --baseline_column."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin, first_true
from ctrforge.errors import SettingsError, listing
from ctrforge.metrics.spool import Spool
from inference.scoring.feeds import Feed
from preprocess.execution.raw_dataset import error_context
from preprocess.readers.values import BadValueError, Decimal, as_numbers


class BaselineColumns:
    """Collects a baseline's scores in a spool, from one column of the data for each label."""

    def __init__(self, columns: Sequence[str], feed: Feed, decimal: Decimal) -> None:
        schema = feed.model.schema
        if len(columns) != len(schema.labels):
            raise SettingsError(
                f"--baseline_column names {listing(columns)}, "
                f"but {feed.model.root} predicts {listing(schema.labels)}.",
                "Give one column of scores for each label, in that order.",
            )
        for column in columns:
            if feed.is_transformed(column):
                raise SettingsError(
                    f"--baseline_column: {column!r} is a feature, so {feed.name} holds it transformed.",
                    "Give the raw files.",
                )
        self.columns = columns
        self.spool = Spool(np.float32, len(columns))
        self._source = feed.name
        self._decimal = decimal
        # The ranking metrics depend on the order of the scores alone.
        self._needs_probabilities = [schema.task_of(label) == "binary" for label in schema.labels]

    def add(self, chunk: Mapping[str, pa.ChunkedArray]) -> None:
        """Checks and stores the scores of the next rows."""
        scores = []
        for column, needs_probabilities in zip(self.columns, self._needs_probabilities, strict=True):
            with error_context(Origin(self._source, len(self.spool) + 1), column):
                scores.append(self._read(chunk[column].combine_chunks(), needs_probabilities))
        self.spool.add(np.stack(scores, axis=1))

    def _read(self, values: pa.Array, needs_probabilities: bool) -> np.ndarray:
        try:
            scores = as_numbers(values, self._decimal)
        except BadValueError as error:
            if error.rows is None:  # its own remedy applies
                raise
            raise BadValueError(
                f"{values[error.row].as_py()!r:.60} is no score. Correct or drop the row.", error.row
            ) from None
        if (row := first_true(np.isnan(scores))) is not None:
            raise BadValueError("the baseline's score is missing. Fill it in, or drop the row.", row)
        if needs_probabilities and (row := first_true((scores < 0) | (scores > 1))) is not None:
            raise BadValueError(
                f"the baseline's score is {scores[row]:g}, but must be a probability from 0 to 1. "
                "Convert logits or percentages first.",
                row,
            )
        if (row := first_true(np.abs(scores) > np.finfo(np.float32).max)) is not None:
            raise BadValueError(f"{scores[row]:g} is too large for float32. Correct or drop the row.", row)
        return scores
