"""Declares an ONNX graph's inputs, and derives a sequence's positions and length from its one input."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ctrforge.data.schema import Schema, Slot
from inference.onnx_export.builder import OnnxBuilder

# The key that fills up the shorter lists of a batch.
PADDING = -1


class GraphInputs:
    """The inputs of an ONNX graph, each added when it is first needed. `entries` are those of export.json.

    Only the `columns` get inputs. No input gets one of the `taken` names, which are the outputs'.
    """

    def __init__(
        self, b: OnnxBuilder, schema: Schema, columns: Collection[str], taken: Collection[str]
    ) -> None:
        self._b = b
        self._schema = schema
        self._taken = taken
        self.columns = columns
        self.entries: list[dict[str, Any]] = []
        self._single = {slot.name for slot in schema.slots if not slot.is_list}
        # The lists of which the model reads single items or the length.
        read = [*(slot.name for slot in schema.slots if slot.position is not None), *schema.lengths]
        self._sequences = set(read) - self._single
        self._ids: dict[str, str] = {}

    def add(self, name: str, kind: str, columns: list[dict[str, Any]]) -> str:
        """Declares an input of one of the kinds "dense", "keys", "list" and "sequence"."""
        while name in self._taken:
            name += "_"
        self.entries.append({"name": name, "kind": kind, "columns": columns})
        width = len(columns) if kind in ("dense", "keys") else f"{name}_length"
        return self._b.input(name, np.float32 if kind == "dense" else np.int64, ["batch", width])

    def is_sequence(self, slot: Slot) -> bool:
        return slot.name in self._sequences

    def sequence(self, column: str) -> str:
        """A sequence's padded ids, oldest first. All tables share this input, so it has no offset."""
        if column not in self._ids:
            self._ids[column] = self.add(f"sequence{len(self._ids)}", "sequence", [{"name": column}])
        return self._ids[column]

    def is_present(self, padded: str) -> str:
        """1.0 for each id or key, and 0.0 for padding."""
        return self._b.cast(self._b.node("Greater", padded, self._b.ints(PADDING)), np.float32)

    def count(self, padded: str) -> str:
        """The number of ids or keys in each row, as `[batch, 1]`."""
        return self._b.node("ReduceSum", self.is_present(padded), self._b.ints([1]), keepdims=1)

    def items(self, column: str, positions: Sequence[int]) -> str:
        """A sequence's ids at some positions, counted from the latest. The padding may lie anywhere."""
        b = self._b
        count = max(positions) + 1
        padded = b.node("Pad", self.sequence(column), b.ints([0, count, 0, 0]), b.ints(PADDING))
        is_item = self.is_present(padded)
        ranks = b.node("Mul", b.node("CumSum", is_item, b.ints(1)), is_item)
        _, latest = b.node_outputs("TopK", 2, ranks, b.ints([count]), axis=1)
        return b.node("GatherElements", padded, b.node("Gather", latest, b.ints(positions), axis=1), axis=1)

    def filled(self, value: float, *shape: int) -> str:
        """A `[batch, *shape]` tensor of one value. Some input must have been declared."""
        return self._b.for_each_row(self.entries[0]["name"], np.full(shape, value))

    def continuous(self) -> str | None:
        """Declares the input of the continuous columns, unless none is needed."""
        names = [name for name in self._schema.dense if name in self.columns]
        return self.add("dense", "dense", [{"name": name} for name in names]) if names else None

    def lengths(self) -> dict[int, str]:
        """Each needed length of a list, by its position in the graph's dense tensor."""
        counted = enumerate(self._schema.lengths, len(self._schema.dense))
        lists = {n: name for n, name in counted if name in self.columns and name not in self._single}
        return {position: self.count(self.sequence(name)) for position, name in lists.items()}


def joined(
    b: OnnxBuilder, parts: Sequence[tuple[str, Sequence[int]]], count: int, filler: str | None = None
) -> str:
    """Joins tensors on axis 1, and orders its `count` entries by the positions that come with each tensor.

    A position that no tensor has gets `filler`, whose axis 1 has one entry.
    """
    positions = [position for _, own in parts for position in own]
    values = [value for value, _ in parts] + ([filler] if filler else [])
    whole = b.node("Concat", *values, axis=1) if len(values) > 1 else values[0]
    if positions == list(range(count)):
        return whole
    order = np.full(count, len(positions))
    order[positions] = np.arange(len(positions))
    return b.node("Gather", whole, b.ints(order), axis=1)
