"""NVTabular's operators, composed as `columns >> operator >> operator`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal, get_type_hints

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import first_true
from ctrforge.data.schema import NULL_ID, UNKNOWN_ID
from ctrforge.errors import SettingsError
from ctrforge.settings import Option
from preprocess.memory import Budget
from preprocess.readers.values import BadValueError, as_numbers, as_text, matching
from preprocess.vocabulary.counting import ValueCounts, count_values
from preprocess.vocabulary.dictionary import dictionary_codes, is_dictionary_encoded
from preprocess.vocabulary.hashing import text_hashes
from preprocess.vocabulary.string_index import MISSING, StringIndex
from preprocess.vocabulary.vocabulary import Vocabulary
from preprocess.workflow.statistics import ExactQuantiles, Median, Moments, Scale

Statistic = Scale | Median | Vocabulary


@dataclass(frozen=True)
class Operator(ABC):
    """On a list column, it works item by item."""

    reads_text: ClassVar[bool] = False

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
    def apply(self, column: pa.Array, statistic: Any) -> np.ndarray:
        """`statistic` is what `finish` returned for this column, for an operator that learns."""


@dataclass(frozen=True)
class LearningOperator(Operator):
    """An operator that first gathers a statistic from the training data."""

    @abstractmethod
    def summarise(self, column: pa.Array) -> Any:
        """One block's part of the statistic."""

    @abstractmethod
    def new_accumulator(self, scratch: Path, budget: Budget) -> Any:
        """An empty accumulator, to which summaries are added. `scratch` is a free path."""

    @abstractmethod
    def finish(self, accumulator: Any) -> Statistic: ...


@dataclass(frozen=True)
class FillMissing(Operator):
    """Replaces missing numbers."""

    fill_val: float = 0.0

    def apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        values = as_numbers(column)
        return np.where(np.isnan(values), self.fill_val, values)


@dataclass(frozen=True)
class FillMedian(LearningOperator):
    """Replaces missing numbers by the training data's exact median, or by 0 if it has none."""

    def summarise(self, column: pa.Array) -> np.ndarray:
        return as_numbers(column)

    def new_accumulator(self, scratch: Path, budget: Budget) -> ExactQuantiles:
        return ExactQuantiles(scratch)

    def finish(self, accumulator: ExactQuantiles) -> Median:
        return Median(accumulator.median())

    def apply(self, column: pa.Array, statistic: Median) -> np.ndarray:
        return FillMissing(statistic.value).apply(column, None)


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

    def apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        return np.clip(as_numbers(column), self.min_value, self.max_value)


@dataclass(frozen=True)
class LogOp(Operator):
    """The natural logarithm of x + 1."""

    def apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        values = as_numbers(column)
        if (row := first_true(values <= -1)) is not None:
            raise BadValueError(
                f"LogOp is undefined for {values[row]:g}. Put Clip(min_value=0) before it.", row
            )
        return np.log1p(values)


@dataclass(frozen=True)
class Normalize(LearningOperator):
    """Subtracts the training data's mean, and divides by its sample deviation unless that is 0."""

    def summarise(self, column: pa.Array) -> Moments:
        return Moments.of(as_numbers(column))

    def new_accumulator(self, scratch: Path, budget: Budget) -> Moments:
        return Moments()

    def finish(self, accumulator: Moments) -> Scale:
        scale = accumulator.scale()
        if not math.isfinite(scale.mean + scale.std):
            raise BadValueError("its values are too large for Normalize. Put Clip or LogOp before it.")
        return scale

    def apply(self, column: pa.Array, statistic: Scale) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (as_numbers(column) - statistic.mean) / (statistic.std or 1.0)


