"""HugeCTR's optimizers in plain PyTorch."""

import torch

from ctrforge.optimizer import FTRL_EPSILON, Optimizer


def optimizer_step(
    optimizer: Optimizer, block: torch.Tensor, gradient: torch.Tensor, step_size: float
) -> None:
    """Takes one optimizer step in place. `block`'s second-to-last axis holds weights, then their states."""
    weights, *states = block.unbind(-2)
    match optimizer.kind:
        case "adam":
            m, v = states
            m.mul_(optimizer.beta1).add_((1 - optimizer.beta1) * gradient)
            v.mul_(optimizer.beta2).add_((1 - optimizer.beta2) * gradient * gradient)
            # Unlike torch.optim.Adam, HugeCTR adds epsilon to the root before the bias correction.
            weights -= step_size * m / (v.sqrt() + optimizer.epsilon)
        case "adagrad":
            (total,) = states
            total += gradient * gradient
            weights -= step_size * gradient / (total.sqrt() + optimizer.epsilon)
        case "sgd":
            weights -= step_size * gradient
        case "momentum":
            (velocity,) = states
            velocity.mul_(optimizer.momentum).sub_(step_size * gradient)
            weights += velocity
        case "nesterov":
            (velocity,) = states
            change = step_size * gradient
            velocity.mul_(optimizer.momentum).sub_(change)
            weights += optimizer.momentum * velocity - change
        case "ftrl":
            if not step_size:  # the rule divides by the rate, which is 0 for frozen weights
                return
            z, n = states
            old_root = (n + FTRL_EPSILON).sqrt()
            n += gradient * gradient
            root = (n + FTRL_EPSILON).sqrt()
            z += gradient - weights * (root - old_root) / step_size
            shrunk = torch.nn.functional.softshrink(-z, optimizer.lambda1)
            weights.copy_(shrunk / ((root + optimizer.beta) / step_size + optimizer.lambda2))
        case _:
            raise NotImplementedError(f"the reference backend has no {optimizer.kind} optimizer")


def l2_strength(optimizer: Optimizer, steps: torch.Tensor, step_size: float) -> torch.Tensor:
    """Returns the factor of a row's weights in its gradient, `steps` steps after it was last in a batch.

    It is capped where it would carry the row past zero, as SGD could after a long absence.
    """
    strength = optimizer.embedding_l2 * steps
    return strength / (strength * step_size * optimizer.gradient_gain).clamp(min=1)
