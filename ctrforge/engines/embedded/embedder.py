"""The interface of an embedding lookup, and the pooling of vectors into bags.

As in PyTorch's EmbeddingBag, a bag is the keys that one row has in one slot.
"""

from typing import Any, Protocol

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.tables.growing import power_of_two
from ctrforge.engines.embedded.tables.key_kernels import number_keys


class Embedder(Protocol):
    """The lookup and the optimizer update of one embedding table."""

    def read(self, keys: Any, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None) -> None:
        """Writes each bag's pooled vector into a row of `pooled`.

        `slots` gives each bag's slot, for bags that are not laid out row by row and slot by slot.
        """

    def update(self, gradients: torch.Tensor, step_size: Any) -> None:
        """Updates the table rows of the last training `read`. `gradients` has a row for each bag.

        It may overwrite `gradients`.
        """


class Bags:
    """A batch's distinct keys in order of first occurrence, and the bags that hold each of them."""

    def __init__(
        self, keys: Keys, combiner: str, device: torch.device, slots: np.ndarray | None = None
    ) -> None:
        offsets, size = keys.cell_offsets(), len(keys.values)
        seen, distinct = np.empty(power_of_two(2 * size), np.int32), np.empty(size, np.int64)
        first_bags, inverse = np.empty((2, size), np.int32)
        count = number_keys(keys.values, offsets, seen, distinct, first_bags, inverse)
        self.keys, first_bags = distinct[:count], first_bags[:count]
        self.slots = first_bags % keys.slot_count if slots is None else slots[first_bags]
        lengths = np.diff(offsets)
        bags = np.arange(size) if keys.offsets is None else np.repeat(np.arange(len(lengths)), lengths)
        self._inverse = to_device(inverse, device)
        self._bags = to_device(bags, device)
        divisors = np.maximum(lengths, 1).astype(np.float32)[:, None]
        self._divisors = to_device(divisors, device) if combiner == "mean" else 1

    def pool(self, vectors: torch.Tensor, pooled: torch.Tensor) -> None:
        """Writes each bag's sum or mean into `pooled`, given a vector for each distinct key."""
        pooled.zero_().index_add_(0, self._bags, vectors.index_select(0, self._inverse)).div_(self._divisors)

    def key_gradients(self, gradients: torch.Tensor) -> torch.Tensor:
        """Returns each distinct key's gradient, given each bag's. It is the backward pass of `pool`."""
        merged = gradients.new_zeros((len(self.keys), gradients.shape[1]))
        return merged.index_add_(0, self._inverse, (gradients / self._divisors).index_select(0, self._bags))
