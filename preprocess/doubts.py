"""Signs that valid rows may not mean what their owner thinks."""

from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.schema import Schema
from ctrforge.errors import listing
from preprocess.statistics import FIRST_ID

# Fewer rows may all be rare by chance.
_ENOUGH_ROWS = 100
_GROUPED_BY_POINTS = r"^-?(0|[1-9]\d{0,2}(\.\d{3})?)$"


class Doubts:
    """Each doubt is held until a block dispels it, so clean data costs one look at its first block."""

    def __init__(self, schema: Schema) -> None:
        self._blank = [*(slot.name for slot in schema.slots), *schema.dense]
        self._unseen = [slot.name for slot in schema.slots if slot.size > FIRST_ID]
        self._rows = 0
        # For each column that could be whole numbers written like 1.234: with a point, without, or both.
        self._has_point: dict[str, set[bool]] = {name: set() for name in schema.dense}

    def observe(self, raw: pa.Table, features: Mapping[str, pa.Array]) -> None:
        self._blank = [name for name in self._blank if raw[name].null_count == len(raw)]
        self._unseen = [name for name in self._unseen if pc.max(features[name]).as_py() < FIRST_ID]
        self._rows += len(raw)
        for name in list(self._has_point):
            words = pc.unique(raw[name]).drop_null() if pa.types.is_large_string(raw[name].type) else None
            if words is None or pc.all(pc.match_substring_regex(words, _GROUPED_BY_POINTS)).as_py() is False:
                del self._has_point[name]
            else:
                self._has_point[name].update(pc.unique(pc.match_substring(words, ".")).to_pylist())

    def __iter__(self) -> Iterator[str]:
        if self._blank:
            yield f"no row has a value for {listing(self._blank)}."
        if (
            unseen := [name for name in self._unseen if name not in self._blank]
        ) and self._rows >= _ENOUGH_ROWS:
            yield f"no value of {listing(unseen)} has an id from training. Is it written as it was then?"
        if grouped := [name for name, kinds in self._has_point.items() if len(kinds) == 2]:
            yield (
                f"in {listing(grouped)}, a point is read as a decimal point, though it is always followed by "
                "three digits. If it separates thousands, remove it."
            )
