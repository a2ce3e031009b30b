"""Which rank holds which of a table's keys. As in HugeCTR, that is slot or key modulo the count of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Shards:
    count: int
    by_slot: bool

    def owners(self, keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return (slots if self.by_slot else keys) % self.count

    def ranges(self, rank: int, offsets: Sequence[int], sizes: Sequence[int]) -> list[range]:
        """For each slot, every key that the rank could hold."""
        whole = [range(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
        if self.by_slot:
            return [keys if slot % self.count == rank else keys[:0] for slot, keys in enumerate(whole)]
        return [keys[(rank - keys.start) % self.count :: self.count] for keys in whole]
