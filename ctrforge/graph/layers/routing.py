"""The layers that only rearrange or copy values within each example."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrforge.errors import GraphError
from ctrforge.graph.layers.base import Layer, Shape, check_axis, check_rank, check_size, shape_text


@dataclass(frozen=True)
class Reshape(Layer):
    """Regroups values as `[-1, leading_dim]`, or with a `time_step` as `[-1, time_step, leading_dim]`.

    With `selected_slots`, it instead keeps only those slots of a `[batch, slots, width]` input, and flattens
    them.
    """

    stem = "reshape"
    only_routes = True

    leading_dim: int = 0
    time_step: int = 0
    selected_slots: tuple[int, ...] = ()

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        if self.selected_slots:
            check_rank(inputs[0], 3)
            rows, slots, width = inputs[0]
            if not all(0 <= slot < slots for slot in self.selected_slots):
                raise GraphError(f"it selects slots {list(self.selected_slots)}, but its input has {slots}.")
            return [(rows, len(self.selected_slots) * width)]
        row = (self.time_step, self.leading_dim) if self.time_step else (self.leading_dim,)
        for size in row:
            check_size("a size", size)
        values = math.prod(inputs[0])
        if values % math.prod(row):
            raise GraphError(
                f"{shape_text(inputs[0])} has {values} values an example, which don't divide into rows of "
                f"{math.prod(row)}. Choose a divisor, or use flatten."
            )
        return [(values // math.prod(row), *row)]

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        return "it aborts on selected slots" if self.selected_slots else None

    def to_arguments(self) -> dict[str, Any]:
        # Never `shape`, which HugeCTR would lose when it writes the graph.
        if self.selected_slots:
            return {"selected": True, "selected_slots": self.selected_slots}
        return {"leading_dim": self.leading_dim, "time_step": self.time_step}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Layer:
        shape = list(arguments.get("shape", ()))
        if shape:
            if shape[0] != -1 or len(shape) not in (2, 3):
                raise GraphError(f"Reshape: shape={shape} is not supported. Use [-1, a] or [-1, a, b].")
            return cls(*reversed(shape[1:]))
        if arguments.get("selected"):
            return cls(selected_slots=tuple(arguments.get("selected_slots", ())))
        return cls(arguments.get("leading_dim", 0), arguments.get("time_step", 0))

    def to_json(self) -> dict[str, Any]:
        return {"selected": self.selected_slots} if self.selected_slots else self.to_arguments()

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Layer:
        return cls.from_arguments({**entry, "selected_slots": entry.get("selected", ())})


@dataclass(frozen=True)
class Slice(Layer):
    """Gives one output for each (start, stop) range of the last axis. The ranges may overlap."""

    stem = "slice"
    only_routes = True

    ranges: tuple[tuple[int, int], ...]

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        *leading, width = inputs[0]
        for start, stop in self.ranges:
            if not 0 <= start < stop <= width:
                raise GraphError(
                    f"the range {start} to {stop} is empty, or outside the input's width {width}."
                )
        if any(list(bounds) != sorted(bounds) for bounds in zip(*self.ranges, strict=True)):
            raise GraphError(f"neither starts nor ends may decrease, but the ranges are {list(self.ranges)}.")
        return [(*leading, stop - start) for start, stop in self.ranges]


@dataclass(frozen=True)
class Concat(Layer):
    """Joins two or more tensors along `axis`."""

    stem = "concat"
    input_count = None
    only_routes = True

    axis: int = 1

    def axis_for(self, rank: int) -> int:
        """Returns the axis used for inputs with `rank` axes. HugeCTR always joins matrices on axis 1."""
        return 1 if rank == 2 else self.axis

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        first = inputs[0]
        axis = self.axis_for(len(inputs[0]))
        other_axes = first[:axis] + first[axis + 1 :]
        for other in inputs[1:]:
            if len(other) != len(first) or other[:axis] + other[axis + 1 :] != other_axes:
                raise GraphError(
                    f"{shape_text(first)} and {shape_text(other)} may differ only on axis {axis}. "
                    "Flatten them first."
                )
        check_axis(axis, first)
        return [(*first[:axis], sum(shape[axis] for shape in inputs), *first[axis + 1 :])]

    def hugectr_objection(self, *inputs: Shape) -> str | None:
        return "it joins tensors of at most 3 axes" if len(inputs[0]) > 3 else None


@dataclass(frozen=True)
class FusedReshapeConcatGeneral(Layer):
    """Joins `[batch, slots, width]` tensors on the last axis, and makes each slot a row."""

    stem = "fused_reshape_concat_general"
    optional_inputs = 1024
    only_routes = True

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        for shape in inputs:
            check_rank(shape, 3)
        rows, slots, width = Concat(2).output_shapes(*inputs)[0]
        return [(rows * slots, width)]


@dataclass(frozen=True)
class FusedReshapeConcat(FusedReshapeConcatGeneral):
    """Like the general form, with two outputs: the rows of all slots but the last, and those of the last."""

    stem = "fused_reshape_concat"

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        ((all_rows, width),) = super().output_shapes(*inputs)
        rows = inputs[0][0]
        if all_rows == rows:
            raise GraphError("its inputs have one slot, but it needs a history and a target.")
        return [(all_rows - rows, width), (rows, width)]


@dataclass(frozen=True)
class Scale(Layer):
    """Repeats each value along its row (axis 0), or each row (axis 1), `factor` times."""

    stem = "scale"
    only_routes = True
    json_block = "scale_param"

    axis: int = 1
    factor: int = 1

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_size("the count of repeats", self.factor)
        check_rank(inputs[0], 2)
        if self.axis not in (0, 1):
            raise GraphError(f"the axis must be 0 or 1, not {self.axis}.")
        rows, width = inputs[0]
        return [(rows * self.factor, width) if self.axis else (rows, width * self.factor)]

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Layer:
        # HugeCTR holds both as floats.
        return cls(int(arguments.get("axis", 1)), int(arguments.get("factor", 1)))
