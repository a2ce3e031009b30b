"""The division of an embedding table's keys among the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Shards:
    """The rule for which of `count` ranks holds a key: as in HugeCTR, its slot or itself modulo `count`."""

    count: int
    by_slot: bool

    def owners(self, keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Returns the rank that holds each key."""
        return (slots if self.by_slot else keys) % self.count

    def ranges(self, rank: int, offsets: Sequence[int], sizes: Sequence[int]) -> list[range]:
        """Returns for each slot the range of all keys that a rank could hold."""
        whole = [range(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
        if self.by_slot:
            return [keys if slot % self.count == rank else keys[:0] for slot, keys in enumerate(whole)]
        return [range(keys.start + (rank - keys.start) % self.count, keys.stop, self.count) for keys in whole]
