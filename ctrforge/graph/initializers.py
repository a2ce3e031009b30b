"""HugeCTR's initial weight distributions."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from ctrforge.errors import GraphError, listing

# The DSL's names for the members of hugectr.Initializer_t.
Initializer = Literal["default", "uniform", "xavier_norm", "xavier_uniform", "zero"]
# The standard deviation of a unit normal that is cut off at ±2.
_TRUNCATED_STD = 0.87962566103423978


@dataclass(frozen=True)
class Constant:
    """A distribution that always gives `value`."""

    value: float

    def sample(self, random: np.random.Generator, count: int) -> np.ndarray:
        return np.full(count, self.value)


@dataclass(frozen=True)
class Uniform:
    """The uniform distribution between `-limit` and `limit`."""

    limit: float

    def sample(self, random: np.random.Generator, count: int) -> np.ndarray:
        return random.uniform(-self.limit, self.limit, count)


@dataclass(frozen=True)
class TruncatedNormal:
    """A normal distribution around 0, whose values beyond `cut` times `sigma` are drawn again."""

    sigma: float
    cut: float = 2

    def sample(self, random: np.random.Generator, count: int) -> np.ndarray:
        values = random.standard_normal(count)
        while (outside := np.abs(values) > self.cut).any():
            values[outside] = random.standard_normal(int(outside.sum()))
        return values * self.sigma


Distribution = Constant | Uniform | TruncatedNormal


def hugectr_initializer_name(name: Initializer) -> str:
    """Converts the DSL's name for an initializer into HugeCTR's, such as "xavier_norm" to "XavierNorm"."""
    return str(name).title().replace("_", "")


def distribution(name: str, fan_in: int, fan_out: int, default: Distribution | str) -> Distribution:
    """Returns the distribution that HugeCTR's initializer of this name gives a weight.

    `default` is the layer's own choice for "Default": a distribution, or another initializer's name.
    """
    chosen = default if name == "Default" else name
    if not isinstance(chosen, str):
        return chosen
    variance = 2 / (fan_in + fan_out)
    choices: dict[str, Distribution] = {
        "Uniform": Uniform(1 / (fan_in + fan_out)),
        "XavierNorm": TruncatedNormal(math.sqrt(variance) / _TRUNCATED_STD),
        "XavierUniform": Uniform(math.sqrt(3 * variance)),
        "Zero": Constant(0.0),
    }
    if chosen not in choices:
        raise GraphError(
            f"there is no initializer {name.lower()!r}. Choose from {listing(get_args(Initializer))}."
        )
    return choices[chosen]
