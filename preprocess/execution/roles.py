"""Infers a workflow for --label: each column's role follows from its name and its training values."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ctrforge.errors import DataError, SettingsError, listing
from ctrforge.log import log
from preprocess.execution.leaks import LeakFinder
from preprocess.execution.profiles import MAX_FIELDS, ColumnProfile, Profiler
from preprocess.execution.raw_dataset import BlockParser, RawDataset
from preprocess.execution.role_rules import (
    FLAGGED_ROLES,
    Role,
    evident_list_separator,
    features_for,
    holds_times,
    infer_role,
)
from preprocess.execution.summary import aligned
from preprocess.execution.workers import Workers
from preprocess.readers.block import ReadOptions, matches, rejoin_names, spelled
from preprocess.readers.headers import column_names, first_header, folder_columns
from preprocess.readers.sources import Source
from preprocess.settings import PreprocessSettings
from preprocess.workflow.columns import Columns, Feature
from preprocess.workflow.definition import Workflow, parse_separator
from preprocess.workflow.derived import DatePart
from preprocess.workflow.operators import Split
from preprocess.workflow.side_table import SideTable

_ITEM_ROLE = "categorical", "the ids of a --sequence"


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
    settings: PreprocessSettings,
    sources: Sequence[Source],
    valid: Sequence[Source],
    tables: Sequence[SideTable],
    workers: Workers,
    sequences: Mapping[str, str],
) -> Workflow:
    """Profiles the training data in one pass, logs each column's role, and returns a workflow for them.

    Roles that the settings give take precedence over inferred ones. The columns of `tables` get roles too.
    `sequences` has each history's column of items. A history is returned as a multi-hot feature.
    """
    options = label_options(settings)
    own = column_names(sources, options)
    # Any folder's key can be named in a flag, but only some become features by themselves.
    keys = [key for key in sources[0].folder_values if not matches(own, key)]
    joined = [name for side in tables for name in side.table.column_names]
    header = [name.strip() for name in (*own, *keys, *joined)]

    def as_in_header(names: Sequence[str]) -> list[str]:
        return [spelled(name, header, sources[0].name) for name in rejoin_names(names, header)]

    labels = as_in_header(settings.label)
    keep = as_in_header(settings.keep_columns)
    weight = as_in_header([settings.weight])[0] if settings.weight else None
    not_features = {*labels, *keep, weight}
    # Each column's role and the reason for it, where that doesn't depend on its values.
    given: dict[str, tuple[Any, str]] = {}
    for flag in FLAGGED_ROLES:
        for name in as_in_header(getattr(settings, flag)):
            if name in (*given, *not_features):
                raise SettingsError(f"column {name!r} is given two roles. Name it once.")
            given[name] = flag, "that role in the flags"
    _add_sequence_roles(given, sequences, not_features)
    split_columns = set(as_in_header([settings.split_by] if settings.split_by else [])) - set(given)
    for name, reason in _unusable_columns(header, keys, sources, valid, options).items():
        given.setdefault(name, ("drop", reason))
    columns = [name for name in header if name not in ("", *not_features)]
    dropped = {name for name, (role, _) in given.items() if role == "drop"}

    profiles = {name: ColumnProfile() for name in columns if name not in dropped}
    leaks = LeakFinder()
    needed = dict.fromkeys([*profiles, *labels, *(name for side in tables for name in side.on)])
    options = replace(options, columns=[name for name in needed if name not in joined], has_only_labels=False)
    profiler = Profiler(list(profiles), labels, tables, settings.decimal or "auto", settings.list_separator)
    dataset = RawDataset(sources, BlockParser(options), workers)
    for block_profiles, sample in dataset.map(Profiler.profile, profiler):
        leaks.add(sample)
        for name, profile in profiles.items():
            profile.add(block_profiles[name])
    profiles = {name: profiles.get(name, ColumnProfile()) for name in columns}
    profiles = dict(_with_fields(profiles, given, header))
    if unknown := [name for name in given if name not in (*profiles, *header)]:
        raise DataError(
            f"{sources[0].name} has no column {unknown[0]!r}; it has {listing(profiles)}.", "Check the name."
        )

    for name in split_columns & profiles.keys():
        if not holds_times(name, profiles[name]):
            given[name] = "drop", "the values that --split_by orders the rows by"
    for name in sequences.values():
        if given[name] == _ITEM_ROLE and evident_list_separator(profiles[name], settings):
            given[name] = "multi_hot", _ITEM_ROLE[1]
    candidates = [name for name in profiles if name not in not_features]
    roles = _choose_roles(candidates, profiles, given, settings, tables, dataset.name)
    folded_header = {name.casefold() for name in header}
    features = [
        each
        for name, role in roles.items()
        for each in features_for(name, role, profiles[name], settings, name in sequences.values())
        # A column that has the name of a vector's item takes that item's place.
        if each.inputs == (name,) or each.inputs[0].casefold() not in folded_header
    ]
    _check_features(features, settings, sources[0].name)

    declared = Columns(tuple(_with_free_names(features, [*header, *labels])), tuple(tables))
    workflow = Workflow(
        declared,
        label=labels,
        regression_labels=as_in_header(settings.regression_labels),
        positive=settings.positive or None,
        keep=keep,
        weight=weight,
    )
    workflow.optional_columns = tuple(name for name in split_columns if name in workflow.input_columns)
    if not settings.regression:
        used = [name for name, role in roles.items() if role != "drop"]
        binary = {
            name: value for name, value in workflow.positives.items() if name not in workflow.quantities
        }
        for warning in leaks.warnings(used, binary):
            log.warning(warning)
    return workflow


def _add_sequence_roles(
    given: dict[str, tuple[Any, str]], sequences: Mapping[str, str], not_features: Collection[str | None]
) -> None:
    """Adds the roles of the histories and their items to `given`, and refuses a role that conflicts."""
    for name in sequences:
        if name in not_features or given.get(name, ("multi_hot",))[0] != "multi_hot":
            raise SettingsError(f"column {name!r} is given two roles. Name it only in --sequence.")
        given[name] = "sequence", "that role in the flags"
    for history, name in sequences.items():
        role, _ = given.setdefault(name, _ITEM_ROLE)
        if name in not_features or role not in ("categorical", "multi_hot", "sequence"):
            raise SettingsError(
                f"--sequence gives {history!r} the ids of {name!r}, which must therefore be categorical.",
                f"Take {name!r} out of the other flags.",
            )


def _choose_roles(
    columns: Sequence[str],
    profiles: Mapping[str, ColumnProfile],
    given: Mapping[str, tuple[Role, str]],
    settings: PreprocessSettings,
    tables: Sequence[SideTable],
    source: str,
) -> dict[str, Role]:
    """Infers the role of each of `columns` that has none in `given`, and logs each role and its reason."""
    # Each table may write its numbers in its own way, so a column is compared with its own table's only.
    table_of = {name: side.name for side in tables for name in profiles if side.provides(name)}
    by_table: dict[str, dict[str, ColumnProfile]] = {}
    for name, profile in profiles.items():
        by_table.setdefault(table_of.setdefault(name, source), {})[name] = profile
    roles = {}
    lines = [("column", "role", "because it has")]
    for name in columns:
        table = table_of[name]
        roles[name], reason = given.get(name) or infer_role(name, by_table[table], settings, table)
        lines.append((name, roles[name], reason))
    log.info(aligned(lines))
    for name, role in roles.items():
        if name not in given and role != "time" and profiles[name].fraction_of("any date") > 0.5:
            log.warning(
                f"column {name!r} holds dates, but not all its values are written like 2024-05-31 18:30, so "
                "it gives no hour or weekday. Correct them, or give DatePart their format in a workflow."
            )
    return roles


def _with_fields(
    profiles: Mapping[str, ColumnProfile], whole: Collection[str], header: Sequence[str]
) -> Iterator[tuple[str, ColumnProfile]]:
    """Replaces each column that holds only records with its fields, unless it is among `whole`.

    A column of `header` that has the name of a field takes that field's place.
    """
    for name, profile in profiles.items():
        has_only_records = profile.kinds.get("record") == profile.present
        if has_only_records and 0 < len(profile.fields) <= MAX_FIELDS and name not in whole:
            fields = {f"{name}.{key}": own for key, own in profile.fields.items()}
            fields = {path: own for path, own in fields.items() if not matches(header, path)}
            yield from _with_fields(fields, whole, header)
        else:
            yield name, profile


def _with_free_names(features: Iterable[Feature], columns: Collection[str]) -> Iterator[Feature]:
    """Appends underscores to the name of each derived feature, such as `time_hour`, that a column has too."""
    for feature in features:
        while feature.name in columns and feature.name not in feature.inputs:
            feature = replace(feature, name=f"{feature.name}_")
        yield feature


def _check_features(features: Sequence[Feature], settings: PreprocessSettings, source: str) -> None:
    """Refuses a table without features, and warns of flags that have had no effect."""
    if not features:
        raise DataError(f"{source} has no column to learn from. Give a column a role, as with --categorical.")
    first_operators = [feature.chain[0] for feature in features]
    if (separator := settings.list_separator) and not any(isinstance(op, Split) for op in first_operators):
        log.warning(f"--list_separator {separator!r} occurs in no column, so no column is split into lists.")
    has_hours = any(isinstance(op, DatePart) and op.part == "hour" for op in first_operators)
    if settings.time_zone and not has_hours:
        log.warning("--time_zone has no effect, because no column holds times of day. Name one with --time.")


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
