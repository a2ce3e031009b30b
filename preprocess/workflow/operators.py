"""The operators of a workflow, which follow NVTabular's and compose as `columns >> operator >> operator`."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import first_true
from ctrforge.data.schema import NULL_ID, UNKNOWN_ID
from ctrforge.log import log
from ctrforge.metrics.moments import Moments
from preprocess.memory import Budget
from preprocess.readers.values import BadValueError, as_lists, as_numbers, as_text, matching
from preprocess.vocabulary.counting import ValueCounts, count_values
from preprocess.vocabulary.dictionary import dictionary_codes, is_dictionary_encoded
from preprocess.vocabulary.growth import Retention, grown
from preprocess.vocabulary.hashing import text_hashes
from preprocess.vocabulary.string_index import MISSING, StringIndex
from preprocess.vocabulary.vocabulary import Vocabulary
from preprocess.workflow.columns import Columns, Feature, Step
from preprocess.workflow.statistics import Boundaries, Encoding, ExactQuantiles, MeanStd, Median

# What a learning operator learns for one column.
Statistic = Boundaries | Encoding | MeanStd | Median | Vocabulary
_MAX_QUANTILE_BUCKETS = 1024


@dataclass(frozen=True)
class Operator(Step):
    """Base class of the operators, each of which transforms the values of one column.

    On a list column, an operator transforms each item. Only an operator's constructor and `>>` are public.
    Its other members serve ctrforge itself, and may change.
    """

    # Whether the operator takes a column as it was read. Other operators take it as numbers.
    reads_text: ClassVar[bool] = False
    must_be_first: ClassVar[bool] = False
    # Whether the operator can take the combined values of a group of columns.
    takes_groups: ClassVar[bool] = False

    def applied_to(self, columns: Columns) -> Columns:
        return columns.with_features(feature.then(self) for feature in columns.features)

    @abstractmethod
    def apply(self, column: pa.Array, statistic: Any) -> np.ndarray:
        """Transforms one block's values. A learning operator gets what it learned as `statistic`."""


@dataclass(frozen=True)
class LearningOperator(Operator):
    """An operator that must first learn a statistic from the training data, like NVTabular's StatOperator.

    Workers call `summarise` on each block. The summaries are added to an accumulator, which goes to `finish`.
    """

    @abstractmethod
    def summarise(self, column: pa.Array) -> Any:
        """Reduces one block's values to a summary that can be added to the accumulator."""

    @abstractmethod
    def new_accumulator(self, scratch: Path, budget: Budget) -> Any:
        """An empty accumulator with an `add` method. It may create a file or folder at `scratch`."""

    @abstractmethod
    def finish(self, accumulator: Any) -> Statistic:
        """Computes the statistic from an accumulator that holds the summaries of all blocks."""


@dataclass(frozen=True)
class FillMissing(Operator):
    """Replaces missing numbers with a constant.

    Use it as `columns >> FillMissing()`. Only the constructor and `>>` are public.

    Args:
        fill_val: The number that a missing value becomes.
    """

    fill_val: float = 0.0

    def apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        values = as_numbers(column)
        missing = np.flatnonzero(np.isnan(values))
        if len(missing):
            values = values.copy()
            values[missing] = self.fill_val
        return values


@dataclass(frozen=True)
class FillMedian(LearningOperator):
    """Replaces missing numbers with the exact median of the training data.

    The median of a column without any value is 0. Use it as `columns >> FillMedian()`; it takes no arguments.
    Only the constructor and `>>` are public.
    """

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
    """Limits numbers to a range. Missing values stay missing.

    Use it as `columns >> Clip(min_value=0)`, with one bound or both. Only the constructor and `>>` are
    public.

    Args:
        min_value: Smaller numbers become this one.
        max_value: Larger numbers become this one.
    """

    min_value: float | None = None
    max_value: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_value is None and self.max_value is None:
            raise self._argument_error("give min_value, max_value or both.")
        if self.min_value is not None and self.max_value is not None and self.min_value > self.max_value:
            raise self._argument_error(
                f"min_value {self.min_value} is above max_value {self.max_value}. Swap them."
            )

    def apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        return np.clip(as_numbers(column), self.min_value, self.max_value)


@dataclass(frozen=True)
class LogOp(Operator):
    """Replaces each number x with the natural logarithm of x + 1.

    Values of -1 or less are refused. Use it as `columns >> LogOp()`; it takes no arguments. Only the
    constructor and `>>` are public.
    """

    def apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        values = as_numbers(column)
        if (row := first_true(values <= -1)) is not None:
            raise BadValueError(
                f"LogOp is undefined for {values[row]:g}. Put Clip(min_value=0) before it.", row
            )
        return np.log1p(values)


