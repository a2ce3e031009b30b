"""Everything that training changes. Both paths work on it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from ctrforge.engines.embedded.deferred import DeferredSteps
from ctrforge.engines.embedded.randomness import DropoutMask, stream
from ctrforge.engines.embedded.table import Table
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers import Dropout
from ctrforge.optimizer import Optimizer
from ctrforge.store.model import ModelFiles, SavedModel, write_array, write_table

_ROWS_PER_WRITE = 1 << 16


class State:
    """`dense` is `[1 + states, parameters]`, with the weights in the order of HugeCTR's dense file."""

    def __init__(
        self,
        graph: Graph,
        optimizer: Optimizer,
        seed: int,
        device: torch.device,
        capacities: Sequence[int] | None = None,
    ) -> None:
        self.graph = graph
        self.optimizer = optimizer
        self.device = device
        self.step = 0
        self.deferred = DeferredSteps(optimizer)
        self._seed = seed
        self._dropouts = {n.name: n.layer.rate for n in graph.nodes if isinstance(n.layer, Dropout)}

        depth = 1 + optimizer.state_count
        self.dense = torch.zeros((depth, graph.dense_parameter_count), dtype=torch.float32, device=device)
        self.tables = [
            Table(
                (depth, table.layer.width),
                table.layer.initial_limits(graph.shapes[table.name][1]),
                stream(seed, "table", position),
                capacities[position] if capacities else None,
                device,
            )
            for position, table in enumerate(graph.tables)
        ]

    @classmethod
    def for_scoring(cls, model: SavedModel, device: torch.device) -> "State":
        state = cls(model.graph, Optimizer("sgd"), 0, device)  # SGD keeps nothing beside the weights
        state.dense[0] = torch.from_numpy(model.dense_weights())
        for position, table in enumerate(state.tables):
            table.load_for_scoring(*model.table(position))
        return state

    def initialise_dense(self) -> None:
        weights = [weight for node in self.graph.nodes for weight in self.graph.weights(node)]
        for position, (weight, values) in enumerate(zip(weights, self._split(self.dense[0]), strict=True)):
            random = np.random.default_rng(stream(self._seed, "dense", position))
            values.copy_(torch.from_numpy(weight.initial.sample(random, weight.count)))

    def by_layer(self, flat: torch.Tensor) -> dict[str, list[torch.Tensor]]:
        """Views of a vector that is laid out like the dense weights."""
        parts = iter(self._split(flat))
        return {n.name: [next(parts).view(w.shape) for w in self.graph.weights(n)] for n in self.graph.nodes}

    def _split(self, flat: torch.Tensor) -> Sequence[torch.Tensor]:
        return flat.split([weight.count for node in self.graph.nodes for weight in self.graph.weights(node)])

    def dropout_masks(self) -> dict[str, DropoutMask]:
        """The masks of the coming step, by layer."""
        return {
            name: DropoutMask.draw(rate, self._seed, self.step + 1, position)
            for position, (name, rate) in enumerate(self._dropouts.items())
        }

    def settled_blocks(self, table: Table, rows: np.ndarray) -> torch.Tensor:
        """A copy of the rows as they stand now."""
        blocks = table.blocks.index_select(0, torch.from_numpy(rows).to(self.device))
        self.deferred.settle(blocks, table.settled_at[rows], self.step)
        return blocks

    def finish_step(self, step_size: float) -> None:
        self.step += 1
        self.deferred.record(self.step, step_size)

    def save_weights(self, folder: Path, files: ModelFiles) -> None:
        write_array(folder / files.dense, [self.dense[0].cpu().numpy()], "<f4")
        for position, (node, table) in enumerate(zip(self.graph.tables, self.tables, strict=True)):
            slots = table.slots[: len(table)] if node.layer.shard_by == "slot" else None
            write_table(folder / files.table(position), table.index.keys, slots, self._settled_vectors(table))

    def _settled_vectors(self, table: Table) -> Iterator[np.ndarray]:
        for start in range(0, len(table), _ROWS_PER_WRITE):
            rows = np.arange(start, min(start + _ROWS_PER_WRITE, len(table)))
            yield self.settled_blocks(table, rows)[:, 0].cpu().numpy()
