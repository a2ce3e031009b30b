"""Kernels for functions of single values, and for maxima. Each also writes its result's derivative.

The backward pass of all of them is then a multiplication by that derivative.
"""

import math

import numpy as np

from ctrforge.jit.decorators import Floats, Native
from ctrforge.jit.simd import LANES, absolute, load, splat, store, where_positive
from ctrforge.jit.simd_math import exp, if_positive, log1p_below_one

# The functions of `activate`, and then those of `log_or_power`.
SCALE_SHIFT, RELU, ELU, EXP, SIGMOID, SOFTPLUS, TANH, GELU, LOG, POWER = range(10)
# GELU's tanh approximation is x * sigmoid(_GELU_LINEAR * x + _GELU_CUBIC * x^3).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
# Below this size, exp(x) - 1 would lose digits, and its series is taken instead.
_SERIES_LIMIT = 0.125


@Native
def activate(
    rows: int, width: int, kind: int, constants: Floats, x: Floats, stride: int, out: Floats, slopes: Floats
) -> None:
    """Applies the function `kind` to each value. `constants` holds a scale and a shift, or ELU's alpha."""
    zero, one, first, second = splat(0), splat(1), splat(constants[0]), splat(constants[1])
    for i in range(rows):
        for j in range(0, width, LANES):
            value = load(x, i * stride + j, width - j)
            if kind == SCALE_SHIFT:
                result, slope = value * first + second, first
            elif kind == RELU:
                result, slope = where_positive(value, value), where_positive(value, one)
            else:
                inner = value
                if kind == GELU:
                    inner = value * (splat(_GELU_LINEAR) + splat(_GELU_CUBIC) * value * value)
                elif kind == TANH:
                    inner = value + value
                # Only EXP takes a positive power, so nothing else can overflow.
                exponent = inner if kind == EXP else zero - absolute(inner)
                result = slope = power = exp(exponent)
                if kind in (ELU, TANH):
                    series = splat(1 / 6) + exponent * (splat(1 / 24) + exponent * splat(1 / 120))
                    series = exponent * (one + exponent * (splat(1 / 2) + exponent * series))
                    less_one = if_positive(exponent + splat(_SERIES_LIMIT), series, power - one)
                    if kind == ELU:
                        result = if_positive(value, value, first * less_one)
                        slope = if_positive(value, one, first * power)
                    else:
                        result = if_positive(value, zero - less_one, less_one) / (one + power)
                        slope = one - result * result
                elif kind != EXP:
                    share = one / (one + power)
                    result = sigmoid = if_positive(inner, share, power * share)
                    slope = power * share * share
                    if kind == SOFTPLUS:
                        result, slope = where_positive(value, value) + log1p_below_one(power), sigmoid
                    elif kind == GELU:
                        growth = splat(_GELU_LINEAR) + splat(3 * _GELU_CUBIC) * value * value
                        result, slope = value * sigmoid, sigmoid + value * slope * growth
            store(out, i * width + j, result, width - j)
            store(slopes, i * width + j, slope, width - j)


@Native
def log_or_power(
    rows: int, width: int, kind: int, constants: Floats, x: Floats, stride: int, out: Floats, slopes: Floats
) -> None:
    """Takes the logarithm of each value, or raises it to the power `constants[0]`."""
    exponent, one = constants[0], np.float32(1)
    for i in range(rows):
        for j in range(width):
            value = x[i * stride + j]
            if kind == LOG:
                result, slope = np.log(value), one / value
            elif exponent == 2:
                result, slope = value * value, value + value
            elif exponent == -1:
                result, slope = one / value, -one / value / value
            elif exponent == 0:
                result, slope = one, np.float32(0)
            else:
                result, slope = value**exponent, exponent * value ** (exponent - one)
            out[i * width + j], slopes[i * width + j] = result, slope


@Native
def largest(rows: int, count: int, width: int, x: Floats, out: Floats, shares: Floats) -> None:
    """Takes the maximum over the middle axis of `[rows, count, width]`. Equal values share its gradient."""
    for i in range(rows):
        for j in range(width):
            first, last = i * count * width + j, (i + 1) * count * width
            best, ties = x[first], 0
            for at in range(first, last, width):
                if x[at] > best or np.isnan(x[at]):
                    best, ties = x[at], 0
                ties += 1 if x[at] == best else 0
            out[i * width + j] = best
            for at in range(first, last, width):
                shares[at] = (1 if x[at] == best else 0) / ties
