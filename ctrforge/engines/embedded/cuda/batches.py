"""A batch on its way to a GPU, packed so that few copies carry it."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.reference.backend import DeviceBatch
from ctrforge.engines.embedded.tables.direct import DirectTable

# cuBLAS and Triton use their widest loads only on arrays that start at a multiple of this many bytes.
_ALIGNMENT = 16


class DeviceKeys(NamedTuple):
    """One table's keys on the device. If `is_multi_hot`, the bags' offsets come before the keys."""

    packed: torch.Tensor
    bag_count: int
    is_multi_hot: bool

    @property
    def values(self) -> torch.Tensor:
        return self.packed[self.bag_count + 1 :] if self.is_multi_hot else self.packed

    def padded(self, bag_count: int, key_count: int) -> "DeviceKeys":
        """Returns the keys followed by empty bags, with room for `key_count` keys."""
        own = self.bag_count + 1
        offsets = self.packed[:own] if self.is_multi_hot else torch.arange(own, device=self.packed.device)
        packed = self.packed.new_full((bag_count + 1 + key_count,), len(self.values))
        packed[:own] = offsets
        packed[bag_count + 1 :][: len(self.values)] = self.values
        return DeviceKeys(packed, bag_count, True)


class Layout(NamedTuple):
    """The shapes and types of arrays that lie one after another in a buffer of bytes."""

    arrays: tuple[tuple[tuple[int, ...], np.dtype], ...]

    def starts(self) -> list[int]:
        """Returns the first byte of each array, and then the size of the buffer."""
        sizes = (int(np.prod(shape)) * dtype.itemsize for shape, dtype in self.arrays)
        return list(itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))

    def pack(self, arrays: Sequence[ArrayLike], device: torch.device) -> torch.Tensor:
        """Copies arrays into a new buffer on the host, which is pinned if the device is a GPU.

        PyTorch reuses a pinned buffer once the copy out of it has finished.
        """
        starts = _starts(self)
        buffer = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
        memory = buffer.numpy()
        for array, (shape, dtype), start in zip(arrays, self.arrays, starts, strict=False):
            np.ndarray(shape, dtype, memory, start)[...] = array
        return buffer

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """Returns the arrays in a buffer as tensors that share its memory."""
        return [
            buffer[start:].view(getattr(torch, dtype.name))[: int(np.prod(shape))].view(shape)
            for (shape, dtype), start in zip(self.arrays, _starts(self), strict=False)
        ]


_starts = functools.lru_cache(64)(Layout.starts)


@dataclass(frozen=True)
class PackedBatch:
    """A batch on the device. Like `DeviceBatch`, it has `labels`, `dense`, `sparse` and `extras`.

    `fixed` holds all that has one size in every batch: labels, dense features, extras and one-hot keys.
    `lists` has the keys of the multi-hot tables, by the tables' positions.
    """

    layout: Layout
    fixed: torch.Tensor
    extra_names: tuple[str, ...]
    lists: Mapping[int, DeviceKeys]

    @classmethod
    def upload(cls, batch: Batch, tables: Sequence[DirectTable], device: torch.device) -> "PackedBatch":
        """Starts to copy a batch to the device, without waiting for it."""
        arrays = [batch.labels, batch.dense, *batch.extras.values()]
        types = [array.dtype for array in arrays]
        lists = {}
        for position, (keys, table) in enumerate(zip(batch.sparse, tables, strict=True)):
            if keys.offsets is None and not table.has_lists:
                arrays.append(keys.values)
                types.append(table.key_type)
                continue
            offsets = keys.cell_offsets()
            dtype = getattr(torch, table.key_type.name)
            packed = torch.empty(
                len(offsets) + len(keys.values), dtype=dtype, pin_memory=device.type == "cuda"
            )
            np.concatenate([offsets, keys.values], out=packed.numpy())
            lists[position] = DeviceKeys(packed.to(device, non_blocking=True), len(offsets) - 1, True)
        layout = Layout(tuple(zip((array.shape for array in arrays), types, strict=True)))
        fixed = layout.pack(arrays, device).to(device, non_blocking=True)
        return cls(layout, fixed, tuple(batch.extras), lists)

    def __len__(self) -> int:
        return self.layout.arrays[0][0][0]

    def tensors(self) -> list[torch.Tensor]:
        """Returns every tensor that the batch holds on the device."""
        return [self.fixed, *(keys.packed for keys in self.lists.values())]

    def with_room(self, key_counts: Sequence[int]) -> "PackedBatch":
        """Returns a copy in which each multi-hot table has room for its entry of `key_counts`."""
        lists = {n: keys.padded(keys.bag_count, key_counts[n]) for n, keys in self.lists.items()}
        return replace(self, fixed=self.fixed.clone(), lists=lists)

    def holds(self, other: "PackedBatch") -> bool:
        """Tells whether another batch can be copied into this one's tensors."""
        is_alike = (self.layout, self.extra_names) == (other.layout, other.extra_names)
        pairs = zip(self.tensors(), other.tensors(), strict=False)
        return is_alike and list(self.lists) == list(other.lists) and all(len(a) >= len(b) for a, b in pairs)

    def copy_from(self, other: "PackedBatch") -> None:
        self.fixed.copy_(other.fixed)
        for position, keys in other.lists.items():
            self.lists[position].packed[: len(keys.packed)].copy_(keys.packed)

    @functools.cached_property
    def _unpacked(self) -> DeviceBatch:
        labels, dense, *others = self.layout.views(self.fixed)
        extras = dict(zip(self.extra_names, others, strict=False))
        sparse = [DeviceKeys(keys, len(keys), False) for keys in others[len(extras) :]]
        for position, keys in self.lists.items():
            sparse.insert(position, keys)
        return DeviceBatch(labels, dense, sparse, extras)

    def __getattr__(self, name: str) -> Any:
        if name not in ("labels", "dense", "sparse", "extras", "slice"):
            raise AttributeError(name)
        return getattr(self._unpacked, name)
