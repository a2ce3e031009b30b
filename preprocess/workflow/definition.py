"""The definition of a workflow before fitting: its features with their operators, and its labels."""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ctrforge.data.schema import task_with
from ctrforge.errors import SettingsError, listing
from ctrforge.settings import converted
from preprocess.readers.values import Decimal
from preprocess.workflow.columns import Columns, Feature
from preprocess.workflow.derived import DatePart
from preprocess.workflow.encoders import Encoder, TargetEncoding
from preprocess.workflow.operators import CATEGORICAL_OPERATORS, Categorify, Operator
from preprocess.workflow.sequences import SequenceOf, with_item_operators
from preprocess.workflow.side_table import SideTable

_SEPARATOR_NAMES = {"tab": "\t", "space": " "}


def _as_tuple(names: Any) -> tuple[Any, ...]:
    return tuple(names) if isinstance(names, list | tuple) else (names,)


class Workflow:
    """Says which columns are features and labels, and which operators transform each feature.

    A feature whose chain ends in Categorify, HashBucket, Bucketize or QuantileBuckets is categorical, and
    any other is continuous. Pass the workflow to `preprocess`, which fits and applies it. Only the
    constructor is public. The other members serve ctrforge itself, and may change.

    Args:
        features: Columns with their operators, such as `(["user"] >> Categorify()) + ("age" >> Normalize())`.
            A column without operators is used as the number that it holds.
        label: The name of the label column, or a list of names.
        positive: The label's value that counts as 1, or a list with one value for each binary label.
        regression: Whether the labels are quantities, and not 0 or 1.
        regression_labels: The labels that are quantities, if the others are 0 or 1.
        keep: Columns to copy to the output unchanged.
        names: All column names, in order, for text files that have no header.
        separator: The characters between the fields of text files, or "tab" or "space". By default it is
            detected.
        decimal: The decimal mark of numbers in text files: "point", "comma" or "auto".
        weight: The column that says how much each row counts in the loss and in the metrics.

    Raises:
        SettingsError: If a column has two roles, or a chain's operators are in an impossible order.
    """

    def __init__(
        self,
        features: Columns | Sequence[str],
        *,
        label: str | Sequence[str],
        positive: Any = None,
        regression: bool = False,
        regression_labels: str | Sequence[str] = (),
        keep: str | Sequence[str] = (),
        names: Sequence[str] = (),
        separator: str | None = None,
        decimal: Decimal = "auto",
        weight: str | None = None,
    ) -> None:
        self.weight: str | None = converted(weight, str, "weight") if weight else None
        self.labels = _as_tuple(label)
        self.kept_columns = _as_tuple(keep)
        self.header_names = tuple(names)
        for name in _as_tuple(regression_labels):
            if name not in self.labels:
                raise SettingsError(
                    f"--regression_labels: {name!r} is not among the labels, {listing(self.labels)}.",
                    "Name it in --label too.",
                )
        # The labels that are quantities.
        self.quantities = (
            self.labels if converted(regression, bool, "regression") else _as_tuple(regression_labels)
        )
        self.task, self.regression_labels = task_with(self.labels, self.quantities)
        # For each label, the value that counts as 1, or None if the label holds 0 and 1 or the like.
        self.positives = _positive_values(self.labels, self.regression_labels, positive)
        if any(self.positives[name] for name in self.quantities):
            raise SettingsError(
                "--positive makes a label 0 or 1, and --regression keeps its value. Drop one of the two."
            )
        self.separator = parse_separator(separator)
        self.decimal = converted(decimal, Decimal, "decimal")
        declared = Columns.named(features)
        self._set_features(with_item_operators(_checked_features(declared, self.labels)), declared.tables)
        # The columns by whose times target encoding orders the training rows.
        self.time_columns = tuple(
            dict.fromkeys(e.time for e in self.encoders.values() if isinstance(e, TargetEncoding) and e.time)
        )
        # Input columns that raw files may lack, because the first release did not need them for scoring.
        self.optional_columns: tuple[str, ...] = ()
        # False in workflows from the first release, whose ids were learned from the padded decimals.
        self.trims_decimals = True
        # For each kept column that is a copy of a side table's column, the name of that column.
        self.kept_from_tables: Mapping[str, str] = {}
        self._check_roles()

    def _set_features(self, features: dict[str, Feature], tables: Sequence[SideTable]) -> None:
        self.features = features
        # For each feature, its operators in order.
        self.chains = {name: feature.chain for name, feature in self.features.items()}
        # The first operator of each feature that is a sequence.
        self.sequences = {
            name: first for name in self.chains if isinstance(first := self.first_operator(name), SequenceOf)
        }
        # The features that are parts of a time. A cross may name them as it names columns.
        self.date_parts = {name for name in self.chains if isinstance(self.first_operator(name), DatePart)}
        inputs = [
            column
            for name, feature in self.features.items()
            for column in feature.inputs
            if name in self.date_parts or column not in self.date_parts
        ]
        self.tables, self.input_columns = _resolve_joins(inputs, tables)

    def _check_roles(self) -> None:
        if not self.chains or not self.labels or len(set(self.labels)) < len(self.labels):
            raise SettingsError("a workflow needs at least one feature, and one or more different labels.")
        if self.weight and (self.outputs.count(self.weight) > 1 or self.weight in self.input_columns):
            raise SettingsError(
                f"column {self.weight!r} can't both be the weight and have another role. Give it one role."
            )
        for name in self.kept_columns:
            if self.outputs.count(name) > 1:
                raise SettingsError(f"column {name!r} can't both be kept untouched and have another role.")
        for name in set(self.labels) & set(self.input_columns):
            raise SettingsError(f"the label {name!r} is an input of a feature. Leave it out there.")
        for encoder in self.encoders.values():
            if isinstance(encoder, TargetEncoding) and encoder.target not in self.labels:
                raise SettingsError(
                    f"TargetEncoding: {encoder.target!r} is no label. Choose from {listing(self.labels)}."
                )
        for name in self.columns:  # a column that is not among the names may come from a folder's name
            if self.header_names.count(name) > 1:
                raise SettingsError(f"`names` has column {name!r} more than once. Rename one of them.")

    @property
    def columns(self) -> list[str]:
        """All columns that the workflow reads from raw files."""
        others = [
            name for name in self.outputs if name not in self.chains and name not in self.kept_from_tables
        ]
        return list(dict.fromkeys([*self.input_columns, *self.time_columns, *others]))

    @property
    def outputs(self) -> list[str]:
        """All columns that the workflow makes: its features, labels, weight and kept columns."""
        return [*self.chains, *self.labels, *self.weight_columns, *self.kept_columns]

    @property
    def weight_columns(self) -> tuple[str, ...]:
        """The weight column if there is one, as a sequence."""
        return (self.weight,) if self.weight else ()

    @property
    def declared(self) -> Columns:
        """The features and side tables, as the constructor takes them."""
        return Columns(tuple(self.features.values()), self.tables)

    @property
    def encoders(self) -> dict[str, Encoder]:
        """The count or target encoder of each feature that has one."""
        return {
            name: first for name in self.chains if isinstance(first := self.first_operator(name), Encoder)
        }

    def first_operator(self, name: str) -> Operator | None:
        return self.chains[name][0] if self.chains[name] else None

    def is_categorical(self, name: str) -> bool:
        last = self.chains[name][-1] if self.chains[name] else None
        return isinstance(last, CATEGORICAL_OPERATORS)

    def source_columns(self, name: str) -> list[str]:
        """The columns of the log or of side tables that a feature is made from."""
        inputs = self.features[name].inputs
        if name in self.date_parts:
            return list(inputs)
        return [self.features[each].inputs[0] if each in self.date_parts else each for each in inputs]

    def log_columns(self, name: str) -> list[str]:
        """The columns of the log that a feature depends on, directly or as the keys of side tables."""
        needed = self.source_columns(name)
        for side in reversed(self.tables):
            if set(needed) & set(side.table.column_names):
                needed = [*(column for column in needed if column not in side.table.column_names), *side.on]
        return list(dict.fromkeys(needed))

    def item_feature(self, name: str) -> str:
        """The feature whose operators and statistics a sequence has. Any other feature has its own."""
        return self.sequences[name].item if name in self.sequences else name

    def vocabulary_owner(self, name: str) -> str:
        """The first of the features with which this one shares its vocabulary, or else this one itself."""
        name = self.item_feature(name)
        group = self.features[name].group
        return next(each.name for each in self.features.values() if each.group == group) if group else name

    def with_changes(self, **changes: Any) -> "Workflow":
        """A copy of the workflow in which `changes` replace the constructor's arguments of those names."""
        arguments: dict[str, Any] = {
            "features": self.declared,
            "label": self.labels,
            "positive": list(self.positives.values()),
            "regression": self.task == "regression",
            "regression_labels": self.regression_labels,
            "keep": self.kept_columns,
            "names": () if self.task == "ranking" else self.header_names,
            "separator": self.separator,
            "decimal": self.decimal,
            "weight": self.weight,
        }
        changed = Workflow(**{**arguments, **changes})
        changed.trims_decimals = self.trims_decimals
        changed.optional_columns = self.optional_columns
        return changed.for_ranking() if self.task == "ranking" else changed

    def with_sequence_lengths(self, lengths: Mapping[str, int]) -> "Workflow":
        """A copy of the workflow in which the named sequences keep these numbers of items."""
        features = dict(self.features)
        for name, length in lengths.items():
            features[name] = replace(
                features[name], chain=(replace(self.sequences[name], max_length=length),)
            )
        return self.with_changes(features=self.declared.with_features(features.values()))

    def without_weight(self) -> "Workflow":
        """A copy of the workflow for files that lack its weight column."""
        return self.with_changes(weight=None, names=[n for n in self.header_names if n != self.weight])

    def for_ranking(self) -> "Workflow":
        """A copy of the workflow for the ranking task, whose raw files hold user-item pairs."""
        ranking = copy.copy(self)
        ranking.task = "ranking"
        ranking.header_names = tuple(self.chains)  # files of user-item pairs have no label column
        return ranking

    def with_only(self, names: Collection[str]) -> "Workflow":
        """A copy for scoring that makes only these features, and the parts of times that they cross."""
        crossed = self.date_parts.intersection(each for name in names for each in self.features[name].inputs)
        kept = {name: feature for name, feature in self.features.items() if name in names or name in crossed}
        subset = copy.copy(self)
        subset._set_features(kept, self.tables)  # noqa: SLF001
        return subset

    def for_scoring(self, labelled: bool, keep: Sequence[str] = ()) -> "Workflow":
        """A copy of the workflow that reads the features, `keep`, and if `labelled` the labels and weight.

        The columns in `keep` must be neither features nor labels that are read.
        """
        scoring = copy.copy(self)
        scoring.kept_columns = tuple(keep)
        scoring.time_columns = ()
        if not labelled:
            scoring.labels = ()
            scoring.positives = {}
            scoring.weight = None
        return scoring


