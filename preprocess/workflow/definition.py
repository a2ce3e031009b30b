"""A recipe: which columns are features, what is done to each, and which are labels."""

import copy
from collections.abc import Sequence
from typing import Any

from ctrforge.data.schema import Task
from ctrforge.errors import SettingsError
from ctrforge.settings import converted
from preprocess.readers.values import Decimal
from preprocess.workflow.operators import Categorify, Columns, Operator, Split

_SEPARATOR_WORDS = {"tab": "\t", "\\t": "\t", "space": " "}


def _listed(names: Any) -> tuple[Any, ...]:
    return tuple(names) if isinstance(names, list | tuple) else (names,)


class Workflow:
    """Columns whose chain ends in Categorify, HashBucket or Bucketize are categorical, the rest continuous.

    `positive` is the value that counts as 1, or a list with one for each label. With `regression`, labels are
    quantities. `keep` are columns to pass on untouched. `names` are the columns of a text file that has no
    header; `separator` and `decimal` say how to read text where that can't be told from the file.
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
    ) -> None:
        self.labels, self.kept_columns, self.header_names = _listed(label), _listed(keep), tuple(names)
        positives = [None] * len(self.labels) if positive is None else _listed(positive)
        if len(positives) != len(self.labels):
            raise SettingsError(f"--positive needs one value for each of the {len(self.labels)} labels.")
        self.positives = {
            n: None if p is None else str(p) for n, p in zip(self.labels, positives, strict=True)
        }
        self.task: Task = "regression" if converted(regression, bool, "regression") else "binary"
        if self.task == "regression" and any(self.positives.values()):
            raise SettingsError(
                "--positive makes a label 0 or 1, and --regression keeps its value. Drop one."
            )
        self.separator, self.decimal = one_character(separator), converted(decimal, Decimal, "decimal")
        self.chains: dict[str, tuple[Operator, ...]] = {}
        for name, chain in Columns.named(features).chains:
            if name in self.labels and not chain:  # NVTabular's recipes list the label among the features
                continue
            if name in self.chains or name in self.labels:
                raise SettingsError(
                    f"column {name!r} is in the workflow twice. Give it one role and one chain."
                )
            if any(isinstance(operator, Categorify) for operator in chain[:-1]):
                raise SettingsError(f"column {name!r} has an operator after Categorify. Put Categorify last.")
            if any(isinstance(operator, Split) for operator in chain[1:]):
                raise SettingsError(f"column {name!r} has an operator before Split. Put Split first.")
            self.chains[name] = chain
        if not self.chains or not self.labels or len(set(self.labels)) < len(self.labels):
            raise SettingsError("a workflow needs at least one feature, and one or more different labels.")
        if twice := [name for name in self.kept_columns if self.columns.count(name) > 1]:
            raise SettingsError(f"column {twice[0]!r} can't both be kept untouched and have another role.")
        if self.header_names and (
            absent := [name for name in self.columns if self.header_names.count(name) != 1]
        ):
            raise SettingsError(f"`names` must have column {absent[0]!r} exactly once.")

    @property
    def columns(self) -> list[str]:
        return [*self.chains, *self.labels, *self.kept_columns]

    def with_changes(self, **changes: Any) -> "Workflow":
        arguments: dict[str, Any] = {
            "features": Columns(tuple(self.chains.items())),
            "label": self.labels,
            "positive": list(self.positives.values()),
            "regression": self.task == "regression",
            "keep": self.kept_columns,
            "names": () if self.task == "ranking" else self.header_names,
            "separator": self.separator,
            "decimal": self.decimal,
        }
        changed = Workflow(**{**arguments, **changes})
        return changed.for_ranking() if self.task == "ranking" else changed

    def for_ranking(self) -> "Workflow":
        ranking = copy.copy(self)
        # Files of pairs have no label.
        ranking.task, ranking.header_names = "ranking", tuple(self.chains)
        return ranking

    def for_scoring(self, labelled: bool, keep: Sequence[str] = ()) -> "Workflow":
        """Reads the features, the labels if wanted, and `keep`, which must be neither."""
        scoring = copy.copy(self)
        scoring.kept_columns = tuple(keep)
        if not labelled:
            scoring.labels, scoring.positives = (), {}
        return scoring


def one_character(separator: str | None) -> str | None:
    character = _SEPARATOR_WORDS.get(separator or "", separator)
    if character is not None and (len(character.encode()) != 1 or character in '"\r\n'):
        raise SettingsError(f"--separator must be one ASCII character, `tab` or `space`, not {separator!r}.")
    return character
