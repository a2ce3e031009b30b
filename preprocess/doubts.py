"""Signs that valid rows may not mean what their owner thinks."""

from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.schema import Schema
from ctrforge.errors import listing
from preprocess.statistics import FIRST_ID

_GROUPED_BY_POINTS = r"^-?(0|[1-9]\d{0,2}(\.\d{3})?)$"


class Doubts:
    """Each doubt is held until a block dispels it, so clean data costs one look at its first block."""

    def __init__(self, schema: Schema) -> None:
        self._blank = [*(slot.name for slot in schema.slots), *schema.dense]
        self._with_vocabulary = [slot.name for slot in schema.slots if slot.size > FIRST_ID]
        self._all_unseen = bool(self._with_vocabulary)
        # For each column that could be whole numbers written like 1.234: with a point, without, or both.
        self._has_point: dict[str, set[bool]] = {name: set() for name in schema.dense}

    def observe(self, raw: pa.Table, features: Mapping[str, pa.Array]) -> None:
        self._blank = [name for name in self._blank if raw[name].null_count == len(raw)]
        if self._all_unseen:
            self._all_unseen = all(
                pc.max(features[name]).as_py() < FIRST_ID for name in self._with_vocabulary
            )
        for name in list(self._has_point):
            words = pc.unique(raw[name]).drop_null() if pa.types.is_large_string(raw[name].type) else None
            if words is None or pc.all(pc.match_substring_regex(words, _GROUPED_BY_POINTS)).as_py() is False:
                del self._has_point[name]
            else:
                self._has_point[name].update(pc.unique(pc.match_substring(words, ".")).to_pylist())

    def __iter__(self) -> Iterator[str]:
        if self._blank:
            yield f"no row has a value for {listing(self._blank)}."
        if self._all_unseen:
            yield "no categorical value was seen in training. Are these raw rows of the same log?"
        if grouped := [name for name, kinds in self._has_point.items() if len(kinds) == 2]:
            yield (
                f"in {listing(grouped)}, a point is read as a decimal point, though it is always followed by "
                "three digits. If it separates thousands, remove it."
            )
