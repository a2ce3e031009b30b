"""The linear and normalisation layers, which apply learned weights to each row."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrforge.errors import GraphError
from ctrforge.graph.initializers import Constant, TruncatedNormal, Uniform, distribution
from ctrforge.graph.layers.base import Layer, Shape, Weight, block_size_objection, check_rank, check_size


@dataclass(frozen=True)
class InnerProduct(Layer):
    """A fully connected layer: `x @ W + b` on the last axis."""

    stem = "fc"
    json_block = "fc_param"

    num_output: int
    weight_init_type: str = "Default"
    bias_init_type: str = "Default"

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_size("the width", self.num_output)
        return [(*inputs[0][:-1], self.num_output)]

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        return "it takes tensors of at most 3 axes" if len(inputs[0]) > 3 else None

    def weights(self, *inputs: Shape) -> list[Weight]:
        fan_in = inputs[0][-1]
        fan_out = self.num_output
        default_bias = TruncatedNormal(math.sqrt(1 / fan_out))
        return [
            Weight((fan_in, fan_out), distribution(self.weight_init_type, fan_in, fan_out, "XavierNorm")),
            Weight((fan_out,), distribution(self.bias_init_type, 0, fan_out, default_bias)),
        ]


@dataclass(frozen=True)
class MLP(Layer):
    """Several fully connected layers, each with an optional ReLU, fused into one layer.

    `activations` and `biases` have an entry for each width. A bias that is turned off is still stored.
    """

    stem = "mlp"
    json_block = "mlp_param"

    num_outputs: tuple[int, ...]
    activations: tuple[str, ...]
    biases: tuple[bool, ...]
    weight_init_type: str = "Default"
    bias_init_type: str = "Default"

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_rank(inputs[0], 2)
        for width in self.num_outputs or [0]:
            check_size("a width", width)
        if not len(self.num_outputs) == len(self.activations) == len(self.biases):
            raise GraphError(
                f"it has {len(self.num_outputs)} widths, but {len(self.activations)} activations and "
                f"{len(self.biases)} biases."
            )
        return [(inputs[0][0], self.num_outputs[-1])]

    def weights(self, *inputs: Shape) -> list[Weight]:
        weights = []
        sizes = itertools.pairwise([inputs[0][1], *self.num_outputs])
        for (fan_in, fan_out), has_bias in zip(sizes, self.biases, strict=True):
            default = Uniform(math.sqrt(1 / fan_in))
            weight_init, bias_init = (
                "Default" if name == "Uniform" else name
                for name in (self.weight_init_type, self.bias_init_type)
            )
            weights.append(Weight((fan_in, fan_out), distribution(weight_init, fan_in, fan_out, default)))
            bias = distribution(bias_init, 0, fan_out, default)
            weights.append(Weight((fan_out,), bias, is_regularized=not has_bias))
        return weights

    def to_arguments(self) -> dict[str, Any]:
        # HugeCTR sizes a Slice of this layer's output by `num_output`.
        return {**super().to_arguments(), "num_output": self.num_outputs[-1]}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Layer:
        count = len(arguments.get("num_outputs", ()))
        activations = arguments.get("activations") or [arguments.get("act_type", "Relu")] * count
        details = {
            "activations": ["Relu" if name == "Relu" else "Non" for name in activations],
            "biases": arguments.get("biases") or [arguments.get("use_bias", True)] * count,
        }
        return super().from_arguments({"num_outputs": (), **arguments, **details})

    def to_json(self) -> dict[str, Any]:
        entry = super().to_json()
        entry["mlp_param"]["activations"] = [name.replace("Non", "None") for name in self.activations]
        return entry

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Layer:
        names = {"activation": "act_type", "weight_init": "weight_init_type", "bias_init": "bias_init_type"}
        return cls.from_arguments({names.get(key, key): value for key, value in entry["mlp_param"].items()})


@dataclass(frozen=True)
class WeightMultiply(Layer):
    """Multiplies each input column by a learned vector. `weight_dims` is (columns, the vectors' width)."""

    stem = "weight_multiply"

    weight_dims: tuple[int, int]
    weight_init_type: str = "Default"

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        columns, width = self.weight_dims
        check_size("the width", width)
        check_rank(inputs[0], 2)
        if inputs[0][1] != columns:
            raise GraphError(f"it has weights for {columns} columns, but its input has {inputs[0][1]}.")
        return [(inputs[0][0], columns * width)]

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        return block_size_objection(self.weight_dims[1])

    def weights(self, *inputs: Shape) -> list[Weight]:
        columns, width = self.weight_dims
        initial = distribution(self.weight_init_type, columns, columns * width, "XavierUniform")
        return [Weight(self.weight_dims, initial)]


@dataclass(frozen=True)
class _Normalisation(Layer):
    """The base of the normalisation layers, which learn a scale (gamma) and a shift (beta) per column."""

    eps: float = 1e-5
    gamma_init_type: str = "Default"
    beta_init_type: str = "Default"

    def weights(self, *inputs: Shape) -> list[Weight]:
        if not self.eps > 0:
            raise GraphError(f"eps must be above 0, not {self.eps!r}.")
        gamma = 0.0 if self.gamma_init_type == "Zero" else 1.0
        beta = 0.0
        return [Weight(inputs[0][-1:], Constant(value), is_regularized=False) for value in (gamma, beta)]


@dataclass(frozen=True)
class LayerNorm(_Normalisation):
    """Layer normalisation over the last axis."""

    stem = "layernorm"
    json_block = "ln_param"

    def hugectr_caveat(self, *inputs: Shape) -> str | None:
        width = inputs[0][-1]
        problems = []
        if width > 32 and width % 32:
            problems.append(f"it trains scales and shifts in groups of 32, and so not the last {width % 32}")
        # The backward kernel sums over up to 16 warps by halving, which needs a power of two of them.
        if min(width // 32, 16) not in (1, 2, 4, 8, 16):
            problems.append(f"the gradient of its input is unreliable at a width of {width}")
        return "; ".join(problems) or None


@dataclass(frozen=True)
class BatchNorm(_Normalisation):
    """Batch normalisation. `factor` is the weight of each batch in the running mean and variance."""

    stem = "batchnorm"
    json_block = "bn_param"

    factor: float = 1.0

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_rank(inputs[0], 2)
        if not 0 <= self.factor <= 1:
            raise GraphError(f"the momentum must be from 0 to 1, not {self.factor!r}.")
        return [inputs[0]]
