"""The features and side tables that flags such as --cross and --join add to a workflow."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ctrforge.errors import SettingsError, listing, suggestion
from preprocess.readers.block import matches, rejoin_names, root_of
from preprocess.settings import FEATURE_FLAGS, PreprocessSettings
from preprocess.workflow.columns import Columns, Feature
from preprocess.workflow.definition import Workflow
from preprocess.workflow.derived import Rename
from preprocess.workflow.encoders import JoinGroupby, TargetEncoding
from preprocess.workflow.operators import Categorify, LogOp, Normalize, QuantileBuckets, Split
from preprocess.workflow.sequences import SequenceOf
from preprocess.workflow.side_table import SideTable

_FOLDS = 10


def with_flagged_features(
    workflow: Workflow, settings: PreprocessSettings, header: Sequence[str], tables: Sequence[SideTable]
) -> Workflow:
    """The workflow with the features that the flags ask for, and with the side tables of --join.

    `header` has the columns of the log.
    """
    all_tables = (*(side for side in workflow.tables if side.index not in [t.index for t in tables]), *tables)
    known = [
        *header,
        *(name for side in all_tables for name in side.table.column_names),
        *workflow.date_parts,
        *workflow.input_columns,
    ]
    known = list(dict.fromkeys(known))
    groups = {
        flag: _groups(flag, getattr(settings, flag), known) for flag in FEATURE_FLAGS if flag != "sequence"
    }
    features = groups["cross"] >> Categorify(freq_threshold=2, encode_type="combo")
    features += groups["quantile_buckets"] >> QuantileBuckets() >> Rename(postfix="_bucket")
    features += groups["count_encoding"] >> JoinGroupby(leave_one_out=True) >> LogOp() >> Normalize()
    for label in workflow.labels:
        features += groups["target_encoding"] >> TargetEncoding(label, _FOLDS, settings.seed) >> Normalize()
    added = _with_free_names(features.features, workflow.outputs)
    own = _with_sequences(workflow, settings, list(dict.fromkeys([*known, *workflow.chains])))
    changed = workflow.with_changes(features=Columns((*own, *added), all_tables))
    for side in tables:
        if side.index not in [used.index for used in changed.tables]:
            raise SettingsError(
                f"--join: no feature uses a column of {side.name}.",
                f"Make a feature of one of {listing(side.table.column_names)}, or leave the table out.",
            )
    return changed


def flagged_sequences(settings: PreprocessSettings, known: Sequence[str]) -> dict[str, str]:
    """For each column that --sequence names as a history, the column whose ids it gets."""
    items: dict[str, str] = {}
    for history, item in _groups("sequence", settings.sequence, known):
        if items.setdefault(history, item) != item:
            raise SettingsError(
                f"--sequence gives {history!r} the ids of both {items[history]!r} and {item!r}. Choose one."
            )
    return items


def _with_sequences(workflow: Workflow, settings: PreprocessSettings, known: Sequence[str]) -> list[Feature]:
    """The workflow's features with those of --sequence, each in the place of any that has its name."""
    features = dict(workflow.features)
    for name, item in flagged_sequences(settings, known).items():
        old = features.get(name, Feature.of(name))
        split = old.chain[0] if old.chain and isinstance(old.chain[0], Split) else Split()
        sequence = SequenceOf(
            item, settings.sequence_length, separator=settings.list_separator or split.separator
        )
        features[name] = Feature(name, old.inputs, (sequence,))
    return list(features.values())


def _with_free_names(features: Iterable[Feature], names: Iterable[str]) -> Iterator[Feature]:
    """Appends underscores to the name of each feature that is among `names`, or that an earlier one has."""
    taken = set(names)
    for feature in features:
        while feature.name in taken:
            feature = replace(feature, name=f"{feature.name}_")
        taken.add(feature.name)
        yield feature


def _groups(flag: str, given: Sequence[str], known: Sequence[str]) -> list[tuple[str, ...]]:
    """The distinct groups of columns that a flag names."""
    groups = []
    for text in rejoin_names(given, known):
        group = tuple(_columns_in(flag, text, known))
        if flag == "cross" and len(group) < 2:
            raise SettingsError(f"--cross can't take {text!r}. Name two or more columns, as in site:device.")
        if flag == "sequence" and (len(group) != 2 or group[0] == group[1]):
            raise SettingsError(
                f"--sequence can't take {text!r}.",
                "Name the column of lists and then the column of items, as in history:item_id.",
            )
        if flag == "quantile_buckets" and len(group) > 1:
            raise SettingsError(f"--quantile_buckets can't take {text!r}. Name single columns.")
        groups.append(group)
    return list(dict.fromkeys(groups))


def _columns_in(flag: str, text: str, known: Sequence[str]) -> Iterator[str]:
    """Divides a flag's value at its colons, and spells the columns as `known` does."""
    pieces = text.split(":")
    while pieces:
        # A column's own name may hold colons, so the longest match wins.
        for length in range(len(pieces), 0, -1):
            if name := _column_named(":".join(pieces[:length]), known):
                yield name
                pieces = pieces[length:]
                break
        else:
            raise SettingsError(
                f"--{flag}: there is no column {pieces[0]!r}.{suggestion(pieces[0], known)}",
                f"Choose from {listing(known)}.",
            )


def _column_named(name: str, known: Sequence[str]) -> str | None:
    """The column, or the field of a column, that has this name. A colon ends the name of a field."""
    if found := matches(known, name):
        return known[found[0]].strip()
    root = root_of(name, known)
    return name if root and ":" not in root[1] else None


def check_columns_of_log(settings: PreprocessSettings, tables: Sequence[SideTable]) -> None:
    """Refuses a side table's column in a flag that takes only the log's own."""
    named = {
        "weight": [settings.weight],
        "split_by": [settings.split_by],
        "keep_columns": settings.keep_columns,
    }
    for flag, names in named.items():
        for name, side in itertools.product(filter(None, names), tables):
            if matches(side.table.column_names, name):
                raise SettingsError(
                    f"--{flag} takes only the log's own columns, and {name!r} comes from {side.name}.",
                    "Add the column to the log.",
                )


def with_newer_tables(workflow: Workflow, tables: Sequence[SideTable]) -> Workflow:
    """A fitted workflow's definition, in which each of `tables` replaces the side table with its key."""
    current = list(workflow.tables)
    for side in tables:
        same_key = [old for old in current if old.on == side.on]
        if not same_key:
            raise SettingsError(
                f"--join: the fitted workflow has no side table with the key {listing(side.on)}.",
                "To add a table, fit a new workflow.",
            )
        old = max(same_key, key=lambda old: sum(map(side.provides, old.table.column_names)))
        if lacking := [name for name in old.table.column_names if not side.provides(name)]:
            raise SettingsError(
                f"--join: {side.name} lacks {listing(lacking)}, which the workflow uses.",
                "Give a table that has the same columns as the earlier one.",
            )
        current[current.index(old)] = side.select(old.table.column_names)
    return workflow.with_changes(features=Columns(workflow.declared.features, tuple(current)))
