"""Converts embedding tables to ONNX operators. A key that was never trained gets a vector of zeros."""

from collections.abc import Iterator, Sequence

import numpy as np

from ctrforge.data.schema import Slot
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.store.weights import TableRows, release_pages
from inference.onnx_export.builder import OnnxBuilder
from inference.onnx_export.inputs import PADDING, GraphInputs

_CHUNK_ROWS = 1 << 16
# A table with up to this many possible keys for each trained one gets a direct index, with an entry for each
# possible key. Such an index is about as small as the sorted keys and row numbers of a binary search.
_SPAN_PER_KEY = 4


def max_table_bytes(rows: TableRows) -> int:
    """An upper bound on the size of a table in the export, including its index."""
    return rows.vectors.nbytes + 4 * _SPAN_PER_KEY * len(rows.keys)


class _TableLookup:
    """An embedding table in an ONNX graph, which maps keys to vectors by a direct index or a binary search.

    The table's constants are added once, however many inputs look keys up in it.
    """

    def __init__(self, b: OnnxBuilder, rows: TableRows) -> None:
        self._b = b
        count = len(rows.keys)
        self._vectors = b.chunked_constant(
            _with_zero_row(rows.vectors), np.float32, (count + 1, rows.vectors.shape[1])
        )
        index_type = np.int32 if count < 2**31 else np.int64
        low, high = (int(rows.keys.min()), int(rows.keys.max())) if count else (0, 0)
        self._count = count
        self._sorted_keys = None
        if high - low <= _SPAN_PER_KEY * count:
            # The index has one more entry at each end, which sends keys outside its range to the zero row.
            numbers = np.full(high - low + 3, count, index_type)
            numbers[rows.keys - (low - 1)] = np.arange(count)
            self._below_keys, self._above_keys = b.ints(low - 1), b.ints(high + 1)
        else:
            numbers = np.argsort(rows.keys, kind="stable")
            self._sorted_keys = b.constant(rows.keys[numbers])
            self._zero_row = b.constant(np.array(count, index_type))
        self._row_numbers = b.constant(numbers.astype(index_type, copy=False))

    def vectors(self, keys: str) -> str:
        """Adds the operators that look up a vector for each key."""
        rows = self._rows_by_search(keys) if self._sorted_keys else self._rows_by_index(keys)
        return self._b.node("Gather", self._vectors, rows)

    def _rows_by_index(self, keys: str) -> str:
        """Finds each key's row number in the direct index."""
        b = self._b
        bounded = b.node("Where", b.node("Less", keys, self._below_keys), self._below_keys, keys)
        bounded = b.node("Where", b.node("Greater", bounded, self._above_keys), self._above_keys, bounded)
        return b.node("Gather", self._row_numbers, b.node("Sub", bounded, self._below_keys))

    def _rows_by_search(self, keys: str) -> str:
        """Finds each key's row number by an unrolled binary search of the sorted keys."""
        assert self._sorted_keys
        b = self._b
        position = b.ints(0)
        remaining = self._count
        while remaining > 1:
            middle = b.node("Add", position, b.ints(remaining // 2))
            is_beyond = b.node("Greater", b.node("Gather", self._sorted_keys, middle), keys)
            position = b.node("Where", is_beyond, position, middle)
            remaining -= remaining // 2
        is_found = b.node("Equal", b.node("Gather", self._sorted_keys, position), keys)
        return b.node("Where", is_found, b.node("Gather", self._row_numbers, position), self._zero_row)


def _with_zero_row(vectors: np.ndarray) -> Iterator[np.ndarray]:
    """Yields a table's vectors in chunks, and then one row of zeros."""
    for start in range(0, len(vectors), _CHUNK_ROWS):
        yield vectors[start : start + _CHUNK_ROWS]
        release_pages(vectors)
    yield np.zeros(vectors.shape[1], np.float32)


def lower_lookups(
    b: OnnxBuilder,
    inputs: GraphInputs,
    name: str,
    layer: Embedding,
    rows: TableRows,
    slots: Sequence[Slot],
    offsets: Sequence[int],
) -> list[tuple[str, Sequence[int]]]:
    """Adds an embedding table and its inputs of keys to the builder `b`, for the slots that are needed.

    The slots of one key share an input, and each list has its own. Returns some [batch, slots, width]
    tensors, each with the numbers of its slots.
    """
    needed = [n for n, slot in enumerate(slots) if slot.name in inputs.columns]
    if not needed:
        return []
    lookup = _TableLookup(b, rows)

    def add_input(input_name: str, kind: str, numbers: list[int]) -> str:
        columns = [{"name": slots[n].name, "offset": offsets[n], "size": slots[n].size} for n in numbers]
        return inputs.add(input_name, kind, columns)

    def as_keys(ids: str, numbers: list[int]) -> str:
        keys = b.node("Add", ids, b.ints([offsets[n] for n in numbers]))
        return b.node("Where", b.node("Greater", ids, b.ints(PADDING)), keys, b.ints(PADDING))

    parts: list[tuple[str, Sequence[int]]] = []
    if single := [n for n in needed if not slots[n].is_list]:
        parts.append((lookup.vectors(add_input(name, "keys", single)), single))
    # For each sequence, the position that each of its slots reads.
    items: dict[str, dict[int, int]] = {}
    for n in (n for n in needed if slots[n].is_list):
        slot = slots[n]
        if slot.position is not None:
            items.setdefault(slot.name, {})[n] = slot.position
            continue
        if inputs.is_sequence(slot):
            keys = as_keys(inputs.sequence(slot.name), [n])
        else:
            keys = add_input(f"{name}_{n}", "list", [n])
        pooled = b.node("ReduceSum", lookup.vectors(keys), b.ints([1]), keepdims=1)
        if layer.combiner == "mean":  # as in training, a key without a row counts
            count = b.node("Max", inputs.count(keys), b.floats(1))
            pooled = b.node("Div", pooled, b.reshape(count, -1, 1, 1))
        parts.append((pooled, [n]))
    for column, positions in items.items():
        keys = as_keys(inputs.items(column, list(positions.values())), list(positions))
        parts.append((lookup.vectors(keys), list(positions)))
    return parts
