"""Signs, over a whole pass, that valid rows may not mean what their owner thinks."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.errors import DataError, listing
from preprocess.readers.block import Notes
from preprocess.readers.labels import check_label_signs
from preprocess.readers.values import TEXT, bytes_of, matching
from preprocess.workflow.definition import Workflow

_GROUPED_BY_POINTS = r"^-?(0|[1-9]\d{0,2}(\.\d{3})?)$"


def note_number_signs(raw: pa.Array, values: np.ndarray, name: str, notes: Notes) -> None:
    content, signs = bytes_of(raw) if raw.type == TEXT else b"", notes.signs
    if b"." not in content and b"," not in content:
        signs[name, "whole"] += not np.isnan(values).all()
        signs[name, "ungrouped"] += bool((np.abs(values) >= 1000).any())
        return
    words = pc.unique(raw).drop_null()
    signs[name, "whole"] += bool(matching(words, r"^[^.,]*$").any())
    signs[name, "ungrouped"] += not matching(words, _GROUPED_BY_POINTS).all()
    signs[name, "point"] += bool(matching(words, r"^[^,]*\.[^,]*$").any())
    signs[name, "point or thousands"] += bool(matching(words, r"^[-+]?[1-9]\d{0,2}\.\d{3}$").any())
    signs[name, "comma"] += bool(matching(words, r"^[^,]*,\d*$").any())


def check_signs(
    workflow: Workflow, time_column: str | None, notes: Notes, source: str, earlier: Notes
) -> None:
    for name, positive in workflow._positives.items():
        check_label_signs(name, positive, notes, source)
    has_commas = any(notes.signs[name, "comma"] or earlier.signs[name, "comma"] for name in workflow._columns)
    for name in workflow._columns if workflow._decimal == "auto" else ():
        if has_commas and notes.signs[name, "point or thousands"]:
            raise DataError(
                f"{source}, column {name!r}: there are decimal commas, "
                "so a point as in 1.234 may mark thousands. "
                "Pass --decimal comma if it does."
            )
    if time_column and notes.signs[time_column, "date"] and notes.signs[time_column, "not a date"]:
        raise DataError(
            f"{source}, column {time_column!r}: it mixes dates and numbers. Write all of them one way."
        )


def doubts(workflow: Workflow, notes: Notes) -> Iterator[str]:
    signs = notes.signs
    if blank := [name for name in workflow._chains if not signs[name, "present"]]:
        yield f"no row has a value for {listing(blank)}."
    grouped = [
        name
        for name in workflow._columns
        if signs[name, "point"] and signs[name, "whole"] and not signs[name, "ungrouped"]
    ]
    if grouped and workflow._decimal == "auto":
        yield (
            f"in {listing(grouped)}, a point is read as a decimal point, though it is always followed by "
            "three digits. If it separates thousands, pass --decimal comma."
        )
