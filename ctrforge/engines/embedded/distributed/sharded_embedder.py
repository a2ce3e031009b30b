"""A table that is split over the ranks. Each sends a batch's distinct keys to their owners, once each."""

from typing import Any

import numpy as np
import torch

from ctrforge.data.batch import Keys
from ctrforge.engines.embedded.devices import to_device
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.embedder import Bags, Embedder
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.shards import Shards
from ctrforge.graph.layers.embedding import Embedding


class ShardedEmbedder:
    """`own` works on this rank's rows. To it, each key that arrives is a cell."""

    def __init__(self, state: State, layer: Embedding, shards: Shards, own: Embedder) -> None:
        assert isinstance(state.communicator, ProcessGroup)
        self._group, self._layer, self._shards, self.own = state.communicator, layer, shards, own

    def read(self, keys: Keys, pooled: torch.Tensor, training: bool, slots: np.ndarray | None = None) -> None:
        group = self._group
        self._cells = cells = Bags(keys, self._layer.combiner, pooled.device, slots)
        owners = self._shards.owners(cells.keys, cells.slots)
        order, counts = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=group.size)
        self._order = to_device(order, pooled.device)
        self._asking, self._asked = counts.tolist(), group.all_to_all_counts(counts)
        questions = torch.from_numpy(np.stack([cells.keys[order], cells.slots[order]], axis=1))
        asked_keys, asked_slots = group.all_to_all(questions, self._asking, self._asked).numpy().T.copy()

        answers = pooled.new_empty((len(asked_keys), self._layer.width))
        if len(answers):
            self.own.read(Keys(asked_keys, 1), answers, training, asked_slots)
        vectors = group.all_to_all(answers, self._asked, self._asking)
        cells.pool(torch.empty_like(vectors).index_copy_(0, self._order, vectors), pooled)

    def update(self, gradients: torch.Tensor, step_size: Any) -> None:
        # A rank's loss is the mean over its own rows.
        merged = self._cells.merge(gradients).index_select(0, self._order) / self._group.size
        received = self._group.all_to_all(merged, self._asking, self._asked)
        if len(received):
            self.own.update(received, step_size)
