"""The kernel that makes all features of some rows, and the records that tell it how."""

from typing import Any

import numba
import numpy as np

from ctrforge.data.schema import NULL_ID, UNKNOWN_ID
from ctrforge.jit.decorators import inline, serial
from ctrforge.jit.intrinsics import pointer_at, pointer_to
from preprocess.compiled import cells
from preprocess.compiled.cells import DEFERRED, MAX_TEXT_BYTES, MISSING, NUMBER_BYTES
from preprocess.readers.values import KEY_SEPARATOR, MAX_LIST_LENGTH
from preprocess.vocabulary.hashing import murmur3
from preprocess.vocabulary.string_index import find_one

# The operations of a step. Those up to MODULUS take text, and the others a number.
CATEGORIFY, ENCODE, HASH, MODULUS, FILL, CLIP, LOG, NORMALIZE, BUCKETIZE, QUANTILE = range(10)

_INDEX = ("index", np.int64, (4,))
# One operator. `array` is the address of `size` values; without it, `size` counts buckets.
# `a` and `b` are its numbers: a fill value, two bounds, a mean and a deviation, or the first id.
STEP = np.dtype([("operation", "i8"), _INDEX, ("array", "i8"), ("size", "i8"), ("a", "f8"), ("b", "f8")])
# A feature's cells are `sources[first_source:end_source]`. `output` is its slot, or its dense column.
FEATURE = np.dtype(
    [
        *((name, "i8") for name in ("first_source", "end_source", "first_step", "end_step", "output")),
        *((name, "i8") for name in ("is_slot", "is_list")),
    ]
)
# A side table. Row n is a MessagePack list at `data + offsets[n]`, and the row before row 0 has no values.
JOIN = np.dtype(
    [*((name, "i8") for name in ("first_source", "end_source", "first_cell", "data", "offsets")), _INDEX]
)

# What `transform` returns if `ids` has no room.
NO_ROOM = -1
_SEPARATOR = ord(KEY_SEPARATOR)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@inline
def _key_text(row: Any, record: Any, buffer: int) -> tuple[int, int]:
    """The text of a feature's or a join's cells, combined as `as_key` does."""
    addresses, cleaning, sources = row
    if record.end_source == record.first_source + 1:
        cell = sources[record.first_source]
        return cells.as_text(addresses[cell], cleaning[cell], buffer)
    joined = pointer_at(buffer + NUMBER_BYTES, np.uint8)
    size = 0
    has_value = False
    for source in range(record.first_source, record.end_source):
        start, length = cells.as_text(addresses[sources[source]], cleaning[sources[source]], buffer)
        if length == DEFERRED or size + length >= MAX_TEXT_BYTES:
            return buffer, DEFERRED
        has_value |= length != MISSING
        text = pointer_at(start, np.uint8)
        for i in range(length):
            joined[size + i] = text[i]
        size += max(length, 0) + 1
        joined[size - 1] = _SEPARATOR
    return buffer + NUMBER_BYTES, size - 1 if has_value else MISSING


@inline
def _on_text(step: Any, start: int, length: int) -> float:
    """Applies an operator that takes text. Infinity means that the value is deferred."""
    if length == DEFERRED:
        return np.inf
    text = pointer_at(start, np.uint8)
    if step.operation == CATEGORIFY:
        if length == MISSING:
            return NULL_ID
        position = find_one(step.index, text, length)
        if position >= 0:
            return position + step.a
        return UNKNOWN_ID + (np.int64(murmur3(text, 0, length)) % step.size if step.size > 1 else 0)
    if step.operation == ENCODE:
        position = find_one(step.index, text, max(length, 0))
        return pointer_at(step.array, np.float32)[position if position >= 0 else step.size - 1]
    if step.operation == HASH:
        return np.int64(murmur3(text, 0, max(length, 0))) % step.size
    whole = 0.0 if length == MISSING else cells.parse_number(text, length, False)
    return whole if np.isinf(whole) else np.int64(whole) % step.size


@inline
def _on_number(step: Any, value: float) -> float:
    """Applies an operator that takes a number. Infinity means that the value is deferred."""
    if step.operation == FILL:
        return step.a if np.isnan(value) else value
    if step.operation == CLIP:
        return step.a if value < step.a else step.b if value > step.b else value
    if step.operation == LOG:
        return np.inf if value <= -1 else np.log1p(value)
    if step.operation == NORMALIZE:
        return (value - step.a) / step.b
    if np.isnan(value):
        return 0.0 if step.operation == QUANTILE else np.inf
    boundaries = pointer_at(step.array, np.float64)
    low, high = 0, step.size
    while low < high:
        middle = (low + high) // 2
        if boundaries[middle] < value or (boundaries[middle] == value and step.operation == BUCKETIZE):
            low = middle + 1
        else:
            high = middle
    # numpy's logarithm may differ from this one in the last bit, which decides a tie with a boundary.
    for near in range(max(low - 1, 0), min(low + 1, step.size)):
        if 0 < abs(boundaries[near] - value) < 1e-12 * (1 + abs(value)):
            return np.inf
    return low + (step.operation == QUANTILE)


