"""The rules that give a column its role from its name and profile, and the features that each role makes."""

import re
import shlex
from collections.abc import Mapping
from typing import Literal

import numpy as np

from ctrforge.errors import DataError
from preprocess.execution.profiles import COMPACT_HOUR_FORMAT, LIST_SEPARATORS, MAX_FIELDS, ColumnProfile
from preprocess.readers.calendar import unix_seconds
from preprocess.settings import PreprocessSettings
from preprocess.workflow.columns import Columns, Feature
from preprocess.workflow.derived import DatePart, Rename
from preprocess.workflow.operators import Categorify, Clip, FillMissing, LogOp, Normalize, Split

FLAGGED_ROLES = ("categorical", "continuous", "multi_hot", "time", "drop")
Role = Literal[
    "categorical", "continuous", "continuous and categorical", "multi_hot", "sequence", "time", "drop"
]
# Words in a column's name that suggest an id or a category, and words that suggest a quantity.
_ID_WORDS = re.compile(
    r"(\w{3,}|ad|u|g?uu?)?ids?|key|\w*code|hash(ed)?|zip|sku|advertiser|publisher|site|app|"
    r"user|item|store|shop|product|customer|campaign|category|type|class|brand|country|city|region|channel"
)
_QUANTITY_WORDS = re.compile(
    r"n|num|count|cnt|total|sum|amount|price|cost|revenue|age|years|days|hours|weeks|seconds|duration|distance|"
    r"size|length|weight|score|time|timestamp|ts|income|impressions|clicks|views|visits|per"
)
_TIME_WORDS = {"time", "timestamp", "datetime", "ts", "date", "dt", "ds", "day", "epoch", "at"}
# The names that pandas and R give to an index when they write it as a column.
_INDEX_NAMES = re.compile(r"unnamed: \d+(\.\d+)?|\.\.\.\d+|level_0")
_ROW_NUMBER_NAMES = re.compile(r"index|idx|id|x|no|row|row[ _]?(id|no|nr|num|number|index)")
# The Unix times of 1995 and 2100.
_PLAUSIBLE_SECONDS = (7.9e8, 4.1e9)
_MAX_VECTOR_LENGTH = 2048
_MIN_ROWS_FOR_INDEX = 20
_LOW_CARDINALITY = 32
_MIN_ROWS_FOR_UNIQUE = 200
# Values that seldom repeat could not train embeddings.
_MAX_DISTINCT_FOR_CODES = 0.7
_MIN_LONGER_LISTS = 10
_MIN_LIST_FRACTION = 0.02
# Values seen only once share the id of unseen values, so that the embedding of that id gets trained.
_FREQ_THRESHOLD = 2


def infer_role(
    name: str, profiles: Mapping[str, ColumnProfile], settings: PreprocessSettings, source: str
) -> tuple[Role, str]:
    """Chooses the role of column `name`, and returns it with the reason to show to the user."""
    profile = profiles[name]
    if separator := evident_list_separator(profile, settings):
        return "multi_hot", f"lists separated by {separator!r}"
    if holds_times(name, profile):
        return "time", "times" if _has_hours(name, profile) else "dates"
    if _is_index(name, profile):
        return "drop", "row numbers"
    role, reason = _role_by_values(name, profile)
    if role.startswith("continuous") and settings.decimal in (None, "auto"):
        _check_commas_are_decimal(name, profiles, source)
    return role, reason


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[\W_\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) if word]


def holds_times(name: str, profile: ColumnProfile) -> bool:
    """Whether all of a column's values are times. Numbers count only under a name that suggests a time."""
    if profile.fraction_of("iso time") == 1 or _holds_compact_hours(name, profile):
        return True
    if not _TIME_WORDS & set(_words(name)[-2:]) or profile.fraction_of("text") or not profile.present:
        return False
    low, high = unix_seconds(np.array([profile.low, profile.high]))
    is_unix = _PLAUSIBLE_SECONDS[0] < low <= high < _PLAUSIBLE_SECONDS[1] and profile.high < 6 * profile.low
    return bool(is_unix and _words(name)[-1] != "id") or profile.fraction_of("compact date") == 1


