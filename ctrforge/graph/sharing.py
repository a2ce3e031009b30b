"""The DSL's functions that use weights twice, and that hand a tensor out of a model."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec, TypeVar

from ctrforge.errors import GraphError
from ctrforge.graph.layers.routing import Reshape
from ctrforge.graph.tensor import Tensor, apply, as_tensor, with_shape
from ctrforge.graph.tracing import current_trace

P = ParamSpec("P")
R = TypeVar("R")


def shared(function: Callable[P, R]) -> Callable[P, R]:
    """Wraps a function of tensors, so that its later calls use the weights that its first call made.

    It takes any function that makes layers, such as `lambda v: mlp(v, [64, 16])`.
    """
    if not callable(function):
        raise GraphError(
            f"shared: it takes a function, but got {function!r}.", "Write shared(lambda v: linear(v, 8))."
        )

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        with current_trace().sharing(call):
            return function(*arguments, **keywords)

    return call


def output(x: Tensor, name: str) -> Tensor:
    """Names a tensor that scoring can return beside the score, flattened to one vector a row. Returns `x`.

    Arguments:
        x: the tensor, such as a tower's vector.
        name: the output's name, of letters, digits and underscores.
    """
    trace = current_trace()
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise GraphError(
            f"output: {name!r} is no name.", "Use a letter, then letters, digits or underscores."
        )
    if name in trace.outputs or re.fullmatch(r"score(_.*)?", name):
        raise GraphError(f"output: the name {name!r} is taken.", "Choose another.")
    if as_tensor(x, "output").empty:
        raise GraphError(f"output: {name!r} has no columns.", "Test `tensor.empty`, and leave it out.")
    call = apply(Reshape(math.prod(x.spec.shape)), x)[0].spec.call
    assert call
    flat = Tensor((1, math.prod(x.spec.shape)), replace(call, output=name))
    trace.outputs[name] = flat
    return with_shape(flat, x.shape)
