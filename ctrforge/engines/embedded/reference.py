"""The reference path: plain PyTorch operations on any device, easy to check against the formulae."""

import numpy as np
import torch

from ctrforge.data.batch import Batch, Keys
from ctrforge.engines.embedded.forward import forward
from ctrforge.engines.embedded.rules import apply_rule
from ctrforge.engines.embedded.state import State, StepSizes
from ctrforge.graph.layers.embedding import Embedding


class ReferencePath:
    def __init__(self, state: State) -> None:
        self._state = state

    def train(self, batch: Batch, sizes: StepSizes) -> np.ndarray:
        """Returns each loss."""
        state = self._state
        rows, blocks, vectors, embedded = [], [], [], []
        for node, table, keys in zip(state.graph.tables, state.tables, batch.sparse, strict=True):
            distinct, first, numbers = np.unique(keys.values, return_index=True, return_inverse=True)
            first_cells = np.searchsorted(keys.cell_offsets(), first, "right") - 1
            rows.append(table.admit(distinct, first_cells % keys.slot_count, state.step))
            blocks.append(table.settled_blocks(rows[-1], state.step))
            vectors.append(blocks[-1][:, 0].clone().requires_grad_())
            embedded.append(self._pool(node.layer, vectors[-1], numbers, keys))

        with torch.enable_grad():
            weights = state.dense[0].clone().requires_grad_()
            values = self._run(batch, embedded, weights, training=True)
            losses = torch.stack([values[node.name].mean() for node in state.graph.losses])
            dense_gradient, *gradients = torch.autograd.grad(
                losses.sum(), [weights, *vectors], materialize_grads=True
            )

        penalties = state.penalties(len(batch), dense_gradient)
        apply_rule(state.optimizer, state.dense, dense_gradient, sizes.dense)
        for n, table in enumerate(state.tables):
            apply_rule(table.optimizer, blocks[n], gradients[n], sizes.tables[n])
            table.blocks[self._on_device(rows[n])] = blocks[n]
            table.settled_at[rows[n]] = state.step + 1
        return losses.detach().cpu().numpy() + penalties

    def logits(self, batch: Batch) -> list[torch.Tensor]:
        state = self._state
        embedded = []
        for node, table, keys in zip(state.graph.tables, state.tables, batch.sparse, strict=True):
            distinct, numbers = np.unique(keys.values, return_inverse=True)
            rows = table.index.find(distinct)
            vectors = table.blocks.new_zeros((len(rows), node.layer.width))
            vectors[self._on_device(rows >= 0)] = table.settled_blocks(rows[rows >= 0], state.step)[:, 0]
            embedded.append(self._pool(node.layer, vectors, numbers, keys))
        values = self._run(batch, embedded, state.dense[0], training=False)
        return [values[name] for name in state.graph.logits]

    def _on_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._state.device)

    @torch.enable_grad()
    def _pool(self, layer: Embedding, vectors: torch.Tensor, numbers: np.ndarray, keys: Keys) -> torch.Tensor:
        pooled = vectors.index_select(0, self._on_device(numbers))
        if keys.offsets is not None:
            lengths = self._on_device(np.diff(keys.offsets))
            cells = torch.repeat_interleave(lengths)
            pooled = vectors.new_zeros((len(lengths), layer.width)).index_add(0, cells, pooled)
            if layer.combiner == "mean":
                pooled = pooled / lengths.clamp(min=1)[:, None]
        return pooled.view(-1, keys.slot_count, layer.width)

    def _run(
        self, batch: Batch, embedded: list[torch.Tensor], weights: torch.Tensor, training: bool
    ) -> dict[str, torch.Tensor]:
        graph, by_layer = self._state.graph, self._state.by_layer(weights)
        contexts = self._state.contexts(training)
        labels = self._on_device(batch.labels).split(list(graph.data.labels.values()), dim=1)
        values = {graph.data.dense: self._on_device(batch.dense)}
        values.update(zip(graph.data.labels, labels, strict=True))
        values.update(zip((table.name for table in graph.tables), embedded, strict=True))
        for node in graph.nodes:
            inputs = [values[name] for name in node.bottoms]
            outputs = forward(node.layer, inputs, by_layer[node.name], contexts[node.name])
            values.update(zip(node.tops, outputs, strict=True))
        return values
