"""Makes a workflow from a label's name: each other column's role follows from its name and all its values."""

import re
from collections.abc import Sequence
from typing import Literal

from ctrforge.errors import DataError, SettingsError
from ctrforge.log import log
from preprocess.execution.profiles import LIST_SEPARATORS, Profile, profile_block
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
_ID_WORDS = re.compile(
    r"(\w{3,}|ad|u|g?uu?)?ids?|key|\w*code|hash(ed)?|zip|sku|advertiser|publisher|site|app|"
    r"user|item|store|shop|product|customer|campaign|category|type|class|brand|country|city|region|channel"
)
_QUANTITY_WORDS = re.compile(
    r"n|num|count|cnt|total|sum|amount|price|cost|revenue|age|years|days|hours|weeks|seconds|duration|distance|"
    r"size|length|weight|score|time|timestamp|ts|income|impressions|clicks|views|visits|per"
)
_FEW_VALUES = 32
_ENOUGH_ROWS = 200
# A value seen once shares the id of unseen values, which is thereby trained.
_FREQ_THRESHOLD = 2


def infer_workflow(settings: PreprocessSettings, sources: Sequence[Source], workers: Workers) -> Workflow:
    labels, skips = list(settings.label), settings.on_bad_rows == "skip"
    search = ReadOptions(labels, (), settings.names, one_character(settings.separator), skips)
    found = column_names(sources, search)

    def spelled(names: Sequence[str]) -> list[str]:
        return [found[position].strip() for position in find_columns(found, names, sources[0].name)]

    given: dict[str, Role] = {}
    labels, keep = spelled(labels), spelled(settings.keep_columns)
    for role in ("categorical", "continuous", "multi_hot", "drop"):
        for name in spelled(getattr(settings, role)):
            if name in (*given, *labels, *keep):
                raise SettingsError(f"column {name!r} is given two roles. Name it once.")
            given[name] = role
    for name in spelled([settings.split_by] if settings.split_by else []):
        given.setdefault(name, "drop")
    features = [name.strip() for name in found if name.strip() not in ("", *labels, *keep)]
    read = [name for name in features if given.get(name) != "drop"]

    profiles = {name: Profile() for name in read}
    reading = ReadOptions([*read, *labels], (), search.names, search.separator, skips)
    for summary in RawDataset(sources, BlockParser(reading), workers).map(
        profile_block, settings.decimal or "auto"
    ):
        for name, profile in profiles.items():
            profile.add(summary[name])
    chosen = {
        name: (given[name], "as given") if name in given else _role(name, profiles[name]) for name in features
    }
    log.info(aligned([("column", "role", "because it has"), *((name, *why) for name, why in chosen.items())]))
    chains = [
        (name, _chain(role, profiles[name], settings)) for name, (role, _) in chosen.items() if role != "drop"
    ]
    if not chains:
        raise DataError(
            f"{sources[0].name} has no column to learn from. Give one a role, as with --categorical."
        )
    return Workflow(Columns(tuple(chains)), label=labels, positive=settings.positive or None, keep=keep)


def _role(name: str, profile: Profile) -> tuple[Role, str]:
    words = re.split(r"[\W_\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word for word in words if word]
    distinct, is_text = profile.distinct, profile.share("text") > 0.01
    is_unique = profile.present >= _ENOUGH_ROWS and distinct > 0.93 * profile.present
    if not profile.present or profile.share("nested") > 0.5:
        return "drop", "vectors, structures or bytes" if profile.present else "no values"
    if profile.share("list") > 0.5 or profile.share("|") > 0.02:
        return "multi_hot", "lists"
    # Text among such numbers is then refused by its line, instead of turning them all into categories.
    if profile.share("fraction") > (0.5 if is_text else 0) and profile.share("text") < 0.1:
        return "continuous", "fractions"
    is_id = bool(words and _ID_WORDS.fullmatch(words[-1])) and not {"n", "num", "per"} & set(words[:-1])
    is_numeric = profile.share("text") - profile.share("amount") < 0.1
    if is_numeric and not is_id and distinct > _FEW_VALUES and any(map(_QUANTITY_WORDS.fullmatch, words)):
        return "continuous", "the name of a quantity"
    span, largest = profile.high - profile.low + 1, max(-profile.low, profile.high)
    if is_unique and (is_text or is_id or distinct > 0.8 * span or largest > 2**31):
        return "drop", "another value in nearly every row"
    reasons = {
        f"text in {profile.share('text'):.0%} of its values": is_text,
        "the name of an id": is_id,
        "leading zeros": profile.share("leading zero") > 0,
        "few values": distinct <= _FEW_VALUES,
        "huge whole numbers": largest > 2**24 and not is_unique,
        "consecutive whole numbers": distinct > max(0.8 * span, 150) and not _is_skewed(profile),
    }
    reason = next((reason for reason, holds in reasons.items() if holds), None)
    return ("categorical", reason) if reason else ("continuous", "scattered whole numbers")


def _is_skewed(profile: Profile) -> bool:
    scale = profile.moments.scale()
    return profile.low >= -10 and profile.high > 100 and profile.high - scale.mean > 6 * scale.std


def _chain(role: Role, profile: Profile, settings: PreprocessSettings) -> tuple[Operator, ...]:
    if role == "continuous":
        return *((Clip(min_value=0), LogOp()) if _is_skewed(profile) else ()), Normalize(), FillMissing()
    separator = settings.list_separator or next((s for s in LIST_SEPARATORS if profile.share(s)), "|")
    is_list = role == "multi_hot" or profile.share("list") > 0.5
    return *([Split(separator)] if is_list else []), Categorify(freq_threshold=_FREQ_THRESHOLD)
