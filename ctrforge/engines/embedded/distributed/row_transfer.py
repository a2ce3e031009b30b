"""Sends batches between ranks as their raw arrays, which are received straight into their final memory."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import distributed as dist

from ctrforge.data.batch import Batch, Keys, PaddedKeys
from ctrforge.data.buffers import empty


def send_batches(batches: Mapping[int, Batch | None], group: Any) -> None:
    """Sends each rank in `batches` its batch, or word that there is none. All transfers run at once."""
    messages = []
    for rank, batch in batches.items():
        arrays = [] if batch is None else _arrays_of(batch)
        header = np.frombuffer(bytearray(json.dumps(_describe(batch, arrays)).encode()), np.uint8)
        for array in (np.array([len(header)]), header, *arrays):
            if array is not None and array.size:
                messages.append((torch.from_numpy(array), rank))
    for transfer in [dist.isend(tensor, rank, group) for tensor, rank in messages]:
        assert transfer
        transfer.wait()


def receive_batch(source: int, group: Any) -> Batch | None:
    """Receives what rank `source` gave `send_batches` for this rank."""

    def receive(shape: Sequence[int], dtype: Any) -> np.ndarray:
        array = empty(shape, dtype)
        if array.size:
            dist.recv(torch.from_numpy(array), source, group)
        return array

    header = json.loads(receive(receive([1], np.int64).tolist(), np.uint8).tobytes())
    if header is None:
        return None
    arrays: Any = (layout and receive(*layout) for layout in header["arrays"])
    labels, dense = next(arrays), next(arrays)
    sparse = tuple(
        (PaddedKeys if is_padded else Keys)(next(arrays), slot_count, next(arrays))
        for is_padded, slot_count in header["tables"]
    )
    return Batch(labels, dense, sparse, dict(zip(header["extras"], arrays, strict=True)))


def _arrays_of(batch: Batch) -> list[np.ndarray | None]:
    sparse = [array for keys in batch.sparse for array in (keys.values, keys.offsets)]
    return [batch.labels, batch.dense, *sparse, *batch.extras.values()]


def _describe(batch: Batch | None, arrays: Sequence[np.ndarray | None]) -> dict[str, Any] | None:
    if batch is None:
        return None
    return {
        "arrays": [None if array is None else (array.shape, array.dtype.str) for array in arrays],
        "tables": [(isinstance(keys, PaddedKeys), keys.slot_count) for keys in batch.sparse],
        "extras": list(batch.extras),
    }
