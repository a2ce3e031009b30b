"""HugeCTR's optimizers and learning-rate schedule, as plain data that any engine can follow."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from ctrforge.errors import SettingsError

OptimizerKind = Literal["adam", "adagrad", "sgd", "momentum", "nesterov"]
UpdateType = Literal["global", "local"]


@dataclass(frozen=True)
class Optimizer:
    """With `update_type` "global", momentum keeps moving the rows that a batch doesn't touch."""

    kind: OptimizerKind = "adam"
    update_type: UpdateType = "global"
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-7
    momentum: float = 0.9

    def __post_init__(self) -> None:
        for name in ("beta1", "beta2", "momentum"):
            if not 0 <= getattr(self, name) < 1:
                raise SettingsError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}.")
        if self.kind == "adam" and self.moves_absent_rows and self.beta1**2 >= self.beta2:
            raise SettingsError(
                f"with beta1 {self.beta1} and beta2 {self.beta2}, Adam moves an absent row further at every "
                "step. Keep beta1 below the square root of beta2."
            )

    @property
    def state_count(self) -> int:
        """How many values the optimizer keeps beside each weight."""
        return {"adam": 2, "sgd": 0}.get(self.kind, 1)

    @property
    def moves_absent_rows(self) -> bool:
        return self.update_type == "global" and self.kind in ("adam", "momentum", "nesterov")

    def step_size(self, rate: float, step: int) -> float:
        """The learning rate, with Adam's bias correction folded in. Steps count from 1."""
        if self.kind != "adam":
            return rate
        return rate * math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)

    def to_json(self) -> dict[str, Any]:
        adam = {"beta1": self.beta1, "beta2": self.beta2, "epsilon": self.epsilon}
        name, block, values = {
            "adam": ("Adam", "adam_hparam", adam),
            "adagrad": ("AdaGrad", "adagrad_hparam", {"initial_accu_value": 0.0, "epsilon": self.epsilon}),
            "sgd": ("SGD", "sgd_hparam", {"atomic_update": False}),
            "momentum": ("MomentumSGD", "momentum_sgd_hparam", {"momentum_factor": self.momentum}),
            "nesterov": ("Nesterov", "nesterov_hparam", {"momentum_factor": self.momentum}),
        }[self.kind]
        return {"type": name, "update_type": self.update_type.title(), block: values}


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, a plateau, then polynomial decay. A `decay_start` of 0 means no decay."""

    lr: float = 0.001
    warmup_steps: int = 0
    decay_start: int = 0
    decay_steps: int = 1
    decay_power: float = 2.0
    end_lr: float = 0.0

    def rate(self, step: int) -> float:
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.decay_start == 0 or step <= self.decay_start:
            return self.lr
        remaining = max(0, self.decay_start + self.decay_steps - step) / self.decay_steps
        return max(self.end_lr, self.lr * remaining**self.decay_power)
