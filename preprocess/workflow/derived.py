"""Operators that make features under new names: parts of a time, hashed crosses, and renamed copies."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from preprocess.readers.calendar import Part, calendar_part, find_zone
from preprocess.workflow.columns import Columns, Feature, Step
from preprocess.workflow.operators import HashBucket, Operator


@dataclass(frozen=True)
class DatePart(Operator):
    """Takes one part of a time, as a whole number. The feature is named `COLUMN_PART`.

    Use it as `"time" >> DatePart("hour") >> Categorify()`, at the start of a chain. Only the constructor and
    `>>` are public.

    Args:
        part: "minute", "hour", "weekday" (0 is Monday), "day" (of the month), "month" or "year".
        time_zone: The zone on whose clock the part is read, such as "Asia/Shanghai". A time that names no
            zone counts as UTC. A date without a time is the same in every zone.
        format: The layout of the times in `strptime`'s notation, such as "%y%m%d%H". It isn't needed for ISO
            times, dates such as 20240531, or Unix times in seconds, milli-, micro- or nanoseconds.
    """

    reads_text = True
    must_be_first = True

    part: Part
    time_zone: str = "UTC"
    format: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        find_zone(self.time_zone, "DatePart: time_zone")

    def applied_to(self, columns: Columns) -> Columns:
        return columns.with_features(each.then(self, f"{each.name}_{self.part}") for each in columns.features)

    def of(self, times: pa.Array) -> pa.Array:
        """The part of each raw time, or null for a missing time."""
        return calendar_part(times, self.part, self.time_zone, self.format)

    def apply(self, column: pa.Array, statistic: None) -> np.ndarray | pa.Array:
        """Returns the column unchanged, because `feature_input` has already taken the part."""
        return column


@dataclass(frozen=True)
class HashedCross(Step):
    """Hashes the combination of several columns to one id. The feature is named `A_X_B`.

    Use it as `["site", "device"] >> HashedCross(1000)`, or give several groups as a list of lists. Only the
    constructor and `>>` are public.

    Args:
        num_buckets: The number of ids, up to 2**32.
    """

    num_buckets: int

    def applied_to(self, columns: Columns) -> Columns:
        groups = [feature.inputs for feature in columns.features]
        if all(len(group) == 1 for group in groups):
            groups = [tuple(group[0] for group in groups)]
        if any(feature.chain for feature in columns.features) or min(map(len, groups)) < 2:
            raise self._argument_error("give it two or more columns, with no operator before it.")
        hashing = HashBucket(self.num_buckets)
        return columns.with_features(Feature("_X_".join(group), group, (hashing,)) for group in groups)


@dataclass(frozen=True, kw_only=True)
class Rename(Step):
    """Gives features other names, so that one column can make several.

    Use it as `"age" >> Bucketize([18, 65]) >> Rename(postfix="_band")`, anywhere in a chain. Only the
    constructor and `>>` are public.

    Args:
        postfix: The text to append to each name.
        name: The new name, for a single feature.
    """

    postfix: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.postfix) == bool(self.name):
            raise self._argument_error("give either postfix or name.")

    def applied_to(self, columns: Columns) -> Columns:
        if self.name and len(columns.features) > 1:
            raise self._argument_error("several features can't have one name. Give postfix.")
        return columns.with_features(
            replace(feature, name=self.name or f"{feature.name}{self.postfix}")
            for feature in columns.features
        )
