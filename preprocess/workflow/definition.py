"""The definition of a workflow before fitting: its features with their operators, and its labels."""

import copy
from collections.abc import Sequence
from typing import Any

from ctrforge.data.schema import Task
from ctrforge.errors import SettingsError
from ctrforge.settings import converted
from preprocess.readers.values import Decimal
from preprocess.workflow.operators import Categorify, Columns, Operator, Split

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _as_tuple(names: Any) -> tuple[Any, ...]:
    return tuple(names) if isinstance(names, list | tuple) else (names,)


class Workflow:
    """Says which columns are features and labels, and which operators transform each feature.

    A feature whose chain ends in Categorify, HashBucket or Bucketize is categorical, and any other is
    continuous. Pass the workflow to `preprocess`, which fits and applies it. Only the constructor is public.
    The other members serve ctrforge itself, and may change.

    Args:
        features: Columns with their operators, such as `(["user"] >> Categorify()) + ("age" >> Normalize())`.
            A column without operators is used as the number that it holds.
        label: The name of the label column, or a list of names.
        positive: The label's value that counts as 1, or a list with one value for each label.
        regression: Whether the labels are quantities, and not 0 or 1.
        keep: Columns to copy to the output unchanged.
        names: All column names, in order, for text files that have no header.
        separator: The character between the fields of text files, or "tab" or "space". By default it is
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
        # For each label, the value that counts as 1, or None if the label holds 0 and 1 or the like.
        self.positives = _positive_values(self.labels, positive)
        self.task: Task = "regression" if converted(regression, bool, "regression") else "binary"
        if self.task == "regression" and any(self.positives.values()):
            raise SettingsError(
                "--positive makes a label 0 or 1, and --regression keeps its value. Drop one of the two."
            )
        self.separator = one_character(separator)
        self.decimal = converted(decimal, Decimal, "decimal")
        # For each feature, its operators in order.
        self.chains = _feature_chains(Columns.named(features), self.labels)
        self._check_roles()

    def _check_roles(self) -> None:
        if not self.chains or not self.labels or len(set(self.labels)) < len(self.labels):
            raise SettingsError("a workflow needs at least one feature, and one or more different labels.")
        if self.weight and self.columns.count(self.weight) > 1:
            raise SettingsError(
                f"column {self.weight!r} can't both be the weight and have another role. Give it one role."
            )
        for name in self.kept_columns:
            if self.columns.count(name) > 1:
                raise SettingsError(f"column {name!r} can't both be kept untouched and have another role.")
        if self.header_names:
            for name in self.columns:
                if self.header_names.count(name) != 1:
                    raise SettingsError(f"`names` must have column {name!r} exactly once.")

    @property
    def columns(self) -> list[str]:
        """All columns that the workflow reads: its features, labels, weight and kept columns."""
        return [*self.chains, *self.labels, *self.weight_columns, *self.kept_columns]

    @property
    def weight_columns(self) -> tuple[str, ...]:
        """The weight column if there is one, as a sequence."""
        return (self.weight,) if self.weight else ()

    def with_changes(self, **changes: Any) -> "Workflow":
        """A copy of the workflow in which `changes` replace the constructor's arguments of those names."""
        arguments: dict[str, Any] = {
            "features": Columns(tuple(self.chains.items())),
            "label": self.labels,
            "positive": list(self.positives.values()),
            "regression": self.task == "regression",
            "keep": self.kept_columns,
            "names": () if self.task == "ranking" else self.header_names,
            "separator": self.separator,
            "decimal": self.decimal,
            "weight": self.weight,
        }
        changed = Workflow(**{**arguments, **changes})
        return changed.for_ranking() if self.task == "ranking" else changed

    def without_weight(self) -> "Workflow":
        """A copy of the workflow for files that lack its weight column."""
        return self.with_changes(weight=None, names=[n for n in self.header_names if n != self.weight])

    def for_ranking(self) -> "Workflow":
        """A copy of the workflow for the ranking task, whose raw files hold user-item pairs."""
        ranking = copy.copy(self)
        ranking.task = "ranking"
        ranking.header_names = tuple(self.chains)  # files of user-item pairs have no label column
        return ranking

    def for_scoring(self, labelled: bool, keep: Sequence[str] = ()) -> "Workflow":
        """A copy of the workflow that reads the features, `keep`, and if `labelled` the labels and weight.

        The columns in `keep` must be neither features nor labels that are read.
        """
        scoring = copy.copy(self)
        scoring.kept_columns = tuple(keep)
        if not labelled:
            scoring.labels = ()
            scoring.positives = {}
            scoring.weight = None
        return scoring


def _positive_values(labels: Sequence[str], positive: Any) -> dict[str, str | None]:
    values = [None] * len(labels) if positive is None else _as_tuple(positive)
    if len(values) != len(labels):
        raise SettingsError(f"--positive needs one value for each of the {len(labels)} labels.")
    return {label: None if value is None else str(value) for label, value in zip(labels, values, strict=True)}


def _feature_chains(features: Columns, labels: Sequence[str]) -> dict[str, tuple[Operator, ...]]:
    """Checks each feature's chain of operators, and returns the chains by column."""
    chains: dict[str, tuple[Operator, ...]] = {}
    for name, chain in features.chains:
        if name in labels and not chain:  # NVTabular's recipes list the label among the features
            continue
        if name in chains or name in labels:
            raise SettingsError(f"column {name!r} is in the workflow twice. Give it one role and one chain.")
        if any(isinstance(operator, Categorify) for operator in chain[:-1]):
            raise SettingsError(f"column {name!r} has an operator after Categorify. Put Categorify last.")
        if any(isinstance(operator, Split) for operator in chain[1:]):
            raise SettingsError(f"column {name!r} has an operator before Split. Put Split first.")
        chains[name] = chain
    return chains


def one_character(separator: str | None) -> str | None:
    """Converts the value of --separator, which may be a word such as `tab`, to one ASCII character."""
    character = _SEPARATOR_NAMES.get(separator or "", separator)
    if character is not None and (len(character.encode()) != 1 or character in '"\r\n'):
        raise SettingsError(f"--separator must be one ASCII character, `tab` or `space`, not {separator!r}.")
    return character