def _positive_values(
    labels: Sequence[str], quantities: Collection[str], positive: Any
) -> dict[str, str | None]:
    """The value that counts as 1 for each label, from one for each binary label or for each of all labels."""
    values = [None] * len(labels) if positive is None else _as_tuple(positive)
    named = labels if len(values) == len(labels) else [name for name in labels if name not in quantities]
    if len(values) != len(named):
        kind = "binary labels" if quantities else "labels"
        raise SettingsError(f"--positive needs one value for each of the {len(named)} {kind}.")
    given = {label: str(value) for label, value in zip(named, values, strict=True) if value is not None}
    return {label: given.get(label) for label in labels}


def _checked_features(declared: Columns, labels: Sequence[str]) -> dict[str, Feature]:
    """Checks each feature's chain of operators, and returns the features by name."""
    features: dict[str, Feature] = {}
    for feature in declared.features:
        name, chain = feature.name, feature.chain
        if name in labels and not chain:  # NVTabular's recipes list the label among the features
            continue
        if name in features or name in labels:
            raise SettingsError(
                f"column {name!r} is in the workflow twice.",
                "To make several features of one column, give each its own name with Rename.",
            )
        if any(isinstance(operator, Categorify) for operator in chain[:-1]):
            raise SettingsError(f"column {name!r} has an operator after Categorify. Put Categorify last.")
        for late in (type(operator).__name__ for operator in chain[1:] if operator.must_be_first):
            raise SettingsError(f"column {name!r} has an operator before {late}. Put {late} first.")
        if len(feature.inputs) > 1 and not feature.is_cross:
            raise SettingsError(
                f"the group {list(feature.inputs)} needs an operator that takes several columns.",
                "Begin with Categorify, HashedCross, JoinGroupby or TargetEncoding.",
            )
        if chain and isinstance(chain[0], Encoder) and isinstance(chain[-1], Categorify):
            raise SettingsError(f"{name!r} holds numbers, which Categorify can't take. Use QuantileBuckets.")
        features[name] = feature
    return features


