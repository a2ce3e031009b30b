"""Platt scaling: the scale and the shift of the logits that give the lowest log loss."""

from collections.abc import Callable, Iterable

import numpy as np

# Starts a pass over one label's rows. Each chunk has labels, logits, and weights whose overall mean is 1.
ReadLogits = Callable[[], Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]]

_MAX_PASSES = 200
# The fit ends when a Newton step would lower the summed loss by less than about this.
_TOLERANCE = 1e-9
# The most that one step changes either parameter. Far from the optimum, Newton's steps can be huge.
_MAX_STEP = 4.0


def logits_of(probabilities: np.ndarray) -> np.ndarray:
    """The float64 logits of float32 probabilities. Those of 0 and 1 are made finite."""
    limits = np.finfo(np.float32)
    clipped = np.clip(probabilities.astype(np.float64), limits.tiny, 1 - float(limits.epsneg))
    return np.log(clipped) - np.log1p(-clipped)


def fit_scale_and_shift(read: ReadLogits, fits_scale: bool = True) -> tuple[float, float]:
    """Fits `scale * logit + shift` to rows of both classes, by Newton's method in constant memory.

    A standard normal prior holds the scale near 1. That matters only for few rows, and keeps the scale finite
    if the logits separate the classes. The shift is free, so the mean score comes to equal the mean label.
    """
    free = slice(0 if fits_scale else 1, 2)
    best = np.array([1.0, 0.0])
    step = np.zeros(2)
    best_loss = np.inf
    for _ in range(_MAX_PASSES):
        loss, gradient, hessian = _objective(read, best + step)
        if loss < best_loss:
            best, best_loss, best_gradient = best + step, loss, gradient
            step[free] = -np.linalg.solve(hessian[free, free], gradient[free])
            step /= max(np.abs(step).max() / _MAX_STEP, 1)
        else:
            step /= 2
        if -best_gradient @ step < _TOLERANCE:
            break
    return float(best[0]), float(best[1])


def _objective(read: ReadLogits, parameters: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The summed log loss with the prior's penalty, and its gradient and Hessian by the scale and shift."""
    loss = (parameters[0] - 1) ** 2 / 2
    gradient = np.array([parameters[0] - 1, 0])
    hessian = np.diag([1, 1e-12])  # stays invertible even if every score is saturated
    for labels, logits, weights in read():
        inputs = np.stack([logits, np.ones(len(logits))])
        calibrated = parameters @ inputs
        softplus = np.logaddexp(0, calibrated)
        scores = np.exp(calibrated - softplus)
        loss += weights @ (softplus - labels * calibrated)
        gradient += inputs @ (weights * (scores - labels))
        hessian += (inputs * (weights * scores * (1 - scores))) @ inputs.T
    return float(loss), gradient, hessian
