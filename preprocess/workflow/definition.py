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
        self._labels, self._keep, self._names = _listed(label), _listed(keep), tuple(names)
        positives = [None] * len(self._labels) if positive is None else _listed(positive)
        if len(positives) != len(self._labels):
            raise SettingsError(f"--positive needs one value for each of the {len(self._labels)} labels.")
        self._positives = {
            n: None if p is None else str(p) for n, p in zip(self._labels, positives, strict=True)
        }
        self._task: Task = "regression" if converted(regression, bool, "regression") else "binary"
        if self._task == "regression" and any(self._positives.values()):
            raise SettingsError(
                "--positive makes a label 0 or 1, and --regression keeps its value. Drop one."
            )
        self._separator, self._decimal = one_character(separator), converted(decimal, Decimal, "decimal")
        self._chains: dict[str, tuple[Operator, ...]] = {}
        for name, chain in Columns.named(features)._chains:
            if name in self._labels and not chain:  # NVTabular's recipes list the label among the features
                continue
            if name in self._chains or name in self._labels:
                raise SettingsError(
                    f"column {name!r} is in the workflow twice. Give it one role and one chain."
                )
            if any(isinstance(operator, Categorify) for operator in chain[:-1]):
                raise SettingsError(f"column {name!r} has an operator after Categorify. Put Categorify last.")
            if any(isinstance(operator, Split) for operator in chain[1:]):
                raise SettingsError(f"column {name!r} has an operator before Split. Put Split first.")
            self._chains[name] = chain
        if not self._chains or not self._labels or len(set(self._labels)) < len(self._labels):
            raise SettingsError("a workflow needs at least one feature, and one or more different labels.")
        if twice := [name for name in self._keep if self._columns.count(name) > 1]:
            raise SettingsError(f"column {twice[0]!r} can't both be kept untouched and have another role.")
        if self._names and (absent := [name for name in self._columns if self._names.count(name) != 1]):
            raise SettingsError(f"`names` must have column {absent[0]!r} exactly once.")

    @property
    def _columns(self) -> list[str]:
        return [*self._chains, *self._labels, *self._keep]

    def _changed(self, **changes: Any) -> "Workflow":
        arguments: dict[str, Any] = {
            "features": Columns(tuple(self._chains.items())),
            "label": self._labels,
            "positive": list(self._positives.values()),
            "regression": self._task == "regression",
            "keep": self._keep,
            "names": () if self._task == "ranking" else self._names,
            "separator": self._separator,
            "decimal": self._decimal,
        }
        changed = Workflow(**{**arguments, **changes})
        return changed._for_ranking() if self._task == "ranking" else changed

    def _for_ranking(self) -> "Workflow":
        ranking = copy.copy(self)
        # Files of pairs have no label.
        ranking._task, ranking._names = "ranking", tuple(self._chains)
        return ranking

    def _for_scoring(self, labelled: bool, keep: Sequence[str] = ()) -> "Workflow":
        """Reads the features, the labels if wanted, and `keep`, which must be neither."""
        scoring = copy.copy(self)
        scoring._keep = tuple(keep)
        if not labelled:
            scoring._labels, scoring._positives = (), {}
        return scoring


def one_character(separator: str | None) -> str | None:
    character = _SEPARATOR_WORDS.get(separator or "", separator)
    if character is not None and (len(character.encode()) != 1 or character in '"\r\n'):
        raise SettingsError(f"--separator must be one ASCII character, `tab` or `space`, not {separator!r}.")
    return character
