"""Groups of features, which `>>` and `+` build from column names and operators."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, TypeAlias, get_type_hints

from ctrforge.errors import SettingsError, listing
from ctrforge.settings import converted

if TYPE_CHECKING:
    from preprocess.workflow.operators import Operator
    from preprocess.workflow.side_table import SideTable

# One column's name, or a list of names. A list within that list is a group of columns.
Names: TypeAlias = str | Sequence[str | Sequence[str]]


@dataclass(frozen=True)
class Feature:
    """One input of a model: its name, the columns that it is made of, and its operators in order.

    The values of several input columns are combined into one text, which the first operator gets.
    """

    name: str
    inputs: tuple[str, ...]
    chain: tuple["Operator", ...] = ()
    # The first input column of a group whose features share one vocabulary.
    group: str | None = None

    @classmethod
    def of(cls, column: str, chain: Iterable["Operator"] = ()) -> "Feature":
        """The feature that has the name of its only input column."""
        return cls(column, (column,), tuple(chain))

    @property
    def is_cross(self) -> bool:
        """Whether the first operator takes the combined values of several columns."""
        return len(self.inputs) > 1 and bool(self.chain) and self.chain[0].takes_groups

    def then(self, operator: "Operator", name: str | None = None) -> "Feature":
        """The feature with one more operator, and with a new `name` if one is given."""
        return replace(self, name=name or self.name, chain=(*self.chain, operator))


@dataclass(frozen=True)
class Step(ABC):
    """Base class of all that may follow `>>`. Its arguments are converted to their declared types."""

    def __post_init__(self) -> None:
        hints = get_type_hints(type(self))
        for field in fields(self):
            name = f"{type(self).__name__}: {field.name}"
            value = converted(getattr(self, field.name), hints[field.name], name)
            object.__setattr__(self, field.name, value)

    def __rrshift__(self, names: Names) -> "Columns":
        return Columns.named(names) >> self

    def _argument_error(self, problem: str) -> SettingsError:
        return SettingsError(f"{type(self).__name__}: {problem}")

    @abstractmethod
    def applied_to(self, columns: "Columns") -> "Columns":
        """The result of `columns >> self`."""


@dataclass(frozen=True)
class Columns:
    """A group of features, each with its chain of operators, as `names >> operator` returns it.

    `columns >> operator` appends an operator to every chain, `columns + other` joins two groups, and
    `columns["a", "b"]` selects features by name. Pass the result to `Workflow`. Only these three operations
    are public. The other members serve ctrforge itself, and may change.
    """

    features: tuple[Feature, ...]
    tables: tuple["SideTable", ...] = ()

    @classmethod
    def named(cls, names: "Columns | Names") -> "Columns":
        """Makes a group without operators from one name or several. A `Columns` is returned as it is."""
        if isinstance(names, Columns):
            return names
        if isinstance(names, Step):
            raise SettingsError("`+` binds more tightly than `>>`. Write (a >> op) + (b >> op).")
        listed = [names] if isinstance(names, str) else list(names)
        groups = [tuple(item) if isinstance(item, list | tuple) else (item,) for item in listed]
        if not all(group and all(isinstance(name, str) for name in group) for group in groups):
            raise SettingsError(f"columns are named by text, not by {names!r}.")
        return cls(tuple(Feature("_".join(map(str, group)), tuple(map(str, group))) for group in groups))

    def with_features(self, features: Iterable[Feature]) -> "Columns":
        """A group of other features that can read the same side tables."""
        return replace(self, features=tuple(features))

    def __getitem__(self, names: Names) -> "Columns":
        by_name = {feature.name: feature for feature in self.features}
        wanted = Columns.named(names).features
        for name in (feature.name for feature in wanted if len(feature.inputs) == 1):
            if name not in by_name:
                raise SettingsError(f"there is no column {name!r} to select. Choose from {listing(by_name)}.")
        return self.with_features(by_name[each.name] if len(each.inputs) == 1 else each for each in wanted)

    def __rshift__(self, operator: Step) -> "Columns":
        if not isinstance(operator, Step):
            raise SettingsError(f"`>>` takes an operator such as Normalize(), not {operator!r}.")
        return operator.applied_to(self)

    def __add__(self, other: "Columns | Names") -> "Columns":
        other = Columns.named(other)
        return Columns(self.features + other.features, tuple(dict.fromkeys(self.tables + other.tables)))

    def __radd__(self, other: Names) -> "Columns":
        return Columns.named(other) + self
