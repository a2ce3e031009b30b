"""Infers a workflow for --label: each column's role follows from its name and its training values."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, get_args

from ctrforge.errors import DataError, SettingsError
from ctrforge.log import log
from preprocess.execution.profiles import LIST_SEPARATORS, ColumnProfile, profile_block
from preprocess.execution.raw_dataset import BlockParser, RawDataset
from preprocess.execution.summary import aligned
from preprocess.execution.workers import Workers
from preprocess.readers.block import ReadOptions, find_columns, matches, rejoin_names
from preprocess.readers.headers import column_names, first_header, folder_columns
from preprocess.readers.sources import Source, names_of
from preprocess.settings import PreprocessSettings
from preprocess.workflow.definition import Workflow, parse_separator
from preprocess.workflow.operators import (
    Categorify,
    Clip,
    Columns,
    FillMissing,
    LogOp,
    Normalize,
    Operator,
    Split,
)

Role = Literal["categorical", "continuous", "multi_hot", "drop"]
# Words in a column's name that suggest an id or a category, and words that suggest a quantity.
_ID_WORDS = re.compile(
    r"(\w{3,}|ad|u|g?uu?)?ids?|key|\w*code|hash(ed)?|zip|sku|advertiser|publisher|site|app|"
    r"user|item|store|shop|product|customer|campaign|category|type|class|brand|country|city|region|channel"
)
_QUANTITY_WORDS = re.compile(
    r"n|num|count|cnt|total|sum|amount|price|cost|revenue|age|years|days|hours|weeks|seconds|duration|distance|"
    r"size|length|weight|score|time|timestamp|ts|income|impressions|clicks|views|visits|per"
)
_LOW_CARDINALITY = 32
_MIN_ROWS_FOR_UNIQUE = 200
_MIN_LIST_FRACTION = 0.02
# Values seen only once share the id of unseen values, so that the embedding of that id gets trained.
_FREQ_THRESHOLD = 2


def label_options(settings: PreprocessSettings) -> ReadOptions:
    """The options with which to find the header of raw files, while only their labels are known."""
    return ReadOptions(
        columns=list(settings.label),
        names=settings.names,
        separator=parse_separator(settings.separator),
        skips_bad_rows=settings.on_bad_rows == "skip",
        renames=bool(settings.names),
        has_only_labels=True,
    )


def infer_workflow(
    settings: PreprocessSettings, sources: Sequence[Source], valid: Sequence[Source], workers: Workers
) -> Workflow:
    """Profiles the training data in one pass, logs each column's role, and returns a workflow for them.

    Roles that the settings give take precedence over inferred ones.
    """
    options = label_options(settings)
    own = column_names(sources, options)
    # Any folder's key can be named in a flag, but only some become features by themselves.
    keys = [key for key in sources[0].folder_values if not matches(own, key)]
    header = [*own, *keys]

    def as_in_header(names: Sequence[str]) -> list[str]:
        positions = find_columns(header, rejoin_names(names, header), sources[0].name)
        return [header[position].strip() for position in positions]

    labels = as_in_header(settings.label)
    keep = as_in_header(settings.keep_columns)
    given: dict[str, Role] = {}
    for role in get_args(Role):
        for name in as_in_header(getattr(settings, role)):
            if name in (*given, *labels, *keep):
                raise SettingsError(f"column {name!r} is given two roles. Name it once.")
            given[name] = role
    reasons = dict.fromkeys(given, "that role in the flags")
    if settings.split_by and (split_column := as_in_header([settings.split_by])[0]) not in given:
        given[split_column] = "drop"
        reasons[split_column] = "the values that --split_by orders the rows by"
    for name, reason in _unusable_columns(header, keys, sources, valid, options).items():
        if name not in given:
            given[name] = "drop"
            reasons[name] = reason
    features = [name.strip() for name in header if name.strip() not in ("", *labels, *keep)]

    profiles = {name: ColumnProfile() for name in features if given.get(name) != "drop"}
    options = replace(options, columns=[*profiles, *labels], has_only_labels=False)
    dataset = RawDataset(sources, BlockParser(options), workers)
    for block_profiles in dataset.map(profile_block, (settings.decimal or "auto", settings.list_separator)):
        for name, profile in profiles.items():
            profile.add(block_profiles[name])

    report = [("column", "role", "because it has")]
    chains = []
    for name in features:
        if name in given:
            role, reason = given[name], reasons[name]
        elif separator := _evident_list_separator(profiles[name], settings):
            role, reason = "multi_hot", f"lists separated by {separator!r}"
        else:
            role, reason = _infer_role(name, profiles[name])
            if role == "continuous" and settings.decimal in (None, "auto"):
                _check_commas_are_decimal(name, profiles, names_of(sources))
        report.append((name, role, reason))
        if role != "drop":
            chains.append((name, _operators_for(role, profiles[name], settings)))
    log.info(aligned(report))
    if (separator := settings.list_separator) and not any(isinstance(chain[0], Split) for _, chain in chains):
        log.warning(f"--list_separator {separator!r} occurs in no column, so no column is split into lists.")
    if not chains:
        raise DataError(
            f"{sources[0].name} has no column to learn from. Give a column a role, as with --categorical."
        )
    return Workflow(Columns(tuple(chains)), label=labels, positive=settings.positive or None, keep=keep)


def _unusable_columns(
    header: Sequence[str],
    keys: Sequence[str],
    sources: Sequence[Source],
    valid: Sequence[Source],
    options: ReadOptions,
) -> dict[str, str]:
    """The columns that are no features whatever their values, each with the reason to show to the user.

    `keys` are the columns of `header` that come from the names of folders.
    """
    reasons = {name: "pandas' row index" for name in header if re.fullmatch(r"__index_level_\d+__", name)}
    shared = folder_columns(sources)
    reasons |= {key: "no part in how the files are partitioned" for key in keys if key not in shared}
    if valid and shared:
        source, names = first_header(valid, options)
        lacking = [key for key in keys if key in shared and not matches([*names, *source.folder_values], key)]
        reasons |= dict.fromkeys(lacking, "no values in the validation files")
    return reasons


def _evident_list_separator(profile: ColumnProfile, settings: PreprocessSettings) -> str | None:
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
        if lists > max(_MIN_LIST_FRACTION, profile.fraction_of(f"text with {separator}") / 2):
            return separator
    return None


def _check_commas_are_decimal(name: str, profiles: Mapping[str, ColumnProfile], source: str) -> None:
    """Refuses a column of values such as `8,32`, if there is a sign that they are lists of two ids."""
    profile = profiles[name]
    if (
        not profile.comma_example
        or profile.fraction_of("zero after comma")
        or profile.fraction_of("decimal point")
    ):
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


def _infer_role(name: str, profile: ColumnProfile) -> tuple[Role, str]:
    """Chooses a column's role, and returns it with the reason to show to the user."""
    words = re.split(r"[\W_\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word for word in words if word]
    distinct = profile.distinct
    is_text = profile.fraction_of("text") > 0.01
    is_unique = profile.present >= _MIN_ROWS_FOR_UNIQUE and distinct > 0.93 * profile.present
    if not profile.present or profile.fraction_of("nested") > 0.5:
        return "drop", "vectors, structures or bytes" if profile.present else "no values"
    if profile.fraction_of("list") > 0.5:
        return "multi_hot", "lists"
    # A little text among fractions is refused later, with its line. It must not make the column categorical.
    if profile.fraction_of("fraction") > (0.5 if is_text else 0) and profile.fraction_of("text") < 0.1:
        return "continuous", "fractions"
    is_id = bool(words and _ID_WORDS.fullmatch(words[-1])) and not {"n", "num", "per"} & set(words[:-1])
    is_numeric = profile.fraction_of("text") - profile.fraction_of("amount") < 0.1
    if (
        is_numeric
        and not is_id
        and distinct > _LOW_CARDINALITY
        and any(map(_QUANTITY_WORDS.fullmatch, words))
    ):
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
    return ("categorical", reason) if reason else ("continuous", "scattered whole numbers")


def _is_skewed(profile: ColumnProfile) -> bool:
    """Whether the numbers look like counts with a long right tail, which a logarithm would suit."""
    moments = profile.moments
    return profile.low >= -10 and profile.high > 100 and profile.high - moments.mean > 6 * moments.std


def _operators_for(role: Role, profile: ColumnProfile, settings: PreprocessSettings) -> tuple[Operator, ...]:
    """The default chain of operators for a column with this role and profile."""
    if role == "continuous":
        if _is_skewed(profile):
            return Clip(min_value=0), LogOp(), Normalize(), FillMissing()
        return Normalize(), FillMissing()
    categorify = Categorify(freq_threshold=_FREQ_THRESHOLD)
    if role == "multi_hot" or profile.fraction_of("list") > 0.5:
        occurring = (separator for separator in LIST_SEPARATORS if profile.fraction_of(f"has {separator}"))
        detected = _evident_list_separator(profile, settings) or next(occurring, "|")
        return Split(settings.list_separator or detected), categorify
    return (categorify,)
