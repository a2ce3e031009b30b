"""HugeCTR's optimizers in plain PyTorch."""

import torch

from ctrforge.optimizer import Optimizer


def optimizer_step(
    optimizer: Optimizer, block: torch.Tensor, gradient: torch.Tensor, step_size: float
) -> None:
    """Updates `block` in place. Its second-to-last axis holds the weights, then the optimizer's states."""
    weights, *states = block.unbind(-2)
    if optimizer.kind == "adam":
        m, v = states
        m.mul_(optimizer.beta1).add_((1 - optimizer.beta1) * gradient)
        v.mul_(optimizer.beta2).add_((1 - optimizer.beta2) * gradient * gradient)
        # Unlike torch.optim.Adam, epsilon joins the uncorrected root.
        weights -= step_size * m / (v.sqrt() + optimizer.epsilon)
    elif optimizer.kind == "adagrad":
        (total,) = states
        total += gradient * gradient
        weights -= step_size * gradient / (total.sqrt() + optimizer.epsilon)
    elif optimizer.kind == "sgd":
        weights -= step_size * gradient
    else:
        (velocity,) = states
        change = step_size * gradient
        velocity.mul_(optimizer.momentum).sub_(change)
        weights += velocity if optimizer.kind == "momentum" else optimizer.momentum * velocity - change
