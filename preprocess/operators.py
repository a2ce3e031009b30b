"""NVTabular's operators, composed as `columns >> operator >> operator`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, get_type_hints

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import first_true
from ctrforge.errors import SettingsError
from ctrforge.settings import Option
from preprocess.statistics import FIRST_ID, Moments, Scale, Vocabulary
from preprocess.string_index import StringIndex
from preprocess.values import BadValueError, as_numbers, as_text

Statistic = Scale | Vocabulary


@dataclass(frozen=True)
class Operator(ABC):
    def __post_init__(self) -> None:
        hints = get_type_hints(type(self))
        for field in fields(self):
            try:
                value = Option(field.name, hints[field.name]).convert(getattr(self, field.name))
            except SettingsError as error:
                raise self._refusal(str(error).removeprefix("--")) from None
            object.__setattr__(self, field.name, value)

    def __rrshift__(self, names: str | Sequence[str]) -> "Columns":
        return Columns.named(names) >> self

    def _refusal(self, problem: str) -> SettingsError:
        return SettingsError(f"{type(self).__name__}: {problem}")

    @abstractmethod
    def _apply(self, column: pa.Array, statistic: Any) -> np.ndarray:
        """`statistic` is what `_finish` returned for this column, for an operator that learns."""


@dataclass(frozen=True)
class LearningOperator(Operator):
    """An operator that first gathers a statistic from the training data."""

    @abstractmethod
    def _start(self) -> Any:
        """An empty accumulator for one column."""

    @abstractmethod
    def _observe(self, accumulator: Any, column: pa.Array) -> None: ...

    @abstractmethod
    def _finish(self, accumulator: Any) -> Statistic: ...


@dataclass(frozen=True)
class FillMissing(Operator):
    """Replaces missing numbers."""

    fill_val: float = 0.0

    def _apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        try:
            values = as_numbers(column)
        except BadValueError as error:
            raise BadValueError(
                f"{error.problem} A column of categories needs no FillMissing.", error.row
            ) from None
        return np.where(np.isnan(values), self.fill_val, values)


@dataclass(frozen=True)
class Clip(Operator):
    """Keeps numbers within bounds. Missing ones stay missing."""

    min_value: float | None = None
    max_value: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_value is None and self.max_value is None:
            raise self._refusal("give min_value, max_value or both.")
        if self.min_value is not None and self.max_value is not None and self.min_value > self.max_value:
            raise self._refusal(f"min_value {self.min_value} is above max_value {self.max_value}. Swap them.")

    def _apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        return np.clip(as_numbers(column), self.min_value, self.max_value)


@dataclass(frozen=True)
class LogOp(Operator):
    """The natural logarithm of x + 1."""

    def _apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        values = as_numbers(column)
        if (row := first_true(values <= -1)) is not None:
            raise BadValueError(
                f"LogOp is undefined for {values[row]:g}. Put Clip(min_value=0) before it.", row
            )
        return np.log1p(values)


@dataclass(frozen=True)
class Normalize(LearningOperator):
    """Subtracts the training data's mean, and divides by its sample deviation unless that is 0."""

    def _start(self) -> Moments:
        return Moments()

    def _observe(self, accumulator: Moments, column: pa.Array) -> None:
        accumulator.add(as_numbers(column))

    def _finish(self, accumulator: Moments) -> Scale:
        scale = accumulator.scale()
        if not math.isfinite(scale.mean + scale.std):
            raise BadValueError("its values are too large for Normalize. Put Clip or LogOp before it.")
        return scale

    def _apply(self, column: pa.Array, statistic: Scale) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (as_numbers(column) - statistic.mean) / (statistic.std or 1.0)


@dataclass(frozen=True)
class Categorify(LearningOperator):
    """Turns values into ids: 1 if missing, 2 if unseen or cut, and from 3 on by falling count.

    `freq_threshold` keeps the values seen at least that often. `max_size` bounds the count of ids, the
    reserved three included. 0 turns either off.
    """

    freq_threshold: int = 0
    max_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.freq_threshold < 0:
            raise self._refusal(f"freq_threshold can't be negative, as {self.freq_threshold} is.")
        if self.max_size and self.max_size < FIRST_ID:
            raise self._refusal(f"max_size must cover the {FIRST_ID} reserved ids, but is {self.max_size}.")

    def _start(self) -> StringIndex:
        return StringIndex()

    def _observe(self, accumulator: StringIndex, column: pa.Array) -> None:
        accumulator.add(as_text(column))

    def _finish(self, accumulator: StringIndex) -> Vocabulary:
        at_most = self.max_size - FIRST_ID if self.max_size else None
        return Vocabulary.most_frequent(accumulator, self.freq_threshold, at_most)

    def _apply(self, column: pa.Array, statistic: Vocabulary) -> np.ndarray:
        return statistic.encode(as_text(column))


OPERATORS: dict[str, type[Operator]] = {
    operator.__name__: operator for operator in (Categorify, Clip, FillMissing, LogOp, Normalize)
}


@dataclass(frozen=True)
class Columns:
    """Columns, each with its chain of operators. `>>` extends every chain, and `+` joins two groups."""

    _chains: tuple[tuple[str, tuple[Operator, ...]], ...]

    @classmethod
    def named(cls, names: "Columns | str | Sequence[str]") -> "Columns":
        if isinstance(names, Columns):
            return names
        if isinstance(names, Operator):
            raise SettingsError("`+` binds more tightly than `>>`. Write (a >> op) + (b >> op).")
        listed = [names] if isinstance(names, str) else list(names)
        if not all(isinstance(name, str) for name in listed):
            raise SettingsError(f"columns are named by text, not by {names!r}.")
        return cls(tuple((name, ()) for name in listed))

    def __rshift__(self, operator: Operator) -> "Columns":
        if not isinstance(operator, Operator):
            raise SettingsError(f"`>>` takes an operator such as Normalize(), not {operator!r}.")
        return Columns(tuple((name, (*chain, operator)) for name, chain in self._chains))

    def __add__(self, other: "Columns | str | Sequence[str]") -> "Columns":
        return Columns(self._chains + Columns.named(other)._chains)

    def __radd__(self, other: str | Sequence[str]) -> "Columns":
        return Columns.named(other) + self
