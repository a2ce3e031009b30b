"""HugeCTR's initial weight distributions."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ctrforge.errors import GraphError, listing

Initializer = Literal["default", "uniform", "xavier_norm", "xavier_uniform", "zero"]
JSON_NAMES: dict[Initializer, str] = {
    "default": "Default",
    "uniform": "Uniform",
    "xavier_norm": "XavierNorm",
    "xavier_uniform": "XavierUniform",
    "zero": "Zero",
}
# The standard deviation of a unit normal that is cut off at two.
_TRUNCATED_STD = 0.87962566103423978


@dataclass(frozen=True)
class Uniform:
    limit: float

    def sample(self, random: np.random.Generator, count: int) -> np.ndarray:
        return random.uniform(-self.limit, self.limit, count)


@dataclass(frozen=True)
class TruncatedNormal:
    sigma: float

    def sample(self, random: np.random.Generator, count: int) -> np.ndarray:
        values = random.standard_normal(count)
        while (outside := np.abs(values) > 2).any():
            values[outside] = random.standard_normal(int(outside.sum()))
        return values * self.sigma


Distribution = Uniform | TruncatedNormal


def distribution(
    name: Initializer, fan_in: int, fan_out: int, default: Distribution | Initializer
) -> Distribution:
    chosen = default if name == "default" else name
    if not isinstance(chosen, str):
        return chosen
    variance = 2 / (fan_in + fan_out)
    choices: dict[str, Distribution] = {
        "uniform": Uniform(1 / (fan_in + fan_out)),
        "xavier_norm": TruncatedNormal(math.sqrt(variance) / _TRUNCATED_STD),
        "xavier_uniform": Uniform(math.sqrt(3 * variance)),
        "zero": Uniform(0.0),
    }
    if chosen not in choices:
        raise GraphError(f"there is no initializer {name!r}. Choose from {listing(JSON_NAMES)}.")
    return choices[chosen]


def initializers_to_json(**chosen: Initializer) -> dict[str, str]:
    return {key: JSON_NAMES[name] for key, name in chosen.items() if name != "default"}


def initializer_from_json(name: str | None) -> Initializer:
    return {json_name: ours for ours, json_name in JSON_NAMES.items()}[name or "Default"]
