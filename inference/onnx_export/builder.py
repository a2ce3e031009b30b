"""Builds an ONNX graph node by node. Large tensors can go to a file of their own, a piece at a time."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, helper

OPSET = 17
_IR_VERSION = 8
_SMALL_BYTES = 1024
# So that a runtime can map the file, on Windows too.
_ALIGNMENT = 1 << 16


def _element(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Builder:
    """Values are known by their names. `external` is a stream, and its path relative to the model."""

    def __init__(self, external: tuple[BinaryIO, str] | None = None) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "ctrforge", [], []),
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
        )
        self._graph, self._external = self.model.graph, external
        # Begins the names of the coming values, so that a viewer shows which layer they belong to.
        self.scope = ""

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, _element(dtype), shape))
        return name

    def output(self, name: str, value: str, shape: Sequence[int | str]) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.scope}/{operator}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self.node("Cast", value, to=_element(dtype))

    def reshape(self, value: str, *shape: int) -> str:
        return self.node("Reshape", value, self.ints(shape))

    def ints(self, values: Any) -> str:
        return self.constant(np.asarray(values, np.int64))

    def floats(self, values: Any) -> str:
        return self.constant(np.asarray(values, np.float32))

    def constant(self, array: np.ndarray) -> str:
        return self.pieced([array], array.dtype, array.shape)

    def pieced(self, pieces: Iterable[np.ndarray], dtype: Any, shape: Sequence[int]) -> str:
        """A constant whose rows come in pieces."""
        name = f"{self.scope}/constant_{len(self._graph.initializer)}"
        tensor = self._graph.initializer.add(name=name, data_type=_element(dtype), dims=shape)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        contents = (np.asarray(piece, np.dtype(dtype).newbyteorder("<")).tobytes() for piece in pieces)
        if self._external is None or size < _SMALL_BYTES:
            tensor.raw_data = b"".join(contents)
            return name
        stream, location = self._external
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": stream.tell(), "length": size}.items():
            tensor.external_data.add(key=key, value=str(value))
        stream.writelines(contents)
        return name
