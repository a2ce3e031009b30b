"""The layers that only move values, in numpy. They can move numbers that stand for values just as well."""

from collections.abc import Sequence

import numpy as np

from ctrforge.graph.layers import elementwise, embedded_only, routing
from ctrforge.graph.layers.base import Layer


def only_routes(layer: Layer) -> bool:
    """Whether a layer only moves values when scoring."""
    return layer.only_routes or isinstance(layer, elementwise.Dropout | embedded_only.StopGradient)


def route(layer: Layer, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs of a layer that only moves values."""
    x = inputs[0]
    match layer:
        case elementwise.Dropout() | embedded_only.StopGradient():
            return [x]
        case routing.Reshape() if layer.selected_slots:
            return [x[:, list(layer.selected_slots)].reshape(len(x), -1)]
        case routing.Reshape():
            return [x.reshape(-1, *([layer.time_step] if layer.time_step else []), layer.leading_dim)]
        case routing.Slice():
            return [x[..., start:stop] for start, stop in layer.ranges]
        case routing.Concat():
            return [np.concatenate(inputs, axis=layer.axis_for(x.ndim))]
        case routing.Scale():
            return [x.repeat(layer.factor, axis=1 - layer.axis)]
        case routing.FusedReshapeConcatGeneral():
            joined = np.concatenate(inputs, axis=2)
            if isinstance(layer, routing.FusedReshapeConcat):
                return [joined[:, :-1].reshape(-1, joined.shape[2]), joined[:, -1]]
            return [joined.reshape(-1, joined.shape[2])]
        case embedded_only.Broadcast():
            return [np.broadcast_to(x, (len(x), *layer.shape))]
        case embedded_only.Transpose():
            return [x.swapaxes(*layer.axes)]
        case embedded_only.Unflatten():
            return [x.reshape(-1, *layer.shape)]
        case embedded_only.Take():
            return [x[..., list(layer.indices)]]
    raise NotImplementedError(f"{layer.type} can't be scored")