@dataclass(frozen=True)
class Categorify(LearningOperator):
    """Turns values into ids: 1 if missing, 2 if unseen or cut, and from 3 on by falling count.

    `freq_threshold` keeps the values seen at least that often. `max_size` bounds the count of ids, the
    reserved ones included. `num_buckets` spreads unseen values over that many ids. 0 turns each off.
    """

    reads_text = True

    freq_threshold: int = 0
    max_size: int = 0
    num_buckets: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.freq_threshold, self.num_buckets) < 0:
            raise self._refusal("freq_threshold and num_buckets can't be negative.")
        if self.max_size and self.max_size < self.first_id:
            raise self._refusal(
                f"max_size must cover the {self.first_id} reserved ids, but is {self.max_size}."
            )

    @property
    def first_id(self) -> int:
        return UNKNOWN_ID + max(self.num_buckets, 1)

    def most_values(self, known: int) -> int | None:
        return max(self.max_size - self.first_id - known, 0) if self.max_size else None

    def summarise(self, column: pa.Array) -> pa.Table:
        return count_values(column)

    def new_accumulator(self, scratch: Path, budget: Budget) -> ValueCounts:
        return ValueCounts(scratch, budget)

    def finish(self, accumulator: ValueCounts, known: Vocabulary | None = None) -> Vocabulary:
        new = accumulator.most_frequent(self.freq_threshold, self.most_values(len(known or ())), known)
        return new if known is None else Vocabulary(known.parts + new.parts)

    def apply(self, column: pa.Array, statistic: StringIndex) -> np.ndarray:
        if is_dictionary_encoded(column):
            return np.append(self.apply(column.dictionary, statistic), NULL_ID).take(dictionary_codes(column))
        text = as_text(column)
        return self.ids_for(text, statistic.find(text))

    def ids_for(self, text: pa.Array, positions: np.ndarray) -> np.ndarray:
        if self.num_buckets <= 1:  # MISSING and UNKNOWN lie just below the positions, as their ids do
            return positions + self.first_id
        unknown = UNKNOWN_ID + text_hashes(text) % self.num_buckets
        return np.where(
            positions >= 0, positions + self.first_id, np.where(positions == MISSING, NULL_ID, unknown)
        )


@dataclass(frozen=True)
class HashBucket(Operator):
    """Gives ids from 0 to `num_buckets` - 1 without a vocabulary. A missing value gets 0.

    `method` "hash" takes MurmurHash3 of the value's text, and "modulus" the whole number itself.
    """

    reads_text = True

    num_buckets: int
    method: Literal["hash", "modulus"] = "hash"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.num_buckets <= 2**32:
            raise self._refusal(f"num_buckets must be from 1 to 2**32, not {self.num_buckets}.")

    def apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        text = as_text(column)
        if self.method == "hash":
            return text_hashes(text) % self.num_buckets
        text = text.fill_null("0")
        if (row := first_true(~matching(text, r"^-?\d{1,100}$"))) is not None:
            raise BadValueError(
                f'{text[row].as_py()[:60]!r} is not a whole number. Use the method "hash".', row
            )
        try:
            return text.cast(pa.int64()).to_numpy() % self.num_buckets
        except pa.ArrowInvalid:  # beyond 64 bits
            return np.array([int(word) % self.num_buckets for word in text.to_pylist()], np.int64)


@dataclass(frozen=True)
class Bucketize(Operator):
    """Turns a number into the count of `boundaries` that are at or below it."""

    boundaries: tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.boundaries or any(low >= high for low, high in pairwise(self.boundaries)):
            raise self._refusal(f"boundaries must ascend, and {list(self.boundaries)} don't.")

    def apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        values = as_numbers(column)
        if (row := first_true(np.isnan(values))) is not None:
            raise BadValueError("the value is missing. Put FillMissing before Bucketize.", row)
        return np.digitize(values, self.boundaries)


@dataclass(frozen=True)
class Split(Operator):
    """Reads text such as `a|b` or `["a", "b"]` as a list. A column of real lists stays as it is."""

    reads_text = True

    separator: str = "|"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.separator:
            raise self._refusal("the separator can't be empty.")

    def apply(self, column: pa.Array, statistic: None) -> pa.Array:
        """Lists are made as rows are read, so this sees their items."""
        return column


OPERATORS: dict[str, type[Operator]] = {
    operator.__name__: operator
    for operator in (
        Bucketize,
        Categorify,
        Clip,
        FillMedian,
        FillMissing,
        HashBucket,
        LogOp,
        Normalize,
        Split,
    )
}


@dataclass(frozen=True)
class Columns:
    """Columns, each with its chain of operators. `>>` extends every chain, and `+` joins two groups."""

    chains: tuple[tuple[str, tuple[Operator, ...]], ...]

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
        return Columns(tuple((name, (*chain, operator)) for name, chain in self.chains))

    def __add__(self, other: "Columns | str | Sequence[str]") -> "Columns":
        return Columns(self.chains + Columns.named(other).chains)

    def __radd__(self, other: str | Sequence[str]) -> "Columns":
        return Columns.named(other) + self
