"""A recipe: which columns are features, what is done to each, and which are labels."""

from collections.abc import Sequence

from ctrforge.errors import SettingsError
from preprocess.operators import Categorify, Columns, Operator


class Workflow:
    """Columns whose chain ends in Categorify are categorical; the other features are continuous.

    `names` are the columns of a text file that has no header.
    """

    def __init__(
        self, features: Columns | Sequence[str], *, label: str | Sequence[str], names: Sequence[str] = ()
    ) -> None:
        self._labels = (label,) if isinstance(label, str) else tuple(label)
        self._names = tuple(names)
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
            self._chains[name] = chain
        if not self._chains or not self._labels or len(set(self._labels)) < len(self._labels):
            raise SettingsError("a workflow needs at least one feature, and one or more different labels.")
        if self._names and (absent := [name for name in self._columns if self._names.count(name) != 1]):
            raise SettingsError(f"`names` must have column {absent[0]!r} exactly once.")

    @property
    def _columns(self) -> list[str]:
        return [*self._chains, *self._labels]
