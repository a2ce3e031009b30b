"""Finds a probability in the place of a logit, by following the range of each value through the layers."""

import functools
from collections.abc import Sequence

import numpy as np

from ctrforge.errors import GraphError
from ctrforge.graph.layers import attention, elementwise, embedded_only, routing
from ctrforge.graph.tensor import LayerCall, Tensor


def refuse_probabilities(logits: Tensor, reader: str, limit: float = np.finfo(np.float64).max) -> None:
    """Raises GraphError if any of the `logits` always lies between 0 and `limit`.

    A loss would apply a second sigmoid to such a value, and the model would never score below 0.5.
    """
    low, high = _bounds_of(logits)
    if ((low >= 0) & (high <= limit)).any():
        raise GraphError(
            f"{reader}: it takes logits, but got a probability: a sigmoid or a softmax, or a product, sum "
            "or mean of them.",
            "Return the value from before the sigmoid or softmax. For sigmoid(a) * sigmoid(b), return "
            "joint_logit(a, b). For any other probability p, return log(p) - log(1 - p).",
        )


def _bounds_of(result: Tensor) -> np.ndarray:
    """The least and the greatest value that each element of a tensor can have, as `[2, *shape]`."""
    calls: set[LayerCall] = set()
    pending = [result]
    while pending:
        call = pending.pop().spec.call
        if call is not None and call not in calls:
            calls.add(call)
            pending += call.inputs
    known: dict[LayerCall, Sequence[np.ndarray] | None] = {}

    def bounds(tensor: Tensor) -> np.ndarray:
        outputs = tensor.spec.call and known[tensor.spec.call]
        found = outputs[tensor.spec.position % len(outputs)] if outputs else np.array([-np.inf, np.inf])
        shape = (2, *tensor.spec.shape)
        if found.ndim == 1:  # one range for all elements
            return np.broadcast_to(found.reshape(2, *[1] * len(tensor.spec.shape)), shape)
        return found.reshape(shape)

    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        for call in sorted(calls, key=lambda call: call.order):
            known[call] = _output_bounds(call, list(map(bounds, call.inputs)))
    return bounds(result)


def _output_bounds(call: LayerCall, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray] | None:
    """The bounds of a layer's outputs, or None if they are not known. NaN also stands for no bound."""
    match layer := call.layer:
        case elementwise.Sigmoid() | elementwise.Softmax():
            return [np.array([0.0, 1.0])]
        case elementwise.Add():
            return [functools.reduce(np.add, inputs)]
        case elementwise.Sub():
            return [inputs[0] - inputs[1][::-1]]
        case elementwise.ElementwiseMultiply():
            return [functools.reduce(_product, inputs)]
        case embedded_only.ScaleShift():
            return [np.sort(inputs[0] * layer.scale + layer.shift, axis=0)]
        case embedded_only.Power() if (inputs[0] >= 0).all():
            return [np.sort(inputs[0] ** layer.exponent, axis=0)]
        case embedded_only.Exp():
            return [np.exp(inputs[0])]
        case embedded_only.Tanh():
            return [np.tanh(inputs[0])]
        case embedded_only.Maximum():
            return [np.maximum(*inputs)]
        case embedded_only.ReduceMax():
            return [inputs[0].max(layer.axis + 1)]
        case attention.MatrixMultiply() if all((x >= 0).all() for x in inputs):
            return [inputs[0] @ inputs[1]]
        case elementwise.ReduceSum():
            return [inputs[0].sum(layer.axis + 1)]
        case elementwise.ReduceMean():
            return [inputs[0].mean(layer.axis + 1)]
        case elementwise.Dropout() | embedded_only.StopGradient() | routing.Reshape(selected_slots=()):
            return inputs
        case routing.Slice():
            return [inputs[0][..., start:stop] for start, stop in layer.ranges]
        case routing.Concat():
            return [np.concatenate(inputs, layer.axis_for(inputs[0].ndim - 1) + 1)]
        case _ if layer.only_routes:
            return [np.array([np.min([x[0].min() for x in inputs]), np.max([x[1].max() for x in inputs])])]
    return None


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    corners = np.stack([a * b for a in first for b in second])
    return np.stack([corners.min(0), corners.max(0)])
