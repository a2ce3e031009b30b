"""Embedding tables as ONNX operators. They hold the trained rows, and one of zeros for every other key."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ctrforge.data.schema import Slot
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.store.weights import TableRows, release_pages
from inference.onnx_export.builder import Builder

PADDING = -1
_ROWS_PER_PIECE = 1 << 16
# Up to this many possible keys for each trained one, a row number for each is no larger than a search's data.
_SPAN_PER_KEY = 4


def table_bytes(rows: TableRows) -> int:
    """At most."""
    return rows.vectors.nbytes + 4 * _SPAN_PER_KEY * len(rows.keys)


class _Lookup:
    """Adds the table's constants once, for all the inputs that use them."""

    def __init__(self, b: Builder, rows: TableRows) -> None:
        self._b, count = b, len(rows.keys)
        self._vectors = b.pieced(_with_zero_row(rows.vectors), np.float32, (count + 1, rows.vectors.shape[1]))
        kind = np.int32 if count < 2**31 else np.int64
        low, high = (int(rows.keys.min()), int(rows.keys.max())) if count else (0, 0)
        self._sorted_keys, self._count = None, count
        if high - low <= _SPAN_PER_KEY * count:
            # With an entry at each end for the keys beyond it.
            numbers = np.full(high - low + 3, count, kind)
            numbers[rows.keys - (low - 1)] = np.arange(count)
            self._least, self._most = b.ints(low - 1), b.ints(high + 1)
        else:
            numbers = np.argsort(rows.keys, kind="stable")
            self._sorted_keys = b.constant(rows.keys[numbers])
            self._absent = b.constant(np.array(count, kind))
        self._numbers = b.constant(numbers.astype(kind, copy=False))

    def vectors(self, keys: str) -> str:
        return self._b.node(
            "Gather", self._vectors, self._searched(keys) if self._sorted_keys else self._listed(keys)
        )

    def _listed(self, keys: str) -> str:
        b = self._b
        bounded = b.node("Where", b.node("Less", keys, self._least), self._least, keys)
        bounded = b.node("Where", b.node("Greater", bounded, self._most), self._most, bounded)
        return b.node("Gather", self._numbers, b.node("Sub", bounded, self._least))

    def _searched(self, keys: str) -> str:
        """A binary search for the last stored key that is not above each, unrolled."""
        b, place, left = self._b, self._b.ints(0), self._count
        assert self._sorted_keys
        while left > 1:
            further = b.node("Add", place, b.ints(left // 2))
            is_beyond = b.node("Greater", b.node("Gather", self._sorted_keys, further), keys)
            place, left = b.node("Where", is_beyond, place, further), left - left // 2
        is_found = b.node("Equal", b.node("Gather", self._sorted_keys, place), keys)
        return b.node("Where", is_found, b.node("Gather", self._numbers, place), self._absent)


def _with_zero_row(vectors: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(vectors), _ROWS_PER_PIECE):
        yield vectors[start : start + _ROWS_PER_PIECE]
        release_pages(vectors)
    yield np.zeros(vectors.shape[1], np.float32)


def lower_table(
    b: Builder, name: str, layer: Embedding, rows: TableRows, slots: Sequence[Slot], offsets: Sequence[int]
) -> tuple[str, list[dict[str, Any]]]:
    """The `[batch, slots, width]` value, and a description of each input that it adds."""
    lookup, parts, inputs = _Lookup(b, rows), [], []
    single = [position for position, slot in enumerate(slots) if not slot.is_list]
    lists = [position for position, slot in enumerate(slots) if slot.is_list]

    def keys(input_name: str, positions: list[int], width: int | str) -> str:
        columns = [{"name": slots[n].name, "offset": offsets[n], "size": slots[n].size} for n in positions]
        inputs.append(
            {"name": input_name, "kind": "keys" if positions is single else "list", "columns": columns}
        )
        return b.input(input_name, np.int64, ["batch", width])

    if single:
        parts.append(lookup.vectors(keys(name, single, len(single))))
    for position in lists:
        own = keys(f"{name}_{position}", [position], f"{name}_{position}_length")
        pooled = b.node("ReduceSum", lookup.vectors(own), b.ints([1]), keepdims=1)
        if layer.combiner == "mean":  # as in training, a key without a row counts
            is_key = b.cast(b.node("Greater", own, b.ints(PADDING)), np.float32)
            count = b.node("Max", b.node("ReduceSum", is_key, b.ints([1]), keepdims=1), b.floats(1))
            pooled = b.node("Div", pooled, b.reshape(count, -1, 1, 1))
        parts.append(pooled)
    joined = b.node("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
    if (order := [*single, *lists]) != sorted(order):
        joined = b.node("Gather", joined, b.ints(np.argsort(order)), axis=1)
    return joined, inputs
