"""Infers a workflow for --label: each column's role follows from its name and its training values."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, get_args

from ctrforge.errors import DataError, SettingsError
from ctrforge.log import log
from preprocess.execution.profiles import LIST_SEPARATORS, ColumnProfile, profile_block
from preprocess.execution.raw_dataset import BlockParser, RawDataset
from preprocess.execution.summary import aligned
from preprocess.execution.workers import Workers
from preprocess.readers.block import ReadOptions, find_columns
from preprocess.readers.sources import Source, column_names
from preprocess.settings import PreprocessSettings
from preprocess.workflow.definition import Workflow, one_character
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
# Values seen only once share the id of unseen values, so that the embedding of that id gets trained.
_FREQ_THRESHOLD = 2


def infer_workflow(settings: PreprocessSettings, sources: Sequence[Source], workers: Workers) -> Workflow:
    """Profiles the training data in one pass, logs each column's role, and returns a workflow for them.

    Roles that the settings give take precedence over inferred ones.
    """
    skips_bad_rows = settings.on_bad_rows == "skip"
    options = ReadOptions(
        list(settings.label), (), settings.names, one_character(settings.separator), skips_bad_rows
    )
    header = column_names(sources, options)

    def as_in_header(names: Sequence[str]) -> list[str]:
        return [header[position].strip() for position in find_columns(header, names, sources[0].name)]

    labels = as_in_header(settings.label)
    keep = as_in_header(settings.keep_columns)
    weight = as_in_header([settings.weight])[0] if settings.weight else None
    given: dict[str, Role] = {}
    for role in get_args(Role):
        for name in as_in_header(getattr(settings, role)):
            if name in (*given, *labels, *keep, weight):
                raise SettingsError(f"column {name!r} is given two roles. Name it once.")
            given[name] = role
    reasons = dict.fromkeys(given, "that role in the flags")
    if settings.split_by and (split_column := as_in_header([settings.split_by])[0]) not in given:
        given[split_column] = "drop"
        reasons[split_column] = "the values that --split_by orders the rows by"
    features = [name.strip() for name in header if name.strip() not in ("", *labels, *keep, weight)]

    profiles = {name: ColumnProfile() for name in features if given.get(name) != "drop"}
    dataset = RawDataset(sources, BlockParser(replace(options, columns=[*profiles, *labels])), workers)
    for block_profiles in dataset.map(profile_block, settings.decimal or "auto"):
        for name, profile in profiles.items():
            profile.add(block_profiles[name])

    report = [("column", "role", "because it has")]
    chains = []
    for name in features:
        role, reason = (given[name], reasons[name]) if name in given else _infer_role(name, profiles[name])
        report.append((name, role, reason))
        if role != "drop":
            chains.append((name, _operators_for(role, profiles[name], settings)))
    log.info(aligned(report))
    if not chains:
        raise DataError(
            f"{sources[0].name} has no column to learn from. Give a column a role, as with --categorical."
        )
    return Workflow(
        Columns(tuple(chains)), label=labels, positive=settings.positive or None, keep=keep, weight=weight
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
    if profile.fraction_of("list") > 0.5 or profile.fraction_of("|") > 0.02:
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
        detected = next((separator for separator in LIST_SEPARATORS if profile.fraction_of(separator)), "|")
        return Split(settings.list_separator or detected), categorify
    return (categorify,)
