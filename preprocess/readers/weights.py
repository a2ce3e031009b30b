"""Converts a raw column to row weights."""

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import bad_weight_message, bad_weights, first_true
from preprocess.readers.values import BadValueError, Decimal, as_numbers


def as_weights(column: pa.Array, decimal: Decimal) -> np.ndarray:
    """Converts a column to float64 weights, which must all be present, at least 0, and fit in float32."""
    values = as_numbers(column, decimal, allows_infinite=True, is_feature=False)
    wrong = bad_weights(values)
    if (row := first_true(wrong)) is not None:
        raise BadValueError(bad_weight_message(values[row]), row, wrong)
    return values
