"""The features and side tables that flags such as --cross and --join add to a workflow."""

from collections.abc import Sequence

from ctrforge.errors import SettingsError, listing, suggestion
from preprocess.readers.block import matches, rejoin_names, root_of
from preprocess.settings import FEATURE_FLAGS, PreprocessSettings
from preprocess.workflow.columns import Columns
from preprocess.workflow.definition import Workflow
from preprocess.workflow.derived import Rename
from preprocess.workflow.encoders import JoinGroupby, TargetEncoding
from preprocess.workflow.operators import Categorify, LogOp, Normalize, QuantileBuckets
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
    ]
    groups = {flag: _groups(flag, getattr(settings, flag), known) for flag in FEATURE_FLAGS}
    for flag, is_wrong, remedy in (
        ("cross", lambda group: len(group) < 2, "Name two or more columns, as in site:device."),
        ("quantile_buckets", lambda group: len(group) > 1, "Name single columns."),
    ):
        for group in filter(is_wrong, groups[flag]):
            raise SettingsError(f"--{flag} can't take {':'.join(group)!r}.", remedy)
    features = Columns(workflow.declared.features, all_tables)
    features += groups["cross"] >> Categorify(freq_threshold=2, encode_type="combo")
    features += groups["quantile_buckets"] >> QuantileBuckets() >> Rename(postfix="_bucket")
    features += groups["count_encoding"] >> JoinGroupby() >> LogOp() >> Normalize()
    for label in workflow.labels:
        features += groups["target_encoding"] >> TargetEncoding(label, _FOLDS, settings.seed) >> Normalize()
    changed = workflow.with_changes(features=features)
    for side in tables:
        if side.index not in [used.index for used in changed.tables]:
            raise SettingsError(
                f"--join: no feature uses a column of {side.name}.",
                f"Make a feature of one of {listing(side.table.column_names)}, or leave the table out.",
            )
    return changed


def _groups(flag: str, given: Sequence[str], known: Sequence[str]) -> list[list[str]]:
    """Divides each of a flag's values at its colons, and spells the columns as `known` does."""
    groups = []
    for text in rejoin_names(given, known):
        pieces = text.split(":")
        group = []
        while pieces:  # a column's own name may hold colons, so the longest match wins
            names = (":".join(pieces[:length]) for length in range(len(pieces), 0, -1))
            name = next((name for name in names if matches(known, name) or root_of(name, known)), None)
            if name is None:
                raise SettingsError(
                    f"--{flag}: there is no column {pieces[0]!r}.{suggestion(pieces[0], known)}",
                    f"Choose from {listing(known)}.",
                )
            found = matches(known, name)
            group.append(known[found[0]].strip() if found else name)
            pieces = pieces[name.count(":") + 1 :]
        groups.append(group)
    return groups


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
