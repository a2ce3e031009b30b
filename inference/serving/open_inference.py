"""The Open Inference Protocol, also called v2, with its extension for binary tensors."""

import math
import struct
from typing import Any

import msgspec
import numpy as np

from ctrforge import __version__
from ctrforge.errors import DataError, listing
from inference.scoring.subgraph import split_outputs
from inference.scoring.tensors import columns_and_context
from inference.serving.requests import (
    RefusedError,
    Reply,
    check_row_count,
    context_of,
    describe,
    encode_json,
    outputs_in_order,
    parameters_of,
    refusal_for,
    request_for,
)
from inference.serving.settings import ServeSettings
from inference.serving.versions import ServedModel
from preprocess.compiled.deferred import Problem

HEADER_LENGTH = b"inference-header-content-length"
SERVER_METADATA = {"name": "ctrforge", "version": __version__, "extensions": ["binary_tensor_data"]}
_TYPES = {
    "BYTES": "O",
    "BOOL": "?",
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_LENGTH = struct.Struct("<I")


class _TensorParameters(msgspec.Struct):
    binary_data_size: int | None = None
    binary_data: bool | None = None


class _Input(msgspec.Struct):
    name: str
    shape: list[int]
    datatype: str
    data: list[Any] | None = None
    parameters: _TensorParameters | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _TensorParameters | None = None


class _Header(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None


def model_metadata(name: str, served: ServedModel) -> dict[str, Any]:
    inputs = [
        {"name": column, "datatype": "BYTES" if tensor.is_text else "FP64", "shape": tensor.shape}
        for column, tensor in served.inputs.items()
    ]
    outputs = [
        {"name": output, "datatype": "FP32", "shape": [-1, width]}
        for output, width in served.online.widths.items()
    ]
    return {
        "name": name,
        "versions": [served.version],
        "platform": "ctrforge",
        "inputs": inputs,
        "outputs": outputs,
    }


class InferCall:
    """One call of a model's /infer. `binary` is the part of the body that follows the JSON."""

    def __init__(
        self, content: dict[str, Any], binary: bytes, served: ServedModel, settings: ServeSettings
    ) -> None:
        try:
            header = msgspec.convert(content, _Header)
        except msgspec.ValidationError as error:
            raise RefusedError(
                400, f"the request doesn't follow the Open Inference Protocol: {error}."
            ) from None
        parameters = parameters_of(content)
        widths = served.online.widths
        by_default = parameters.get("binary_data_output") is True
        # For each output of the reply, whether it is binary. A request that names none gets all.
        self._is_binary: dict[str, bool] = {} if header.outputs else dict.fromkeys(widths, by_default)
        for output in header.outputs or ():
            own = output.parameters.binary_data if output.parameters else None
            self._is_binary[output.name] = by_default if own is None else own
        self._widths = {name: widths[name] for name in outputs_in_order(list(self._is_binary), widths)}
        self._head = {"model_name": settings.model_name, "model_version": served.version}
        if header.id is not None:
            self._head["id"] = header.id
        try:
            columns, context, count = columns_and_context(
                _tensors(header.inputs, binary, settings), served.inputs
            )
        except DataError as error:
            raise RefusedError(400, str(error)) from None
        rows = served.online.workflow.fields.from_columns(columns, count, context_of(parameters) | context)
        self.request = request_for(rows, parameters, settings)
        self.request.outputs = tuple(self._widths)

    def reply(self, scores: np.ndarray, problems: dict[int, Problem]) -> Reply:
        """The reply for the rows' scores. A bad row's score is NaN, which is null in JSON."""
        if problems and not self.request.allows_bad_rows:
            raise refusal_for(problems, "rows")
        values = split_outputs(scores, self._widths)
        outputs: list[dict[str, Any]] = []
        binary = []
        for name, is_binary in self._is_binary.items():
            outputs.append({"name": name, "datatype": "FP32", "shape": list(values[name].shape)})
            if is_binary:
                outputs[-1]["parameters"] = {"binary_data_size": values[name].nbytes}
                binary.append(values[name].astype("<f4").tobytes())
            else:
                outputs[-1]["data"] = values[name].ravel().tolist()
        content: dict[str, Any] = {**self._head, "outputs": outputs}
        if problems:
            first = describe(min(problems), problems[min(problems)], "rows")["error"]
            content["parameters"] = {"bad_rows": len(problems), "first_error": first}
        header = encode_json(content)
        if not binary:
            return Reply(header)
        length = ((HEADER_LENGTH, b"%d" % len(header)),)
        return Reply(b"".join([header, *binary]), 200, b"application/octet-stream", length)


def _tensors(inputs: list[_Input], binary: bytes, settings: ServeSettings) -> dict[str, np.ndarray]:
    if not inputs:
        raise RefusedError(400, "the request has no inputs. Give one tensor for each field.")
    tensors = {}
    start = 0
    for each in inputs:
        name = f"input {each.name!r:.60}"
        if each.name in tensors:
            raise RefusedError(400, f"{name} is given twice. Give it once.", field=each.name)
        if each.datatype not in _TYPES:
            raise RefusedError(
                400, f"{name} has an unknown datatype. Choose from {listing(_TYPES, 13)}.", field=each.name
            )
        if len(each.shape) not in (1, 2) or not all(0 <= size < 2**31 for size in each.shape):
            raise RefusedError(400, f"{name} must have the shape [rows] or [rows, items].", field=each.name)
        check_row_count(each.shape[0], settings)
        size = each.parameters.binary_data_size if each.parameters else None
        try:
            if size is None:
                values = _from_json(each.data or [], np.dtype(_TYPES[each.datatype]))
            elif 0 <= size <= len(binary) - start:
                values = _from_binary(binary[start : start + size], np.dtype(_TYPES[each.datatype]))
                start += size
            else:
                raise ValueError("its binary_data_size reaches past the end of the body")
            if len(values) != math.prod(each.shape):
                raise ValueError(f"it has {len(values):,} values, and the shape {each.shape}")
        except (ValueError, OverflowError, struct.error) as error:
            raise RefusedError(400, f"{name} can't be read: {error}.", field=each.name) from None
        tensors[each.name] = values.reshape(each.shape)
    if start < len(binary):
        raise RefusedError(400, f"the body's last {len(binary) - start:,} bytes belong to no input.")
    return tensors


def _from_json(data: list[Any], dtype: np.dtype) -> np.ndarray:
    """Flat or nested values. They keep JSON's types, so null is missing and a bad one has its row named."""
    if data and set(map(type, data)) == {list}:
        if len(set(map(len, data))) > 1:
            raise ValueError("its rows differ in length; pad them with null")
        data = [value for row in data for value in row]
    types = set(map(type, data))
    if types & {list, dict}:
        raise ValueError("its data holds arrays or objects where values are needed")
    if dtype.kind == "f" and types <= {float, int}:
        with np.errstate(over="ignore"):
            return np.array(data, dtype)
    return np.array(data, object)


def _from_binary(data: bytes, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "O":
        return np.frombuffer(data, dtype)
    values = []
    end = 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        values.append(data[start:end])
    if end > len(data):
        raise ValueError("its last value is cut off")
    return np.array(values, object)
