"""Selection, reductions, exponentials and logarithms for the SIMD vectors of simd.py.

numba's cache does not notice an edit to this file, so delete the `__pycache__` folders after one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ctrforge.jit.simd import FLOATS, LANES, emit_fma

_INT32 = ir.IntType(32)
_INTEGERS = ir.VectorType(_INT32, LANES)
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Below this range an exponential is nearly denormal, which slows some processors. Above it, it overflows.
_EXP_RANGE = -87.0, 89.0


def _floats(value: float) -> Any:
    return FLOATS([value] * LANES)


def _integers(value: int) -> Any:
    return _INTEGERS([value] * LANES)


def _emit_polynomial(builder: Any, x: Any, coefficients: Sequence[float]) -> Any:
    """Emits Horner's rule. The coefficients begin with the constant term."""
    total = _floats(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = emit_fma(builder, total, x, _floats(coefficient))
    return total


def _emit_larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_across_lanes(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Emits a reduction whose result is in every lane. Its order is the same on every processor."""
    for bit in (8, 4, 2, 1):
        partners = builder.shuffle_vector(vector, vector, _INTEGERS([lane ^ bit for lane in range(LANES)]))
        vector = combine(vector, partners)
    return vector


@intrinsic
def lane_sum(typing_context: Any, vector: Any) -> Any:
    """Returns a vector that has the sum of the lanes in every lane."""
    return vector(vector), lambda _, builder, __, arguments: _emit_across_lanes(
        builder, arguments[0], builder.fadd
    )


@intrinsic
def lane_max(typing_context: Any, vector: Any) -> Any:
    """Returns a vector that has the largest lane in every lane."""
    return vector(vector), lambda _, builder, __, arguments: _emit_across_lanes(
        builder, arguments[0], lambda a, b: _emit_larger(builder, a, b)
    )


@intrinsic
def maximum(typing_context: Any, a: Any, b: Any) -> Any:
    """Returns the larger of two vectors in each lane, and `b` where either is NaN."""
    return a(a, b), lambda _, builder, __, arguments: _emit_larger(builder, *arguments)


@intrinsic
def if_positive(typing_context: Any, test: Any, then: Any, otherwise: Any) -> Any:
    """Returns `then` in the lanes where `test` is above 0 or NaN, and `otherwise` in the rest."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_unordered(">", arguments[0], FLOATS(None)), *arguments[1:])

    return test(test, then, otherwise), generate


@intrinsic
def first_lanes(typing_context: Any, vector: Any, count: Any, rest: Any) -> Any:
    """Returns the first `count` lanes of `vector`, followed by the other lanes of `rest`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        limit = builder.insert_element(_INTEGERS(None), builder.trunc(arguments[1], _INT32), _INT32(0))
        limits = builder.shuffle_vector(limit, limit, _integers(0))
        is_first = builder.icmp_signed("<", _INTEGERS(list(range(LANES))), limits)
        return builder.select(is_first, arguments[0], arguments[2])

    return vector(vector, types.int64, rest), generate


@intrinsic
def exp(typing_context: Any, vector: Any) -> Any:
    """Returns e to the power of each lane, within about one unit in the last place, and 0 below -87."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lowest, highest = map(_floats, _EXP_RANGE)
        is_tiny = builder.fcmp_ordered("<", arguments[0], lowest)
        x = builder.select(is_tiny, FLOATS(None), arguments[0])
        x = builder.select(builder.fcmp_ordered(">", x, highest), highest, x)
        # x = n ln 2 + r. Adding 1.5 * 2**23 rounds n, and leaves it in the sum's lowest bits.
        rounder = _floats(1.5 * 2**_MANTISSA_BITS)
        shifted = emit_fma(builder, x, _floats(1 / math.log(2)), rounder)
        n = builder.fsub(shifted, rounder)
        r = emit_fma(builder, n, _floats(-_LN2_LOW), emit_fma(builder, n, _floats(-_LN2_HIGH), x))
        # 2**n itself may be too large for a float, so this is twice the series times 2**(n - 1).
        series = _emit_polynomial(builder, r, [2 / math.factorial(power) for power in range(8)])
        exponent = builder.add(builder.bitcast(shifted, _INTEGERS), _integers(_EXPONENT_BIAS - 1))
        power = builder.bitcast(builder.shl(exponent, _integers(_MANTISSA_BITS)), FLOATS)
        return builder.select(is_tiny, FLOATS(None), builder.fmul(series, power))

    return vector(vector), generate


@intrinsic
def log1p_below_one(typing_context: Any, vector: Any) -> Any:
    """Returns ln(1 + x) of each lane x, which must be from 0 to 1."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # ln(1 + x) = 2 atanh(s), where s is at most a third.
        s = builder.fdiv(arguments[0], builder.fadd(arguments[0], _floats(2)))
        series = _emit_polynomial(builder, builder.fmul(s, s), [2 / (2 * n + 1) for n in range(8)])
        return builder.fmul(s, series)

    return vector(vector), generate
