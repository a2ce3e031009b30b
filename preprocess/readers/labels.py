"""Converts a raw label column to binary labels or to regression targets."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import first_true
from ctrforge.errors import DataError, listing
from preprocess.readers.block import ReadStats
from preprocess.readers.values import TEXT, BadValueError, Decimal, as_numbers, as_text, flags

_WORDS = {"yes": "1", "no": "0"}
# How many of a block's distinct labels are recorded, to list in an error message.
_VALUES_NAMED = 12


def as_labels(
    column: pa.Array, name: str, positive: str | None, stats: ReadStats, is_one_of_several: bool = False
) -> np.ndarray:
    """Converts a column to labels of -1, 0 or 1. If `positive` is given, only that value counts as 1.

    One of several labels may be missing, and is then NaN.
    """
    values = _parse_labels(column) if positive is None else _equals_positive(column, name, positive, stats)
    wrong = ~np.isin(values, (-1, 0, 1)) & ~(np.isnan(values) & is_one_of_several)
    row = first_true(wrong)
    if row is None:
        return values
    if np.isnan(values[row]):
        raise BadValueError("the label is missing, but must be 0 or 1. Correct the row.", row, wrong)
    flag = "--regression_labels" if is_one_of_several else "--regression"
    raise BadValueError(
        f"the label is {values[row]:g}, but must be 0 or 1. "
        f"Correct the row, or preprocess with {flag} to predict a quantity.",
        row,
        wrong,
    )


def as_quantities(column: pa.Array, decimal: Decimal, is_one_of_several: bool = False) -> np.ndarray:
    """Converts a column to regression targets that fit in float32. Only one of several may be missing."""
    values = as_numbers(column, decimal, is_feature=False)
    wrong = ~(np.abs(values) <= np.finfo(np.float32).max) & ~(np.isnan(values) & is_one_of_several)
    if (row := first_true(wrong)) is not None:
        found = "missing" if np.isnan(values[row]) else f"{values[row]:g}, which is too large for float32"
        raise BadValueError(f"the label is {found}. Correct the row.", row, wrong)
    return values


def check_any_label(labels: Sequence[pa.Array]) -> None:
    """Refuses a row that lacks all of several labels, because nothing can be learned from it."""
    wrong = np.logical_and.reduce([np.isnan(column.to_numpy(zero_copy_only=False)) for column in labels])
    if (row := first_true(wrong)) is not None:
        raise BadValueError("the label is missing, and so is every other label. Correct the row.", row, wrong)


def _parse_labels(column: pa.Array) -> np.ndarray:
    """Parses labels as numbers, with `yes` as 1 and `no` as 0."""
    try:
        return as_numbers(column)
    except BadValueError:
        words = pc.utf8_lower(as_text(column))
    for word, digit in _WORDS.items():
        words = pc.if_else(pc.equal(words, word), digit, words)
    try:
        return as_numbers(words)
    except BadValueError as error:
        raise BadValueError(
            f"the label is {column[error.row].as_py()!r:.60}, but must be 0 or 1. "
            "Correct the row, or preprocess with --positive to name the value that counts as 1.",
            error.row,
            error.rows,
        ) from None


def _equals_positive(column: pa.Array, name: str, positive: str, stats: ReadStats) -> np.ndarray:
    """Gives 1 where a label is `positive` in any case, NaN where it is missing, and 0 elsewhere."""
    words = pc.utf8_lower(pc.utf8_trim_whitespace(as_text(column)))
    wanted = pc.utf8_lower(as_text(pa.array([positive.strip()], TEXT)))[0]
    headers = flags(pc.equal(words, name.lower()))
    row = first_true(headers)
    if row is not None and wanted.as_py() != name.lower():
        raise BadValueError("the row looks like a header. Remove the row.", row, headers)
    for word in pc.unique(words).drop_null()[:_VALUES_NAMED].to_pylist():
        stats.counters[name, f"={word:.60}"] = 1
    return np.where(flags(words.is_null()), np.nan, flags(pc.equal(words, wanted)))


def check_label_signs(
    name: str, positive: str | None, stats: ReadStats, source: str, is_one_of_several: bool
) -> None:
    """Refuses labels whose problem shows only over all rows: -1 mixed with 0, or none that is `positive`."""
    remedy = "Leave the unknown labels blank" if is_one_of_several else "Drop the rows labelled -1"
    for file in stats.rows:
        if stats.counters[name, f"-1 in {file}"] and stats.counters[name, f"0 in {file}"]:
            raise DataError(
                f"{file}, column {name!r}: the labels have both -1 and 0, so -1 may mean unknown.",
                f"{remedy}, or pass --positive 1 to count them as 0.",
            )
    if positive is not None and stats.rows.total() > stats.skipped and not stats.counters[name, "1"]:
        seen = sorted(
            repr(kind[1:]) for column, kind in stats.counters if column == name and kind.startswith("=")
        )
        raise DataError(
            f"{source}, column {name!r}: no label is {positive!r}.",
            f"Give --positive one of {listing(seen)}.",
        )
