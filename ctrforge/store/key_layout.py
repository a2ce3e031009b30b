"""Infers how a table's keys were made from ids, for HugeCTR models, which don't record that.

Without its reader's `slot_size_array`, HugeCTR adds no offsets, and equal ids in different columns share a
row. But a Localized table has a separate key space on each GPU, so they share it only on the same GPU.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.store.weights import TableRows, Weights

# Odd and large: added with wrap-round, it keeps the GPUs' key spaces apart within one table.
_SPACE_STRIDE = np.int64(0x2545F4914F6CDD1D)


def space_offsets(slots: np.ndarray, gpus: int) -> np.ndarray:
    """For each slot, the offset that moves its ids into the key space of the GPU that holds the slot."""
    return (slots.astype(np.int64) % gpus) * _SPACE_STRIDE


def has_offsets(rows: TableRows, sizes: Sequence[int], offsets: Sequence[int]) -> bool:
    """Whether a table's stored keys are consistent with the given slot sizes and offsets."""
    starts = np.array(offsets)
    ends = starts + np.array(sizes)
    if rows.slots is not None:
        return bool(((rows.keys >= starts[rows.slots]) & (rows.keys < ends[rows.slots])).all())
    # With offsets, no key lies outside the table's range, and some key is too large to be any column's id.
    inside = ((rows.keys >= starts[0]) & (rows.keys < ends[-1])).all()
    slots_in_use = len(np.unique(np.searchsorted(starts, rows.keys, "right")))
    return bool(inside and (rows.keys.max(initial=0) >= max(sizes) or slots_in_use == len(sizes)))


def lacks_offsets(rows: TableRows) -> bool:
    """Whether a table was certainly trained without offsets: its slots' key ranges overlap or descend."""
    if rows.slots is None:
        return False
    ranges = [
        (keys.min(), keys.max()) for keys in (rows.keys[rows.slots == s] for s in np.unique(rows.slots))
    ]
    return any(high >= low for (_, high), (low, _) in itertools.pairwise(ranges))


def gpu_count(rows: TableRows, slot_count: int) -> int:
    """Infers the number of GPUs that trained a Localized table from the order of its stored rows.

    HugeCTR writes one GPU's rows after another's, and slot s lives on GPU s % count.
    """
    if rows.slots is None:
        return 1
    return next(n for n in range(slot_count, 0, -1) if (np.diff(rows.slots % n) >= 0).all())


def in_key_spaces(rows: TableRows, gpus: int) -> TableRows:
    """A Localized table's rows, rekeyed so that equal ids on different GPUs have different keys."""
    if rows.slots is None:
        return rows
    return TableRows(rows.keys + space_offsets(rows.slots, gpus), rows.slots, rows.vectors)


def with_offsets(rows: TableRows, sizes: Sequence[int], offsets: Sequence[int], gpus: int) -> TableRows:
    """Converts a table that was trained without slot offsets into one that has them.

    Each slot gets its own copy of every row that it could look up, so the model's scores stay the same.
    """
    on_gpu = np.zeros(len(rows.keys), int) if rows.slots is None else rows.slots % gpus
    reached = [
        np.flatnonzero((on_gpu == slot % gpus) & (rows.keys >= 0) & (rows.keys < size))
        for slot, size in enumerate(sizes)
    ]
    chosen = np.concatenate(reached)
    slots = np.repeat(np.arange(len(sizes)), list(map(len, reached)))
    keys = rows.keys[chosen] + np.array(offsets)[slots]
    return TableRows(keys, None if rows.slots is None else slots, rows.vectors[chosen])


def share_of_keys_found(
    weights: Weights, data: Dataset, schema: Schema, max_batches: int | None = None
) -> float:
    """The fraction of a dataset's keys, counting repeats, that have a vector in the model's tables."""
    from ctrforge.store.key_index import StoredKeys  # numba is slow to import

    indexes = [StoredKeys(rows.keys) for rows in weights.tables]
    found = total = 0
    for batch in Reader(data, schema).once(2048, max_batches):
        for index, keys in zip(indexes, batch.sparse, strict=True):
            found += int((index.find(keys.values) >= 0).sum())
            total += len(keys.values)
    return float(found / total) if total else 1.0
