"""Signs, over a whole pass, that valid rows may not mean what their owner thinks."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.errors import DataError, listing
from preprocess.readers.block import ReadStats
from preprocess.readers.labels import check_label_signs
from preprocess.readers.values import TEXT, bytes_of, matching
from preprocess.workflow.definition import Workflow

_GROUPED_BY_POINTS = r"^-?(0|[1-9]\d{0,2}(\.\d{3})?)$"


def note_number_signs(raw: pa.Array, values: np.ndarray, name: str, stats: ReadStats) -> None:
    content, counters = bytes_of(raw) if raw.type == TEXT else b"", stats.counters
    if b"." not in content and b"," not in content:
        counters[name, "whole"] += not np.isnan(values).all()
        counters[name, "ungrouped"] += bool((np.abs(values) >= 1000).any())
        return
    words = pc.unique(raw).drop_null()
    counters[name, "whole"] += bool(matching(words, r"^[^.,]*$").any())
    counters[name, "ungrouped"] += not matching(words, _GROUPED_BY_POINTS).all()
    counters[name, "point"] += bool(matching(words, r"^[^,]*\.[^,]*$").any())
    counters[name, "point or thousands"] += bool(matching(words, r"^[-+]?[1-9]\d{0,2}\.\d{3}$").any())
    counters[name, "comma"] += bool(matching(words, r"^[^,]*,\d*$").any())


def check_signs(
    workflow: Workflow, time_column: str | None, stats: ReadStats, source: str, earlier: ReadStats
) -> None:
    for name, positive in workflow.positives.items():
        check_label_signs(name, positive, stats, source)
    has_commas = any(
        stats.counters[name, "comma"] or earlier.counters[name, "comma"] for name in workflow.columns
    )
    for name in workflow.columns if workflow.decimal == "auto" else ():
        if has_commas and stats.counters[name, "point or thousands"]:
            raise DataError(
                f"{source}, column {name!r}: there are decimal commas, "
                "so a point as in 1.234 may mark thousands. "
                "Pass --decimal comma if it does."
            )
    if time_column and stats.counters[time_column, "date"] and stats.counters[time_column, "not a date"]:
        raise DataError(
            f"{source}, column {time_column!r}: it mixes dates and numbers. Write all of them one way."
        )


def data_quality_warnings(workflow: Workflow, stats: ReadStats) -> Iterator[str]:
    counters = stats.counters
    if blank := [name for name in workflow.chains if not counters[name, "present"]]:
        yield f"no row has a value for {listing(blank)}."
    grouped = [
        name
        for name in workflow.columns
        if counters[name, "point"] and counters[name, "whole"] and not counters[name, "ungrouped"]
    ]
    if grouped and workflow.decimal == "auto":
        yield (
            f"in {listing(grouped)}, a point is read as a decimal point, though it is always followed by "
            "three digits. If it separates thousands, pass --decimal comma."
        )
