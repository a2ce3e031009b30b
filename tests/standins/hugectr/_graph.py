"""Checks on a graph's names, and the automatic Slices (src/pybind/model.cpp, include/parser.hpp)."""

from collections import Counter
from types import SimpleNamespace

from ._process import RELEASE, abort, require


def _size(shape, axis):
    if axis >= len(shape):
        abort(f"axis {axis} lies past the end of the declared shape {shape}")
    return shape[axis]


def _attention_shapes(layer, first, second):
    require(len(first) in (3, 4), "MultiHeadAttentionLayer needs two 4D or 3D input tensors")
    if len(first) == 3:
        (rows, length, width), heads = first, layer.num_attention_heads
        return [[rows, heads, length, second[1]], [rows, heads, length, width // heads]]
    rows, heads, length, _ = first
    if layer.transpose_b:
        return [[rows, heads, length, _size(second, 2)]]
    return [[rows, length, heads * _size(second, 3)]]


def declared_shapes(layer, inputs):
    """The tops' shapes as `calculate_tensor_dimensions` has them, which size the automatic Slices.

    They are not always the real shapes: an MLP is `num_output` wide, and a Slice's tops have two axes.
    """
    first, kind = inputs[0], layer.layer_type
    rows = first[0]
    if kind == "Slice":
        return [[rows, end - start] for start, end in layer.ranges]
    if kind == "Concat":
        axis = layer.axis if len(first) == 3 else 1
        # HugeCTR reads past the end of a shorter shape. No width is right then, so 0 makes a Slice fail.
        size = sum(shape[axis] for shape in inputs) if all(axis < len(shape) for shape in inputs) else 0
        return [[*first[:axis], size, *first[axis + 1 :]]]
    if kind == "MultiHeadAttention" and RELEASE == "v23.08.00":
        return _attention_shapes(layer, first, inputs[1])
    if kind == "MatrixMultiply":
        return [[*first[:-1], _size(inputs[1], len(first) - 1)]]
    if kind == "SequenceMask":
        return [[rows, 1, layer.max_sequence_len_from, layer.max_sequence_len_to]]
    if kind.startswith("FusedReshapeConcat"):
        slots, width = first[1], sum(_size(shape, 2) for shape in inputs)
        is_general = kind.endswith("General")
        return [[rows * slots, width]] if is_general else [[rows * (slots - 1), width], [rows, width]]
    if kind in ("ReduceSum", "ReduceMean"):
        _size(first, layer.axis)
        return [[1 if axis == layer.axis else size for axis, size in enumerate(first)]]
    if kind == "Interaction":
        _, slots, width = inputs[1] if len(inputs[1]) == 3 else (0, 0, -1)
        return [[rows, width + slots * (slots + 1) // 2 + 1]]
    if kind == "Scale":
        return [
            [rows, first[1] * int(layer.factor)] if layer.axis == 0 else [rows * int(layer.factor), first[1]]
        ]
    if kind == "WeightMultiply":
        return [[rows, layer.weight_dims[0] * layer.weight_dims[1]]]
    shapes = {
        "InnerProduct": [*first[:-1], layer.num_output],
        "MLP": [rows, layer.num_output],
        "FmOrder2": [rows, layer.out_dim],
        "Reshape": [rows, layer.time_step, layer.leading_dim]
        if layer.time_step
        else [rows, layer.leading_dim],
    }
    return [shapes.get(kind, first)]


def slice_layer(bottom, tops, ranges):
    return SimpleNamespace(layer_type="Slice", bottom_names=[bottom], top_names=tops, ranges=ranges)


def with_slices(layers, shapes):
    """The layers, with a Slice that copies each tensor that is read more than once."""
    uses, seen, result = Counter(name for layer in layers for name in layer.bottom_names), Counter(), []
    require(max(uses.values(), default=0) <= 5, "The graph should not include more than 5-way branches")
    for layer in layers:
        bottoms = []
        for name in layer.bottom_names:
            copies = [f"{name}_slice{number}" for number in range(uses[name])] if uses[name] > 1 else [name]
            if len(copies) > 1 and not seen[name]:
                result.append(slice_layer(name, copies, [[0, shapes[name][-1]]] * len(copies)))
            bottoms.append(copies[seen[name]])
            seen[name] += 1
        result.append(SimpleNamespace(**{**vars(layer), "bottom_names": bottoms}))
    return result


class Names:
    """The tensors so far. Each is made once, and read at most once."""

    def __init__(self):
        self._is_unread = {}

    def connect(self, bottoms, tops):
        for name in bottoms:
            require(name in self._is_unread, f"{name}, bottom tensor name does not exists")
            require(self._is_unread[name], f"{name}, bottom tensor already consumed")
            self._is_unread[name] = False
        for name in tops:
            require(name not in self._is_unread, f"{name}, top tensor name already exists")
            self._is_unread[name] = True
