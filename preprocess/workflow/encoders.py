"""Count encoding and target encoding, which replace a category with a statistic of its training rows."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from preprocess.workflow.columns import Columns
from preprocess.workflow.operators import Operator
from preprocess.workflow.statistics import Encoding

_MAX_FOLDS = 256


@dataclass(frozen=True)
class Encoder(Operator):
    """An operator that learns one number for each category, from the count of its rows and their labels."""

    reads_text = True
    must_be_first = True
    takes_groups = True

    @abstractmethod
    def encode(self, counts: np.ndarray, sums: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
        """The numbers for categories with these counts of rows and sums of labels, given the mean label."""

    def apply(self, column: pa.Array, statistic: Encoding) -> np.ndarray:
        """The number of each category. `column` holds its position among the learned ones, or -1."""
        return statistic.values[column.to_numpy()].astype(np.float64)


@dataclass(frozen=True)
class JoinGroupby(Encoder):
    """Count encoding: replaces a category with its number of training rows. The feature is `COLUMN_count`.

    An unseen category has the count 0, and a missing value is a category. Use it as
    `["user", ["user", "site"]] >> JoinGroupby() >> LogOp()`, where an inner list counts combinations. Only
    the constructor and `>>` are public.

    Args:
        stats: The statistics to compute. Only "count" is supported.
        leave_one_out: Whether a training row counts only the other rows. A rare category then has the same
            counts in training as in scoring, where a row is not among those counted.
    """

    stats: tuple[Literal["count"], ...] = ("count",)
    leave_one_out: bool = False

    def applied_to(self, columns: Columns) -> Columns:
        return columns.with_features(each.then(self, f"{each.name}_count") for each in columns.features)

    def encode(self, counts: np.ndarray, sums: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
        return counts


@dataclass(frozen=True)
class TargetEncoding(Encoder):
    """Replaces a category with the smoothed mean label of its rows. The feature is `TE_COLUMN_TARGET`.

    A training row gets the mean of other rows only, so it never sees its own label. Any other row gets the
    mean of all training rows. Use it as `["user", ["user", "site"]] >> TargetEncoding("click")`, where an
    inner list encodes combinations. Only the constructor and `>>` are public.

    Args:
        target: The name of the label.
        kfold: The number of random folds. A training row gets the mean of the folds that it is not in.
        fold_seed: The random seed of the folds.
        p_smooth: Each category's mean is pulled towards the mean of all rows, as if by this many rows.
        time: A column of times. With it, periods take the place of folds, and a training row gets the mean
            of the periods before its own. Scoring doesn't need the column.
        periods: With `time`, the number of periods, which have equal numbers of rows.
    """

    target: str
    kfold: int = 3
    fold_seed: int = 42
    p_smooth: float = 20.0
    time: str | None = None
    periods: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (2 <= self.kfold <= _MAX_FOLDS and 2 <= self.periods <= _MAX_FOLDS):
            raise self._argument_error(f"kfold and periods must be from 2 to {_MAX_FOLDS}.")
        if min(self.p_smooth, self.fold_seed) < 0:
            raise self._argument_error("p_smooth and fold_seed can't be negative.")

    def applied_to(self, columns: Columns) -> Columns:
        return columns.with_features(
            feature.then(self, f"TE_{feature.name}_{self.target}") for feature in columns.features
        )

    def encode(self, counts: np.ndarray, sums: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
        weights = counts + self.p_smooth
        return np.where(counts > 0, (sums + self.p_smooth * prior) / np.maximum(weights, 1), prior)