def _resolve_joins(
    inputs: Sequence[str], tables: Sequence[SideTable]
) -> tuple[tuple[SideTable, ...], tuple[str, ...]]:
    """Finds where the features' input columns come from.

    Returns the side tables with only the columns that are needed, and the columns needed from the log.
    """
    needed = list(dict.fromkeys(inputs))
    used: list[SideTable] = []
    for position, side in reversed(list(enumerate(tables))):  # a key may come from an earlier table
        own = [name for name in needed if side.provides(name)]
        for name in own:
            if other := next((other for other in tables[:position] if other.provides(name)), None):
                raise SettingsError(
                    f"both {other.name} and {side.name} have a column {name!r}.",
                    "Leave it out of one of them with columns_ext.",
                )
        if own:
            used.insert(0, side.select(own))
            needed = list(dict.fromkeys([*(name for name in needed if name not in own), *side.on]))
    return tuple(used), tuple(needed)


def parse_separator(separator: str | None) -> str | None:
    """Converts the value of --separator, which may be a word such as `tab` or an escape such as `\\x01`."""
    if separator is None:
        return None
    text = _SEPARATOR_NAMES.get(separator, separator)
    if re.fullmatch(r"(\\(t|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-7]{3}))+", text):
        text = text.encode().decode("unicode_escape")
    if not text or set(text) & set('"\r\n\0') or any("\ud800" <= character <= "\udfff" for character in text):
        raise SettingsError(
            f"--separator can't be {separator!r}.",
            "Give the characters between two fields, without a quote or a line break, or `tab` or `space`.",
        )
    return text
