"""Leaves the embedding rows of reused ids out of a warm start, so that each engine initialises them anew."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ctrforge.data.schema import Schema
from ctrforge.io.paths import writing
from ctrforge.log import log
from ctrforge.store.weights import TableRows, Weights, release_pages

_ROWS_PER_CHUNK = 1 << 16


def without_evicted_rows(weights: Weights, schema: Schema, reused: Mapping[str, np.ndarray]) -> Weights:
    """The weights without the rows of the `reused` ids, which are given by column. `schema` made the keys."""
    tables = []
    dropped = 0
    for rows, slots, offsets in zip(weights.tables, schema.sparse, schema.offsets, strict=True):
        keys = [
            reused[slot.name] + offset
            for slot, offset in zip(slots, offsets, strict=True)
            if slot.name in reused
        ]
        if keys and (is_evicted := np.isin(rows.keys, np.concatenate(keys))).any():
            dropped += int(is_evicted.sum())
            rows = _only(rows, ~is_evicted)
        tables.append(rows)
    if dropped:
        log.info(f"{dropped:,} embedding rows start afresh, because their ids now stand for other values")
    return replace(weights, tables=tables)


def _only(rows: TableRows, is_kept: np.ndarray) -> TableRows:
    """The chosen rows. Their vectors are mapped from a temporary file, as a table may exceed the memory."""
    keys = rows.keys[is_kept]
    vectors = rows.vectors[:0]
    if len(keys):
        # The file has no name, and lasts as long as its mapping.
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
            for start in range(0, len(is_kept), _ROWS_PER_CHUNK):
                chunk = slice(start, start + _ROWS_PER_CHUNK)
                file.write(rows.vectors[chunk][is_kept[chunk]].tobytes())
                release_pages(rows.vectors)
            file.flush()
            vectors = np.asarray(np.memmap(file, vectors.dtype, "r", shape=(len(keys), vectors.shape[1])))
    return TableRows(keys, None if rows.slots is None else rows.slots[is_kept], vectors)