def _holds_compact_hours(name: str, profile: ColumnProfile) -> bool:
    return "hour" in _words(name) and profile.fraction_of("compact hour") == 1


def _has_hours(name: str, profile: ColumnProfile) -> bool:
    """Whether a column of times has more than dates."""
    is_date = 1 in (profile.fraction_of("iso time"), profile.fraction_of("compact date"))
    return not is_date or profile.fraction_of("time of day") > 0 or _holds_compact_hours(name, profile)


def _is_index(name: str, profile: ColumnProfile) -> bool:
    if _INDEX_NAMES.fullmatch(name.lower()) and not profile.fraction_of("text"):
        return True
    is_counting = profile.present >= _MIN_ROWS_FOR_INDEX and profile.distinct > 0.93 * profile.present
    is_whole = not (profile.fraction_of("text") or profile.fraction_of("fraction"))
    return is_counting and is_whole and bool(_ROW_NUMBER_NAMES.fullmatch(name.lower()))


def _vector_length(profile: ColumnProfile) -> int | None:
    """The length that all of a column's lists of numbers have, or None if they are not such vectors."""
    length = max(profile.lengths, default=0)
    return length if len(profile.lengths) == 1 and length <= _MAX_VECTOR_LENGTH else None


def evident_list_separator(profile: ColumnProfile, settings: PreprocessSettings) -> str | None:
    """The separator of the lists that a column of text evidently holds, or None if it holds none."""
    if profile.fraction_of("list") > 0.5 or profile.fraction_of("nested") > 0.5:
        return None
    # With --multi_hot, the separator is meant for the columns that it names.
    given = None if settings.multi_hot else settings.list_separator
    if given and profile.fraction_of(f"text with {given}") > _MIN_LIST_FRACTION:
        return given
    if profile.fraction_of("has |") > _MIN_LIST_FRACTION:
        return "|"
    for separator in LIST_SEPARATORS:
        lists = profile.fraction_of(f"list by {separator}")
        if separator == "," and profile.kinds.get("list by ,", 0) >= _MIN_LONGER_LISTS:
            lists += profile.fraction_of("comma pair")  # beside values such as 8,32,5, these are no numbers
        if lists > max(_MIN_LIST_FRACTION, profile.fraction_of(f"text with {separator}") / 2):
            return separator
    return None


def _check_commas_are_decimal(name: str, profiles: Mapping[str, ColumnProfile], source: str) -> None:
    """Refuses a column of values such as `8,32`, if there is a sign that they are lists of two ids."""
    profile = profiles[name]
    holds_numbers = profile.fraction_of("zero after comma") or profile.fraction_of("decimal point")
    if holds_numbers or not profile.comma_example:
        return
    signs = (
        profile.fraction_of("list by ,"),
        any(other.fraction_of("decimal point") for other in profiles.values()),
        # A program that writes 51 for 51,00 would also write 8,3 for 8,30.
        profile.fraction_of("bare integer") and profile.fraction_of("zero at end"),
    )
    if any(signs):
        raise DataError(
            f"{source}, column {name!r}: {profile.comma_example!r} may be a list or a number with a decimal "
            "comma.",
            f"Pass --multi_hot {shlex.quote(name)} for lists, or --decimal comma for numbers.",
        )


