"""Checks, after a whole pass, for values that are valid one by one but may have been misread."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.errors import DataError, listing
from preprocess.readers.block import ReadStats
from preprocess.readers.labels import check_label_signs
from preprocess.readers.values import TEXT, bytes_of, matching
from preprocess.workflow.definition import Workflow
from preprocess.workflow.operators import Split

# A number in which a point could separate thousands, such as 12 or 1.234.
_GROUPED_BY_POINTS = r"^-?(0|[1-9]\d{0,2}(\.\d{3})?)$"
# So few lists may all have one item by chance.
_MIN_VALUES_TO_WARN = 20


def count_number_formats(raw: pa.Array, values: np.ndarray, name: str, stats: ReadStats) -> None:
    """Records in `stats` how one block writes the numbers of column `name`.

    `raw` is the column as it was read, and `values` its numbers. Each counter rises if the block has:

    - "whole": a number without a point or comma
    - "ungrouped": a number that shows that points don't separate thousands, such as 1234 or 1.5
    - "point", "comma": a number with that mark, read as its decimal mark
    - "point or thousands": a number such as 1.234
    """
    counters = stats.counters
    content = bytes_of(raw) if raw.type == TEXT else b""
    if b"." not in content and b"," not in content:
        counters[name, "whole"] += not np.isnan(values).all()
        counters[name, "ungrouped"] += bool((np.abs(values) >= 1000).any())
        return
    distinct = pc.unique(raw).drop_null()
    counters[name, "whole"] += bool(matching(distinct, r"^[^.,]*$").any())
    counters[name, "ungrouped"] += not matching(distinct, _GROUPED_BY_POINTS).all()
    counters[name, "point"] += bool(matching(distinct, r"^[^,]*\.[^,]*$").any())
    counters[name, "point or thousands"] += bool(matching(distinct, r"^[-+]?[1-9]\d{0,2}\.\d{3}$").any())
    counters[name, "comma"] += bool(matching(distinct, r"^[^,]*,\d*$").any())


def count_rounded_ids(raw: pa.Array, name: str, stats: ReadStats) -> None:
    """Counts the categories such as `1.23497E+11`, which is what a spreadsheet makes of a long id."""
    if raw.type in (TEXT, pa.string()) and b"+" in bytes_of(text := raw.cast(TEXT)):
        stats.counters[name, "rounded"] += int(matching(text, r"^\d([.,]\d+)?[eE]\+\d\d$").sum())


def count_day_numbers(raw: pa.Array, name: str, stats: ReadStats) -> None:
    """Records whether a block's first times are all like `45443.75`, a spreadsheet's count of days."""
    first = raw[:_MIN_VALUES_TO_WARN].drop_null()
    if len(first) and not pa.types.is_temporal(first.type):
        are_days = matching(first.cast(TEXT), r"^[345]\d{4}(\.\d+)?$").all()
        stats.counters[name, "day numbers" if are_days else "other times"] += 1


def check_consistency(
    workflow: Workflow, time_column: str | None, stats: ReadStats, source: str, training_stats: ReadStats
) -> None:
    """Raises DataError if a pass found labels, decimal marks or times written in conflicting ways."""
    for name, positive in workflow.positives.items():
        check_label_signs(name, positive, stats, source, len(workflow.labels) > 1)
    has_commas = any(
        stats.counters[name, "comma"] or training_stats.counters[name, "comma"] for name in workflow.outputs
    )
    if has_commas and workflow.decimal == "auto":
        for name in workflow.outputs:
            if stats.counters[name, "point or thousands"]:
                raise DataError(
                    f"{source}, column {name!r}: there are decimal commas, so a point as in 1.234 may mark "
                    "thousands. Pass --decimal comma if it does."
                )
    for name in filter(None, [time_column, *workflow.time_columns]):
        if stats.counters[name, "date"] and stats.counters[name, "not a date"]:
            raise DataError(
                f"{source}, column {name!r}: it mixes dates and numbers. Write all of them one way."
            )


def data_quality_warnings(workflow: Workflow, stats: ReadStats) -> Iterator[str]:
    """Yields warnings about features without values, and about ids, lists and numbers that look misread."""
    counters = stats.counters
    for side in workflow.tables:
        joined, rows = counters[side.name, "joined"], counters[side.name, "to join"]
        if 2 * joined < rows:
            yield (
                f"{side.name} has the {listing(side.on)} of only {joined:,} of {rows:,} rows, so the other "
                "rows lack its columns. Check that both tables write the key alike."
            )
    if blank := [name for name in workflow.chains if not counters[name, "present"]]:
        yield f"no row has a value for {listing(blank)}."
    if rounded := [name for name in workflow.chains if counters[name, "rounded"]]:
        yield (
            f"{listing(rounded)} has ids such as 1.23457E+11. A spreadsheet or a float has rounded them, so "
            "different ids have become one. Export the column again, as text."
        )
    for name in workflow.input_columns:
        if counters[name, "day numbers"] and not counters[name, "other times"]:
            yield (
                f"the times in {name} are read as seconds of 1 January 1970. If they are a spreadsheet's "
                "day numbers, export them again, written like 2024-05-31 18:30."
            )
    for name, chain in workflow.chains.items():
        is_unsplit = counters[name, "present"] >= _MIN_VALUES_TO_WARN and not counters[name, "split"]
        if is_unsplit and chain and isinstance(chain[0], Split):
            yield (
                f"the list separator {chain[0].separator!r} never occurs in {name}, so each of its lists has "
                "one item. If they have more, name their separator with --list_separator or in Split."
            )
    grouped = [
        name
        for name in workflow.outputs
        if counters[name, "point"] and counters[name, "whole"] and not counters[name, "ungrouped"]
    ]
    if grouped and workflow.decimal == "auto":
        yield (
            f"in {listing(grouped)}, a point is read as a decimal point, though it is always followed by "
            "three digits. If it separates thousands, pass --decimal comma."
        )
