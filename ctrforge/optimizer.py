"""HugeCTR's optimizers and learning-rate schedule, as plain data that any engine can follow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from ctrforge.errors import SettingsError

OptimizerKind = Literal["adam", "adagrad", "sgd", "momentum", "nesterov"]
UpdateType = Literal["global", "local"]
KIND_NAMES: dict[OptimizerKind, str] = {
    "adam": "Adam",
    "adagrad": "AdaGrad",
    "sgd": "SGD",
    "momentum": "MomentumSGD",
    "nesterov": "Nesterov",
}
# Ftrl is for HugeCTR scripts only, because HugeCTR's sparse embeddings, which the trainer uses, refuse it.
SCRIPT_KIND_NAMES: dict[Any, str] = {**KIND_NAMES, "ftrl": "Ftrl"}
# What Ftrl adds to the sum of squared gradients under the root: float32's machine epsilon, as in HugeCTR.
FTRL_EPSILON = 2.0**-23


@dataclass(frozen=True)
class Optimizer:
    """An optimizer's kind and hyperparameters.

    With `update_type` "global", momentum keeps moving the embedding rows that are absent from a batch. With
    "local", only the batch's rows are updated.

    HugeCTR has no `embedding_l2`, `weight_decay` or `ema_decay`, and 0 turns each of them off.
    """

    kind: OptimizerKind | Literal["ftrl"] = "adam"
    update_type: UpdateType = "global"
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-7
    momentum: float = 0.9
    # A row in the batch gets this, times the steps since it was last in one, times its weights as a gradient.
    embedding_l2: float = 0.0
    # Decoupled weight decay of the dense layers' matrices, as in AdamW.
    weight_decay: float = 0.0
    # The decay of the moving average of all weights, which scoring and saved models use.
    ema_decay: float = 0.0
    # Ftrl's smoothing of the learning rate, and the strengths of its L1 and L2 penalties.
    beta: float = 0.0
    lambda1: float = 0.0
    lambda2: float = 0.0

    def __post_init__(self) -> None:
        for name in ("beta1", "beta2", "momentum", "ema_decay"):
            if not 0 <= getattr(self, name) < 1:
                raise SettingsError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}.")
        for name in ("beta", "lambda1", "lambda2"):
            if not getattr(self, name) >= 0:
                raise SettingsError(f"{name} must be at least 0, not {getattr(self, name)}.")
        if self.kind == "adam" and self.moves_absent_rows and self.beta1**2 >= self.beta2:
            raise SettingsError(
                f"with beta1 {self.beta1} and beta2 {self.beta2}, Adam moves an absent row further at every "
                "step. Keep beta1 below the square root of beta2."
            )

    @property
    def state_count(self) -> int:
        """How many values the optimizer keeps beside each weight."""
        return {"adam": 2, "ftrl": 2, "sgd": 0}.get(self.kind, 1)

    @property
    def depth(self) -> int:
        """How many values training keeps for each weight: itself, its states and any moving average."""
        return 1 + self.state_count + bool(self.ema_decay)

    @property
    def gradient_gain(self) -> float:
        """How far a gradient of 1 moves a weight in all, at a learning rate of 1.

        It is 0 for Adam, AdaGrad and Ftrl, whose steps don't grow with the gradient.
        """
        if self.kind in ("adam", "adagrad", "ftrl"):
            return 0.0
        return 1.0 if self.kind == "sgd" else 1 / (1 - self.momentum)

    @property
    def moves_absent_rows(self) -> bool:
        """Whether a step also changes the embedding rows that its batch does not look up."""
        return self.update_type == "global" and self.kind in ("adam", "momentum", "nesterov")

    def step_size(self, rate: float, step: int) -> float:
        """The learning rate, with Adam's bias correction folded in. Steps count from 1."""
        if self.kind != "adam":
            return rate
        return rate * math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)

    def ema_decay_at(self, step: int) -> float:
        """The moving average's decay at a step. It starts low, so that the initial weights fade quickly."""
        return min(self.ema_decay, (1 + step) / (10 + step))

    def to_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `hugectr.CreateOptimizer`, with enum members given by name."""
        by_kind: dict[str, dict[str, Any]] = {
            "adam": {"beta1": self.beta1, "beta2": self.beta2, "epsilon": self.epsilon},
            "adagrad": {"initial_accu_value": 0.0, "epsilon": self.epsilon},
            "sgd": {"atomic_update": False},
            "ftrl": {"beta": self.beta, "lambda1": self.lambda1, "lambda2": self.lambda2},
        }
        hyperparameters = by_kind.get(self.kind, {"momentum_factor": self.momentum})
        return {
            "optimizer_type": SCRIPT_KIND_NAMES[self.kind],
            "update_type": self.update_type.title(),
            **hyperparameters,
        }

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Optimizer":
        """The optimizer that keyword arguments of `hugectr.CreateOptimizer` describe."""
        kind = {name: kind for kind, name in SCRIPT_KIND_NAMES.items()}[arguments["optimizer_type"]]
        names = ("beta", "lambda1", "lambda2") if kind == "ftrl" else ("beta1", "beta2", "epsilon")
        return cls(
            kind,
            arguments["update_type"].lower(),
            momentum=arguments.get("momentum_factor", 0.0),
            **{name: arguments[name] for name in names if name in arguments},
        )

    def to_json(self) -> dict[str, Any]:
        """The optimizer as an embedding layer's "optimizer" entry in HugeCTR's graph JSON."""
        arguments = self.to_arguments()
        block = "momentum_sgd_hparam" if self.kind == "momentum" else f"{self.kind}_hparam"
        return {
            "type": arguments.pop("optimizer_type"),
            "update_type": arguments.pop("update_type"),
            block: arguments,
        }

    @staticmethod
    def arguments_in_json(entry: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments of `hugectr.CreateOptimizer` for an "optimizer" entry in a graph's JSON."""
        hyperparameters = {
            name: value
            for key, block in entry.items()
            if key.endswith("_hparam")
            for name, value in block.items()
        }
        return {
            "optimizer_type": entry["type"],
            "update_type": entry.get("update_type", "Local"),
            **hyperparameters,
        }


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule: a linear warm-up, a plateau, then polynomial decay to `end_lr`.

    A `decay_start` of 0 means no decay.
    """

    lr: float = 0.001
    warmup_steps: int = 0
    decay_start: int = 0
    decay_steps: int = 1
    decay_power: float = 2.0
    end_lr: float = 0.0

    def __post_init__(self) -> None:
        if self.decay_power < 1 or self.decay_steps < 1:
            raise SettingsError("decay_power and decay_steps must be at least 1.")

    def scaled_to(self, lr: float) -> "Schedule":
        """The schedule of the same shape whose plateau is at `lr`."""
        return replace(self, lr=lr, end_lr=self.end_lr * lr / self.lr if self.lr else 0.0)

    def rate(self, step: int) -> float:
        """The learning rate at a step. Steps count from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.decay_start == 0 or step <= self.decay_start:
            return self.lr
        remaining = max(0, self.decay_start + self.decay_steps - step) / self.decay_steps
        return max(self.end_lr, self.lr * remaining**self.decay_power)
