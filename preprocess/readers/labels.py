"""A raw label as 0 or 1, or as a quantity."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import first_true
from ctrforge.errors import DataError, listing
from preprocess.readers.block import ReadStats
from preprocess.readers.values import TEXT, BadValueError, Decimal, as_numbers, as_text, flags

_WORDS = {"yes": "1", "no": "0"}
_VALUES_NAMED = 12


def as_labels(column: pa.Array, name: str, positive: str | None, stats: ReadStats) -> np.ndarray:
    values = _numbers(column) if positive is None else _comparison(column, name, positive, stats)
    if (row := first_true(wrong := ~np.isin(values, (-1, 0, 1)))) is not None:
        found = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
        quantity = "" if np.isnan(values[row]) else "preprocess with --regression for a quantity, "
        problem = (
            f"the label is {found}, but must be 0 or 1. Correct it, {quantity}or pass --on_bad_rows skip."
        )
        raise BadValueError(problem, row, wrong)
    return values


def as_quantities(column: pa.Array, decimal: Decimal) -> np.ndarray:
    values = as_numbers(column, decimal)
    if (row := first_true(wrong := ~(np.abs(values) <= np.finfo(np.float32).max))) is not None:
        found = "missing" if np.isnan(values[row]) else f"{values[row]:g}, which is too large for float32"
        raise BadValueError(f"the label is {found}. Correct it, or pass --on_bad_rows skip.", row, wrong)
    return values


def _numbers(column: pa.Array) -> np.ndarray:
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
            "Correct the row, or preprocess with "
            "--positive to name the value that counts as 1.",
            error.row,
            error.rows,
        ) from None


def _comparison(column: pa.Array, name: str, positive: str, stats: ReadStats) -> np.ndarray:
    words = pc.utf8_lower(pc.utf8_trim_whitespace(as_text(column)))
    wanted = pc.utf8_lower(as_text(pa.array([positive.strip()], TEXT)))[0]
    if (
        row := first_true(headers := flags(pc.equal(words, name.lower())))
    ) is not None and wanted.as_py() != name.lower():
        raise BadValueError("this looks like a header. Remove it, or pass --on_bad_rows skip.", row, headers)
    for word in pc.unique(words).drop_null()[:_VALUES_NAMED].to_pylist():
        stats.counters[name, f"={word:.60}"] = 1
    return np.where(flags(words.is_null()), np.nan, flags(pc.equal(words, wanted)))


def check_label_signs(name: str, positive: str | None, stats: ReadStats, source: str) -> None:
    """What no single block shows."""
    for file in (
        f for f in stats.rows if stats.counters[name, f"-1 in {f}"] and stats.counters[name, f"0 in {f}"]
    ):
        raise DataError(
            f"{file}, column {name!r}: the labels have both -1 and 0, so -1 may mean unknown. "
            "Drop those rows, "
            "or pass --positive 1 to count them as 0."
        )
    if positive is not None and stats.rows.total() > stats.skipped and not stats.counters[name, "1"]:
        seen = sorted(
            repr(sign[1:]) for column, sign in stats.counters if column == name and sign.startswith("=")
        )
        raise DataError(
            f"{source}, column {name!r}: no label is {positive!r}. Give --positive one of {listing(seen)}."
        )
