"""The lookup and update of an embedding table that is sharded over several ranks."""

from typing import Any

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.embedder import Bags, Embedder
from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.shards import Shards
from ctrforge.graph.layers.embedding import Embedding


class ShardedEmbedder:
    """An `Embedder` that sends each of a batch's distinct keys to the rank that holds it, by all-to-all.

    `local` is the embedder of this rank's shard. It treats each key that arrives as a bag of one key.
    """

    def __init__(self, state: State, layer: Embedding, shards: Shards, local: Embedder) -> None:
        assert isinstance(state.communicator, ProcessGroup)
        self._group = state.communicator
        self._layer = layer
        self._shards = shards
        self.local = local

    def read(self, keys: Keys, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None) -> None:
        group = self._group
        self._bags = bags = Bags(keys, self._layer.combiner, pooled.device, slots)
        owners = self._shards.owners(bags.keys, bags.slots)
        order = np.argsort(owners.astype(np.uint16), kind="stable")  # a counting sort, for so narrow a type
        counts = np.bincount(owners, minlength=group.size)
        self._order = to_device(order, pooled.device)
        self._send_counts = counts.tolist()
        self._receive_counts = group.all_to_all_counts(counts)
        requests = torch.from_numpy(np.stack([bags.keys[order], bags.slots[order]], axis=1))
        received = group.all_to_all(requests, self._send_counts, self._receive_counts)
        requested_keys, requested_slots = received.numpy().T.copy()

        replies = pooled.new_empty((len(requested_keys), self._layer.width))
        if len(replies):
            self.local.read(Keys(requested_keys, 1), replies, training, requested_slots)
        vectors = group.all_to_all(replies, self._receive_counts, self._send_counts)
        bags.pool(torch.empty_like(vectors).index_copy_(0, self._order, vectors), pooled)

    def update(self, gradients: torch.Tensor, step_size: Any) -> None:
        # Each rank's loss is a mean over only that rank's rows, so the ranks' gradients are averaged.
        merged = self._bags.key_gradients(gradients).index_select(0, self._order) / self._group.size
        received = self._group.all_to_all(merged, self._send_counts, self._receive_counts)
        if len(received):
            self.local.update(received, step_size)
