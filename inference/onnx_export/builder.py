"""Builds an ONNX graph node by node, and streams large tensors to an external data file."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, helper

OPSET = 17
_IR_VERSION = 8
# Smaller tensors stay in the ONNX file, even when there is an external data file.
_MIN_EXTERNAL_BYTES = 1024
# External tensors start at multiples of this, so that a runtime can memory-map them, on Windows too.
_ALIGNMENT = 1 << 16


def _onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class OnnxBuilder:
    """An ONNX model under construction. Its methods add nodes or constants, and return their values' names.

    `external` is the open external data file for large tensors, and its path relative to the ONNX file.
    """

    def __init__(self, external: tuple[BinaryIO, str] | None = None) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "ctrforge", [], []),
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
        )
        self._graph = self.model.graph
        self._external = external
        # The prefix of new values' names, so that a viewer shows which layer they belong to.
        self.scope = ""

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> str:
        """Declares an input of the graph. A text in `shape` names a dimension of any size."""
        self._graph.input.append(helper.make_tensor_value_info(name, _onnx_type(dtype), shape))
        return name

    def output(self, name: str, value: str, shape: Sequence[int | str]) -> None:
        """Makes a float value an output of the graph, under the given name."""
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Adds an ONNX operator with one output."""
        return self.node_outputs(operator, 1, *inputs, **attributes)[0]

    def node_outputs(self, operator: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        """Adds an ONNX operator with `count` outputs."""
        name = f"{self.scope}/{operator}_{len(self._graph.node)}"
        outputs = [name, *(f"{name}_{number}" for number in range(1, count))]
        self._graph.node.append(helper.make_node(operator, inputs, outputs, name, **attributes))
        return outputs

    def for_each_row(self, rows: str, values: np.ndarray) -> str:
        """Repeats float values along a new first axis, which is as long as that of the value `rows`."""
        shape = self.node("Concat", self.node("Shape", rows, end=1), self.ints(values.shape), axis=0)
        return self.node("Expand", self.floats(values[None]), shape)

    def cast(self, value: str, dtype: Any) -> str:
        return self.node("Cast", value, to=_onnx_type(dtype))

    def reshape(self, value: str, *shape: int) -> str:
        return self.node("Reshape", value, self.ints(shape))

    def ints(self, values: Any) -> str:
        """Adds an int64 constant."""
        return self.constant(np.asarray(values, np.int64))

    def floats(self, values: Any) -> str:
        """Adds a float32 constant."""
        return self.constant(np.asarray(values, np.float32))

    def constant(self, array: np.ndarray) -> str:
        return self.chunked_constant([array], array.dtype, array.shape)

    def chunked_constant(self, chunks: Iterable[np.ndarray], dtype: Any, shape: Sequence[int]) -> str:
        """Adds a constant whose rows come in chunks, so that a large table need not be in memory at once."""
        name = f"{self.scope}/constant_{len(self._graph.initializer)}"
        tensor = self._graph.initializer.add(name=name, data_type=_onnx_type(dtype), dims=shape)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        contents = (np.asarray(chunk, np.dtype(dtype).newbyteorder("<")).tobytes() for chunk in chunks)
        if self._external is None or size < _MIN_EXTERNAL_BYTES:
            tensor.raw_data = b"".join(contents)
            return name
        stream, location = self._external
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": stream.tell(), "length": size}.items():
            tensor.external_data.add(key=key, value=str(value))
        stream.writelines(contents)
        return name