@dataclass(frozen=True)
class Normalize(LearningOperator):
    """Standardises numbers with the mean and the sample standard deviation of the training data.

    A constant column is only centred. Use it as `columns >> Normalize()`; it takes no arguments. Only the
    constructor and `>>` are public.
    """

    def summarise(self, column: pa.Array) -> Moments:
        return Moments.of(as_numbers(column))

    def new_accumulator(self, scratch: Path, budget: Budget) -> Moments:
        return Moments()

    def finish(self, accumulator: Moments) -> MeanStd:
        if not math.isfinite(accumulator.mean + accumulator.std):
            raise BadValueError("its values are too large for Normalize. Put Clip or LogOp before it.")
        return MeanStd(accumulator.mean, accumulator.std)

    def apply(self, column: pa.Array, statistic: MeanStd) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (as_numbers(column) - statistic.mean) / (statistic.std or 1.0)


@dataclass(frozen=True)
class Categorify(LearningOperator):
    """Learns a vocabulary from the training data, and replaces each value with its id.

    A missing value gets the id 1, and a value outside the vocabulary gets 2. The vocabulary's values get the
    following ids, most frequent first. Use it as `columns >> Categorify()`, at the end of a chain. Only the
    constructor and `>>` are public.

    Args:
        freq_threshold: Values seen fewer times than this stay out of the vocabulary.
        max_size: The largest number of ids, including the reserved ones, or 0 for no limit.
        num_buckets: Values outside the vocabulary are hashed into this many ids, starting at 2. With 0, they
            all share one id.
        encode_type: What a group of columns, such as `[["item", "history"]]`, becomes. With "joint", its
            columns stay separate features and share one vocabulary. With "combo", the combination of their
            values is one feature, named `item_history`.
    """

    reads_text = True
    takes_groups = True

    freq_threshold: int = 0
    max_size: int = 0
    num_buckets: int = 0
    encode_type: Literal["joint", "combo"] = "joint"

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.freq_threshold, self.num_buckets) < 0:
            raise self._argument_error("freq_threshold and num_buckets can't be negative.")
        if self.max_size and self.max_size < self.first_id:
            raise self._argument_error(
                f"max_size must cover the {self.first_id} reserved ids, but is {self.max_size}."
            )

    def applied_to(self, columns: Columns) -> Columns:
        features = []
        for feature in columns.features:
            if self.encode_type == "joint" and len(feature.inputs) > 1 and not feature.is_cross:
                members = (Feature.of(name, feature.chain) for name in feature.inputs)
                features += [replace(member, group=feature.inputs[0]) for member in members]
            else:
                features.append(feature)
        return columns.with_features(feature.then(self) for feature in features)

    @property
    def first_id(self) -> int:
        """The id of the vocabulary's first value. Lower ids are for padding, missing and unseen values."""
        return UNKNOWN_ID + max(self.num_buckets, 1)

    def max_new_values(self, known: int) -> int | None:
        """How many values `max_size` still allows in a vocabulary of `known` values, or None for no limit."""
        return max(self.max_size - self.first_id - known, 0) if self.max_size else None

    def summarise(self, column: pa.Array) -> pa.Table:
        return count_values(column)

    def new_accumulator(self, scratch: Path, budget: Budget) -> ValueCounts:
        return ValueCounts(scratch, budget)

    def finish(
        self,
        accumulator: ValueCounts,
        known: Vocabulary | None = None,
        retention: Retention | None = None,
        generation: int = 0,
    ) -> Vocabulary:
        """Builds the vocabulary from the counts. With `known`, it adds the new values to that one."""
        room = self.max_new_values(len(known or ()))
        return grown(known, accumulator, self.freq_threshold, room, retention or Retention(), generation)

    def apply(self, column: pa.Array, statistic: StringIndex) -> np.ndarray:
        if is_dictionary_encoded(column):
            return np.append(self.apply(column.dictionary, statistic), NULL_ID).take(dictionary_codes(column))
        text = as_text(column)
        return self.ids_for(text, statistic.find(text))

    def ids_for(self, text: pa.Array, positions: np.ndarray) -> np.ndarray:
        """The ids of the strings in `text`, given their vocabulary `positions` from `StringIndex.find`."""
        if self.num_buckets <= 1:
            # The same shift turns the codes MISSING (-2) and UNKNOWN (-1) into the ids 1 and 2.
            return positions + self.first_id
        unknown = UNKNOWN_ID + text_hashes(text) % self.num_buckets
        return np.where(
            positions >= 0, positions + self.first_id, np.where(positions == MISSING, NULL_ID, unknown)
        )


