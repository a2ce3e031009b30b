"""Everything that training changes. Both paths work on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.forward import Context
from ctrforge.engines.embedded.precision import Precision
from ctrforge.engines.embedded.randomness import KEEP_ALL, DropoutMask, stream
from ctrforge.engines.embedded.regularizer import Regularizer
from ctrforge.engines.embedded.tables.direct import DirectTable
from ctrforge.engines.embedded.tables.growing import Table
from ctrforge.engines.embedded.tables.shards import Shards
from ctrforge.engines.embedded.tables.stored import StoredTable
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.elementwise import Dropout
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import ModelFiles, Weights, write_dense


@dataclass(frozen=True)
class TableSpec:
    optimizer: Optimizer
    capacity: int | None = None
    # Each slot's offset and size, for a table that reserves a row for every key.
    declared: tuple[Sequence[int], Sequence[int]] | None = None


@dataclass(frozen=True)
class StepSizes:
    dense: float
    tables: Sequence[float]


class State:
    """`dense` is `[1 + states, parameters]`, with the weights in the order of HugeCTR's dense file.

    `gpus` is how many this rank's batch would be split over, which a regulariser's strength depends on.
    `by_key` splits every table over the team by key.
    """

    def __init__(
        self,
        graph: Graph,
        optimizer: Optimizer,
        seed: int,
        device: torch.device,
        tables: Sequence[TableSpec] | None = None,
        gpus: int = 1,
        communicator: Communicator | None = None,
        by_key: bool = False,
    ) -> None:
        self.graph = graph
        self.optimizer = optimizer
        self.device = device
        self.communicator = communicator or Communicator()
        self.precision = Precision("fp32", None, device)
        self.step = 0
        self.regularizer = Regularizer(graph, device, gpus, self.communicator.size)
        self._seed = seed
        self._dropouts = {n.name: n.layer.dropout_rate for n in graph.nodes if isinstance(n.layer, Dropout)}

        shape = 1 + optimizer.state_count, graph.dense_parameter_count
        self.dense = torch.zeros(shape, dtype=torch.float32, device=device)
        self.statistics = {
            node.name: self.dense.new_tensor([[0], [1]]).repeat(1, graph.shapes[node.name][1])
            for node in graph.batch_norms
        }
        self._contexts = {
            training: {n.name: Context(training, KEEP_ALL, self.statistics.get(n.name)) for n in graph.nodes}
            for training in (False, True)
        }
        self.shards = [
            Shards(self.communicator.size, n.layer.shard_by == "slot" and not by_key) for n in graph.tables
        ]
        self.tables: list[Any] = []
        for position, node in enumerate(graph.tables):
            spec = tables[position] if tables else TableSpec(optimizer)
            limits = node.layer.initial_limits(graph.shapes[node.name][1])
            rows = stream(seed, "table", position)
            shape_and_start = node.layer.width, spec.optimizer, limits, rows, spec.capacity, device
            ranges = spec.declared and self.shards[position].ranges(self.communicator.rank, *spec.declared)
            self.tables.append(DirectTable(*shape_and_start, ranges) if ranges else Table(*shape_and_start))

    @classmethod
    def for_scoring(cls, graph: Graph, weights: Weights, device: torch.device) -> "State":
        state = cls(graph, Optimizer("sgd"), 0, device)  # SGD keeps nothing beside the weights
        state.load_dense(weights.dense, weights.statistics)
        state.tables = [StoredTable(rows, device) for rows in weights.tables]
        return state

    def load_dense(self, weights: np.ndarray, statistics: Sequence[np.ndarray]) -> None:
        self.dense[0] = torch.from_numpy(weights)
        for ours, values in zip(self.statistics.values(), statistics, strict=True):
            ours.copy_(torch.from_numpy(values))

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

    def masks(self) -> dict[str, DropoutMask]:
        """Each Dropout layer's, for the coming step."""
        return {
            name: DropoutMask.draw(rate, self._seed, self.step + 1, position, self.communicator.rank)
            for position, (name, rate) in enumerate(self._dropouts.items())
        }

    def contexts(self, training: bool) -> dict[str, Context]:
        """Each layer's, for the coming step or for evaluation."""
        masks = self.masks() if training else {}
        return self._contexts[training] | {name: Context(True, mask) for name, mask in masks.items()}

    def take_leaders_statistics(self) -> None:
        """As in HugeCTR, each rank normalises its own rows, and the first one's running values count."""
        for values in self.statistics.values():
            values.copy_(self.communicator.broadcast(values.cpu()))

    def penalties(self, rows: int, gradient: torch.Tensor | None = None) -> torch.Tensor:
        """The regularizers' share of the reported loss. Their gradient is added to `gradient`."""
        return self.regularizer.penalty(self.dense[0], rows, gradient)

    def step_sizes(self, dense_rate: float, table_rates: Sequence[float]) -> StepSizes:
        pairs = zip(self.tables, table_rates, strict=True)
        tables = [table.optimizer.step_size(rate, self.step + 1) for table, rate in pairs]
        return StepSizes(self.optimizer.step_size(dense_rate, self.step + 1), tables)

    def finish_step(self, sizes: StepSizes) -> None:
        self.step += 1
        for table, size in zip(self.tables, sizes.tables, strict=True):
            table.lazy_updates.record(self.step, size)

    def save_dense(self, folder: Path, files: ModelFiles) -> None:
        statistics = [values.cpu().numpy() for values in self.statistics.values()]
        write_dense(folder, files, self.dense[0].cpu().numpy(), statistics)
