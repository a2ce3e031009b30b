"""The kernels of the cross-entropy losses. Each gives the rows' losses, and their derivatives by the logits.

A label of NaN is missing, and its loss and derivative are 0.
"""

import numpy as np

from ctrforge.jit.decorators import Floats, Native, inline


@inline
def _softplus_and_sigmoid(x: np.float32) -> tuple[np.float32, np.float32]:
    zero, one = np.float32(0), np.float32(1)
    exp_minus_abs = np.exp(-abs(x))
    softplus = (x if x > zero else zero) + np.log1p(exp_minus_abs)
    return softplus, (one if x > zero else exp_minus_abs) / (one + exp_minus_abs)


@inline
def _loss_and_derivative(x: np.float32, y: np.float32, factor: np.float32) -> tuple[np.float32, np.float32]:
    zero, one = np.float32(0), np.float32(1)
    if np.isnan(y):
        return zero, zero
    exp_minus_abs = np.exp(-abs(x))
    loss = (x if x > zero else zero) - x * y + np.log1p(exp_minus_abs)
    return factor * loss, factor * ((one if x > zero else exp_minus_abs) / (one + exp_minus_abs) - y)


@Native
def binary_cross_entropy(
    rows: int,
    width: int,
    logits: Floats,
    stride: int,
    labels: Floats,
    label_stride: int,
    factors: Floats,
    losses: Floats,
    derivatives: Floats,
    skips_negative_labels: int,
) -> None:
    """Sums the binary cross-entropies of each row's `width` labels, each times its factor."""
    for i in range(rows):
        losses[i] = 0
        for j in range(width):
            y = labels[i * label_stride + j]
            if skips_negative_labels and y < -0.5:
                y = np.float32(np.nan)
            loss, derivatives[i * width + j] = _loss_and_derivative(logits[i * stride + j], y, factors[j])
            losses[i] += loss


@Native
def entire_space(
    rows: int,
    logits: Floats,
    stride: int,
    labels: Floats,
    label_stride: int,
    factors: Floats,
    losses: Floats,
    derivatives: Floats,
) -> None:
    """Computes ESMM's loss from the logits of a click and of a conversion given a click."""
    for i in range(rows):
        first, second = logits[i * stride], logits[i * stride + 1]
        click, conversion = labels[i * label_stride], labels[i * label_stride + 1]
        if click == 0 and np.isnan(conversion):
            conversion = np.float32(0)
        inner, conversion_rate = _softplus_and_sigmoid(second)
        outer, slope = _softplus_and_sigmoid(inner - first)
        click_loss, by_first = _loss_and_derivative(first, click, factors[0])
        joint_loss, by_joint = _loss_and_derivative(second - outer, conversion, factors[1])
        losses[i] = click_loss + joint_loss
        derivatives[2 * i] = by_first + by_joint * slope
        derivatives[2 * i + 1] = by_joint * (np.float32(1) - slope * conversion_rate)