def _role_by_values(name: str, profile: ColumnProfile) -> tuple[Role, str]:
    words = _words(name)
    distinct = profile.distinct
    is_text = profile.fraction_of("text") > 0.01
    is_unique = profile.present >= _MIN_ROWS_FOR_UNIQUE and distinct > 0.93 * profile.present
    if not profile.present:
        return "drop", "no values"
    if profile.fraction_of("nested") > 0.5:
        if length := _vector_length(profile):
            if profile.fraction_of("vector") < 1:
                return "drop", "vectors beside other text, or with infinite items"
            return "continuous", f"vectors of {length} numbers"
        if len(profile.fields) > MAX_FIELDS:
            return "drop", f"records with over {MAX_FIELDS} different fields"
        if profile.fraction_of("record"):
            return "drop", "records beside other values" if profile.fields else "empty records"
        return "drop", "vectors of different lengths, lists of structures, or bytes"
    if profile.fraction_of("list") > 0.5:
        return "multi_hot", "lists"
    # A little text among fractions is refused later, with its line. It must not make the column categorical.
    if profile.fraction_of("fraction") > (0.5 if is_text else 0) and profile.fraction_of("text") < 0.1:
        return "continuous", "fractions"
    is_id = bool(words and _ID_WORDS.fullmatch(words[-1])) and not {"n", "num", "per"} & set(words[:-1])
    is_numeric = profile.fraction_of("text") - profile.fraction_of("amount") < 0.1
    is_quantity = not is_id and any(map(_QUANTITY_WORDS.fullmatch, words))
    if is_numeric and is_quantity and distinct > _LOW_CARDINALITY:
        return "continuous", "the name of a quantity"
    span = profile.high - profile.low + 1
    largest = max(-profile.low, profile.high)
    if is_unique and (is_text or is_id or distinct > 0.8 * span or largest > 2**31):
        return "drop", "another value in nearly every row"
    reasons = {
        f"text in {profile.fraction_of('text'):.0%} of its values": is_text,
        "the name of an id": is_id,
        "leading zeros": profile.fraction_of("leading zero") > 0,
        "few values": distinct <= _LOW_CARDINALITY,
        "huge whole numbers": largest > 2**24 and not is_unique,
        "consecutive whole numbers": distinct > max(0.8 * span, 150) and not _is_skewed(profile),
    }
    reason = next((reason for reason, holds in reasons.items() if holds), None)
    if reason:
        return "categorical", reason
    if distinct < _MAX_DISTINCT_FOR_CODES * profile.present:
        return "continuous and categorical", "whole numbers that may be quantities or codes"
    return "continuous", "scattered whole numbers"


def _is_skewed(profile: ColumnProfile) -> bool:
    """Whether the numbers look like counts with a long right tail, which a logarithm would suit."""
    moments = profile.moments
    return profile.low >= -10 and profile.high > 100 and profile.high - moments.mean > 6 * moments.std


def features_for(
    name: str, role: Role, profile: ColumnProfile, settings: PreprocessSettings, is_item: bool
) -> list[Feature]:
    """The features that a column with this role and profile makes. `is_item` if a sequence gets its ids."""
    # A click puts a rare item into later histories. With a threshold, only items without a click would be
    # left without an id, and a model would learn that new items are never clicked.
    categorify = Categorify(freq_threshold=1 if is_item else _FREQ_THRESHOLD)
    features = Columns(())
    if role == "time":
        format = COMPACT_HOUR_FORMAT if _holds_compact_hours(name, profile) else None
        # Dates get no zone: a DataFrame holds them as midnights, which a zone would move to the day before.
        zone = "UTC"
        if _has_hours(name, profile):
            zone = settings.time_zone or zone
            features += name >> DatePart("hour", zone, format) >> Categorify()
        features += name >> DatePart("weekday", zone, format) >> Categorify()
    elif role.startswith("continuous"):
        length = _vector_length(profile)
        columns = Columns.named([f"{name}[{position}]" for position in range(length)] if length else name)
        if _is_skewed(profile):
            columns = columns >> Clip(min_value=0) >> LogOp()
        features = columns >> Normalize() >> FillMissing()
        if role != "continuous":
            features += name >> categorify >> Rename(postfix="_code")
    elif role == "sequence" and profile.fraction_of("list") > 0.5:  # a list's commas separate no plain text
        features = name >> Split(settings.list_separator or "|") >> categorify
    elif role in ("multi_hot", "sequence") or (role == "categorical" and profile.fraction_of("list") > 0.5):
        occurring = (separator for separator in LIST_SEPARATORS if profile.fraction_of(f"has {separator}"))
        detected = evident_list_separator(profile, settings) or next(occurring, "|")
        features = name >> Split(settings.list_separator or detected) >> categorify
    elif role == "categorical":
        features = name >> categorify
    return list(features.features)
