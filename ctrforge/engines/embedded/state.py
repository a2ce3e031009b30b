"""Everything that training changes. Both paths work on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ctrforge.engines.embedded.forward import Context
from ctrforge.engines.embedded.randomness import KEEP_ALL, DropoutMask, stream
from ctrforge.engines.embedded.table import Table
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.elementwise import Dropout
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import ModelFiles, Weights, write_dense, write_table


@dataclass(frozen=True)
class TableSpec:
    optimizer: Optimizer
    capacity: int | None = None


@dataclass(frozen=True)
class StepSizes:
    dense: float
    tables: Sequence[float]


class State:
    """`dense` is `[1 + states, parameters]`, with the weights in the order of HugeCTR's dense file.

    `gpus` is how many the batch would be split over, which a regulariser's strength depends on.
    """

    def __init__(
        self,
        graph: Graph,
        optimizer: Optimizer,
        seed: int,
        device: torch.device,
        tables: Sequence[TableSpec] | None = None,
        gpus: int = 1,
    ) -> None:
        self.graph = graph
        self.optimizer = optimizer
        self.device = device
        self.step = 0
        self._seed, self._gpus = seed, gpus
        self._dropouts = {n.name: n.layer.dropout_rate for n in graph.nodes if isinstance(n.layer, Dropout)}

        shape = 1 + optimizer.state_count, graph.dense_parameter_count
        self.dense = torch.zeros(shape, dtype=torch.float32, device=device)
        self.statistics = {
            node.name: self.dense.new_tensor([[0], [1]]).repeat(1, graph.shapes[node.name][1])
            for node in graph.batch_norms
        }
        self.tables = []
        for position, node in enumerate(graph.tables):
            spec = tables[position] if tables else TableSpec(optimizer)
            limits = node.layer.initial_limits(graph.shapes[node.name][1])
            rows = stream(seed, "table", position)
            self.tables.append(Table(node.layer.width, spec.optimizer, limits, rows, spec.capacity, device))

    @classmethod
    def for_scoring(cls, graph: Graph, weights: Weights, device: torch.device) -> "State":
        state = cls(graph, Optimizer("sgd"), 0, device)  # SGD keeps nothing beside the weights
        state.load(weights)
        return state

    def load(self, weights: Weights) -> None:
        self.dense[0] = torch.from_numpy(weights.dense)
        for ours, values in zip(self.statistics.values(), weights.statistics, strict=True):
            ours.copy_(torch.from_numpy(values))
        for table, rows in zip(self.tables, weights.tables, strict=True):
            table.load(rows, self.step)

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

    def contexts(self, training: bool) -> dict[str, Context]:
        """Each layer's, for the coming step or for evaluation."""
        masks = {
            name: DropoutMask.draw(rate, self._seed, self.step + 1, position)
            for position, (name, rate) in enumerate(self._dropouts.items() if training else ())
        }
        names = (node.name for node in self.graph.nodes)
        return {
            name: Context(training, masks.get(name, KEEP_ALL), self.statistics.get(name)) for name in names
        }

    def penalties(self, rows: int, gradient: torch.Tensor | None = None) -> np.ndarray:
        """Each loss's regularisation term. Their gradients are added to `gradient`."""
        weights, terms = self.dense[0], np.zeros(len(self.graph.losses))
        for position, loss in enumerate(node.layer for node in self.graph.losses):
            if loss.lambda_:
                strength, is_l2 = loss.lambda_ * self._gpus / rows, loss.regularizer_type == "L2"
                terms[position] = (
                    strength * (weights.square().sum() / 2 if is_l2 else weights.abs().sum()).item()
                )
                if gradient is not None:
                    gradient.add_(weights if is_l2 else weights.sign(), alpha=strength)
        return terms

    def step_sizes(self, dense_rate: float, table_rates: Sequence[float]) -> StepSizes:
        pairs = zip(self.tables, table_rates, strict=True)
        tables = [table.optimizer.step_size(rate, self.step + 1) for table, rate in pairs]
        return StepSizes(self.optimizer.step_size(dense_rate, self.step + 1), tables)

    def finish_step(self, sizes: StepSizes) -> None:
        self.step += 1
        for table, size in zip(self.tables, sizes.tables, strict=True):
            table.deferred.record(self.step, size)

    def save_dense(self, folder: Path, files: ModelFiles) -> None:
        statistics = [values.cpu().numpy() for values in self.statistics.values()]
        write_dense(folder, files, self.dense[0].cpu().numpy(), statistics)

    def save_weights(self, folder: Path, files: ModelFiles) -> None:
        self.save_dense(folder, files)
        for position, (node, table) in enumerate(zip(self.graph.tables, self.tables, strict=True)):
            slots = table.slots[: len(table)] if node.layer.shard_by == "slot" else None
            vectors = table.settled_values(np.arange(len(table)), self.step)
            write_table(folder / files.table(position), table.index.keys, slots, vectors)
