"""Converts a script's optimizers to the engine's."""

from typing import Any

from ctrforge.compat.errors import unsupported
from ctrforge.compat.limits import warn_once
from ctrforge.optimizer import SCRIPT_KIND_NAMES, Optimizer


def as_optimizer(arguments: dict[str, Any]) -> Optimizer:
    """Converts the arguments of `CreateOptimizer` to an Optimizer, and warns of HugeCTR's pitfalls."""
    if arguments["optimizer_type"] not in SCRIPT_KIND_NAMES.values():
        raise unsupported(f"Optimizer_t.{arguments['optimizer_type']}")
    if arguments["update_type"] == "LazyGlobal":
        raise unsupported("Update_t.LazyGlobal")
    if arguments["optimizer_type"] == "AdaGrad" and arguments.get("initial_accu_value"):
        warn_once(
            "initial_accu_value is taken as 0. HugeCTR writes it byte by byte, so below 1 it is 0 there too."
        )
    optimizer = Optimizer.from_arguments(arguments)
    # HugeCTR's global updates divide the gradient by these. The Optimizer has already refused a beta2 of 0.
    divisors = {"adam": ("beta1", optimizer.beta1), "momentum": ("momentum_factor", optimizer.momentum)}
    name, value = divisors.get(optimizer.kind, ("", 1))
    if optimizer.moves_absent_rows and not value:
        warn_once(
            f"on HugeCTR, {SCRIPT_KIND_NAMES[optimizer.kind]} with Update_t.Global and {name} 0 gives NaN. "
            f"Raise {name}, or use Update_t.Local."
        )
    return optimizer
