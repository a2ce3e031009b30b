"""A stretch of raw rows, and the matching of a workflow's columns to a file's."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from ctrforge.data.decode import Origin
from ctrforge.errors import DataError, listing


@dataclass(frozen=True)
class Block:
    table: pa.Table
    origin: Origin


def matches(found: Sequence[str], column: str) -> list[int]:
    """Where the column is. Case and surrounding spaces count only if that is what tells names apart."""
    exact = [position for position, name in enumerate(found) if name == column]
    return exact or [
        p for p, name in enumerate(found) if name.strip().casefold() == column.strip().casefold()
    ]


def find_columns(found: Sequence[str], columns: Sequence[str], source: str) -> list[int]:
    positions = []
    for column in columns:
        places = matches(found, column)
        if len(places) != 1 or places[0] in positions:
            count = "more than one" if len(places) > 1 else "no"
            raise DataError(
                f"{source} has {count} column {column!r}; its columns are {listing(found)}. "
                "Rename them, or use a workflow that fits."
            )
        positions += places
    return positions