@inline
def _apply_chain(
    steps: np.ndarray, feature: Any, row: Any, item: int, reads_points: bool, buffer: int
) -> float:
    """Applies a feature's steps to its cells, or to the list's item at the address `item` if that isn't 0."""
    addresses, cleaning, sources = row
    first = feature.first_step
    if first < feature.end_step and steps[first].operation <= MODULUS:
        start, length = cells.as_text(item, np.int64(0), buffer) if item else _key_text(row, feature, buffer)
        value = _on_text(steps[first], start, length)
        first += 1
    else:
        cell = sources[feature.first_source]
        value = cells.as_number(item or addresses[cell], 0 if item else cleaning[cell], reads_points)
    for position in range(first, feature.end_step):
        if np.isinf(value):
            break
        if steps[position].operation <= MODULUS:
            start, length = cells.whole_number_text(value, buffer)
            value = _on_text(steps[position], start, length)
        else:
            value = _on_number(steps[position], value)
    return value


@inline
def _join(row: Any, join: Any, buffer: int) -> bool:
    """Points a side table's cells at the row that has the key. Returns False if the key is deferred."""
    start, length = _key_text(row, join, buffer)
    found = find_one(join.index, pointer_at(start, np.uint8), length) if length >= 0 else -1
    _, count, address = cells.read_cell(join.data + pointer_at(join.offsets, np.int64)[found + 1])
    for cell in range(join.first_cell, join.first_cell + count):
        row[0][cell] = address
        address = cells.after_cell(address)
    return length != DEFERRED


@inline
def _uncounted(records: np.ndarray) -> np.ndarray:
    """A view without a reference count, which numba would change atomically for every value."""
    return numba.carray(pointer_to(records, 0), len(records))


@inline
def _any_varies(varies: np.ndarray, sources: np.ndarray, record: Any) -> bool:
    found = False
    for source in range(record.first_source, record.end_source):
        found |= varies[sources[source]]
    return found


@serial
def transform(
    message: bytes,
    varying: np.ndarray,
    program: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, bool],
    cleaning: np.ndarray,
    dense: np.ndarray,
    bags: np.ndarray,
    ids: np.ndarray,
    deferred: np.ndarray,
) -> int:
    """Makes the features of the rows in `message`. Returns how many of them it has marked in `deferred`.

    The message is a list. Its first item has a value for each of the log's cells, and each further item has
    one row's values for the cells `varying`. `bags[row, slot]` gets the start and the end of its `ids`. A
    feature whose cells don't vary is made once, and all rows share its ids.
    """
    features, steps, joins = _uncounted(program[0]), _uncounted(program[1]), _uncounted(program[2])
    sources, reads_points = program[3:]
    addresses = np.empty(len(cleaning), np.int64)
    scratch = np.empty(NUMBER_BYTES + MAX_TEXT_BYTES + 8, np.uint8)
    buffer = np.int64(scratch.ctypes.data)
    row = pointer_to(addresses, 0), pointer_to(cleaning, 0), pointer_to(sources, 0)
    varies = np.zeros(len(cleaning), np.bool_)
    for cell in varying:
        varies[cell] = True
    for join in joins:
        for cell in range(join.first_cell, len(varies)):
            varies[cell] = _any_varies(varies, sources, join)
    feature_varies = np.zeros(len(features), np.bool_)
    for number in range(len(features)):
        feature_varies[number] = _any_varies(varies, sources, features[number])

    first_row = cells.read_cell(np.int64(np.frombuffer(message, np.uint8).ctypes.data))[2]
    _, count, address = cells.read_cell(first_row)
    for cell in range(count):
        addresses[cell] = address
        address = cells.after_cell(address)
    used = deferrals = 0
    for r in range(len(deferred)):
        address = cells.read_cell(address)[2]
        for cell in varying:
            addresses[cell] = address
            address = cells.after_cell(address)
        is_joined = True
        for join in joins:
            is_joined &= _join(row, join, buffer)
        for number, feature in enumerate(features):
            column = feature.output
            is_good = is_joined
            if r and not feature_varies[number]:
                is_good = not deferred[0, number]
                if feature.is_slot:
                    bags[r, column, 0], bags[r, column, 1] = bags[0, column, 0], bags[0, column, 1]
                else:
                    dense[r, column] = dense[0, column]
            else:
                count, item = np.int64(1), np.int64(0)
                if feature.is_list:
                    kind, count, item = cells.read_cell(addresses[sources[feature.first_source]])
                    is_good &= (kind == cells.LIST or kind == cells.NULL) and count <= MAX_LIST_LENGTH
                count *= is_good
                if feature.is_slot and used + count > len(ids):
                    return NO_ROOM
                first_id = used
                for _ in range(count):
                    value = _apply_chain(steps, feature, row, item, reads_points, buffer)
                    is_good &= abs(value) <= _FLOAT32_MAX
                    if feature.is_slot:
                        ids[used] = np.int64(value) if is_good else 0
                        used += 1
                    else:
                        dense[r, column] = value
                    item = item and cells.after_cell(item)
                if feature.is_slot:
                    bags[r, column, 0], bags[r, column, 1] = first_id, used
            deferred[r, number] = not is_good
            deferrals += not is_good
    scratch[0] = addresses[0]  # keeps both alive until here: numba frees an array after its last use
    return deferrals


@serial
def count_ids(bags: np.ndarray, ids: np.ndarray, first_ids: np.ndarray, counts: np.ndarray) -> None:
    """Adds each slot's present values to `counts[0]`, and its unseen ones to `counts[1]`."""
    for r in range(len(bags)):
        for slot in range(len(first_ids)):
            for position in range(bags[r, slot, 0], bags[r, slot, 1]):
                counts[0, slot] += ids[position] >= UNKNOWN_ID
                counts[1, slot] += UNKNOWN_ID <= ids[position] < first_ids[slot]