@dataclass(frozen=True)
class HashBucket(Operator):
    """Hashes each value to an id from 0 to `num_buckets` - 1, without a vocabulary.

    A missing value gets the id 0. Use it as `columns >> HashBucket(1000)`. Only the constructor and `>>` are
    public.

    Args:
        num_buckets: The number of ids, up to 2**32.
        method: With "hash", the id is the MurmurHash3 of the value's text modulo `num_buckets`. With
            "modulus", it is the value itself, which must be a whole number, modulo `num_buckets`.
    """

    reads_text = True
    takes_groups = True

    num_buckets: int
    method: Literal["hash", "modulus"] = "hash"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.num_buckets <= 2**32:
            raise self._argument_error(f"num_buckets must be from 1 to 2**32, not {self.num_buckets}.")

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
    """Replaces each number with the id of its range: the count of boundaries at or below the number.

    Missing values are refused. Use it as `columns >> Bucketize([18, 65])`. Only the constructor and `>>` are
    public.

    Args:
        boundaries: The limits between the ranges, in ascending order.
    """

    boundaries: tuple[float, ...]

    def __post_init__(self) -> None:
        count: object = self.boundaries
        super().__post_init__()
        if isinstance(count, int | np.integer) and count > 1:
            log.warning(
                f"Bucketize({count}) makes two buckets: below {count}, and from {count} on. If that is "
                f"meant, write Bucketize([{count}]). For {count} buckets, write QuantileBuckets({count})."
            )
        if not self.boundaries or any(low >= high for low, high in pairwise(self.boundaries)):
            raise self._argument_error(f"boundaries must ascend, and {list(self.boundaries)} don't.")

    def apply(self, column: pa.Array, statistic: None) -> np.ndarray:
        values = as_numbers(column)
        if (row := first_true(np.isnan(values))) is not None:
            raise BadValueError("the value is missing. Put FillMissing before Bucketize.", row)
        return np.digitize(values, self.boundaries)


@dataclass(frozen=True)
class QuantileBuckets(LearningOperator):
    """Replaces each number with the id of its range, where the ranges have equal numbers of training rows.

    A missing value gets the id 0. Each range includes its upper boundary, and equal numbers share a range.
    Use it as `columns >> QuantileBuckets(16)`. Only the constructor and `>>` are public.

    Args:
        num_buckets: The largest number of ranges.
    """

    num_buckets: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= self.num_buckets <= _MAX_QUANTILE_BUCKETS:
            raise self._argument_error(f"num_buckets must be from 2 to {_MAX_QUANTILE_BUCKETS}.")

    def summarise(self, column: pa.Array) -> np.ndarray:
        return as_numbers(column)

    def new_accumulator(self, scratch: Path, budget: Budget) -> ExactQuantiles:
        return ExactQuantiles(scratch)

    def finish(self, accumulator: ExactQuantiles) -> Boundaries:
        quantiles = accumulator.quantiles(self.num_buckets).tolist()
        return Boundaries(tuple(sorted(set(map(_in_either_precision, quantiles)))))

    def apply(self, column: pa.Array, statistic: Boundaries) -> np.ndarray:
        values = as_numbers(column)
        return np.where(np.isnan(values), 0, 1 + np.searchsorted(statistic.values, values))


def _in_either_precision(boundary: float) -> float:
    """The larger of a fraction's values as float32 and as text, if it has few enough digits to be both.

    As float32, 9.99 is 9.98999977. Many rows equal a boundary, and their range must not depend on their type.
    """
    if boundary.is_integer():
        return boundary
    single = np.float32(boundary)
    both = (float(single), float(str(single)))
    return max(both) if boundary in both else boundary


@dataclass(frozen=True)
class Split(Operator):
    """Parses text such as `a|b` or `["a", "b"]` into lists, for a multi-hot feature.

    A column that already holds lists stays as it is. Use it as `columns >> Split() >> Categorify()`, at the
    start of a chain. Only the constructor and `>>` are public.

    Args:
        separator: The text between two items of a list.
    """

    reads_text = True
    must_be_first = True

    separator: str = "|"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.separator:
            raise self._argument_error("the separator can't be empty.")

    def lists(self, column: pa.Array) -> pa.Array:
        """Converts a raw column to lists."""
        return as_lists(column, self.separator)

    def apply(self, column: pa.Array, statistic: None) -> pa.Array:
        """Returns the items unchanged, because `BlockParser` has already split the text."""
        return column


# A feature whose chain ends in one of these is categorical.
CATEGORICAL_OPERATORS = (Bucketize, Categorify, HashBucket, QuantileBuckets)
