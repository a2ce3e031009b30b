"""A table that is split over the ranks. Each sends a batch's distinct keys to their owners, once each."""

from typing import Any

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.engines.embedded.devices import to_device
from ctrforge.engines.embedded.distributed.process_group import Peers
from ctrforge.engines.embedded.embedder import Cells, Embedder
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.shards import Shards
from ctrforge.graph.layers.embedding import Embedding


class ShardedEmbedder:
    """`own` works on this rank's rows. To it, each key that arrives is a cell."""

    def __init__(self, state: State, layer: Embedding, shards: Shards, own: Embedder) -> None:
        assert isinstance(state.team, Peers)
        self._peers, self._layer, self._shards, self.own = state.team, layer, shards, own

    def read(self, keys: Keys, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None) -> None:
        peers = self._peers
        self._cells = cells = Cells(keys, self._layer.combiner, pooled.device, slots)
        owners = self._shards.owners(cells.keys, cells.slots)
        order, counts = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=peers.size)
        self._order = to_device(order, pooled.device)
        self._asking, self._asked = counts.tolist(), peers.swap_counts(counts)
        questions = torch.from_numpy(np.stack([cells.keys[order], cells.slots[order]], axis=1))
        asked_keys, asked_slots = peers.swap(questions, self._asking, self._asked).numpy().T.copy()

        answers = pooled.new_empty((len(asked_keys), self._layer.width))
        if len(answers):
            self.own.read(Keys(asked_keys, 1), answers, training, asked_slots)
        vectors = peers.swap(answers, self._asked, self._asking)
        cells.pool(torch.empty_like(vectors).index_copy_(0, self._order, vectors), pooled)

    def update(self, gradients: torch.Tensor, step_size: Any) -> None:
        # A rank's loss is the mean over its own rows.
        merged = self._cells.merge(gradients).index_select(0, self._order) / self._peers.size
        received = self._peers.swap(merged, self._asking, self._asked)
        if len(received):
            self.own.update(received, step_size)
