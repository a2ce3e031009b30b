"""The state of a model on one rank: everything that training changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import torch

from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.forward import Context
from ctrforge.engines.embedded.precision import Precision
from ctrforge.engines.embedded.randomness import KEEP_ALL, DropoutMask, stream
from ctrforge.engines.embedded.regularizer import Regularizer
from ctrforge.engines.embedded.tables.direct import DirectTable, SlotRanges
from ctrforge.engines.embedded.tables.growing import GrowingTable
from ctrforge.engines.embedded.tables.interface import Table
from ctrforge.engines.embedded.tables.shards import Shards
from ctrforge.engines.embedded.tables.stored import StoredTable
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.elementwise import Dropout
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import ModelFiles, Weights, write_dense

# Weight decay would shrink the weights of dead units into denormal numbers, which slow some processors. So
# weights below this size are set to zero, once in so many steps.
_TINY_WEIGHT, _STEPS_BETWEEN_FLUSHES = 1e-20, 256


@dataclass(frozen=True)
class TableSpec:
    """The choices from which one embedding table is built."""

    optimizer: Optimizer
    capacity: int | None = None  # the most keys that the table may hold
    slot_ranges: SlotRanges | None = None  # for a table that reserves a row for every key
    initial_limit: float | None = None  # the bound of new rows' values, in place of the layer's


@dataclass(frozen=True)
class StepSizes:
    """One step's learning rates, with Adam's bias correction, for the dense layers and each table."""

    dense: float
    tables: Sequence[float]
    # What weight decay multiplies the dense matrices by.
    shrinkage: float = 1.0
    # The weight of this step's dense weights in their moving average.
    ema_weight: float = 0.0


class State:
    """A model's dense weights, embedding tables, optimizer states and step count, on one rank.

    `dense` is `[1 + states, parameters]`, with the weights in the order of HugeCTR's dense file. `gpus` is
    how many GPUs this rank's batch stands for, which sets a regularizer's strength. `by_key` shards every
    table by key, whatever its layer says.

    With a moving average, `average` is a second state that holds the averages of the dense weights and of
    BatchNorm's statistics. The tables hold their own averages.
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
        # Whether any rank is profiling its steps, which are then not replayed from a CUDA graph.
        self.is_profiled = False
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
        specs = tables or [TableSpec(optimizer)] * len(graph.tables)
        self.tables: list[Table] = [self._new_table(position, spec) for position, spec in enumerate(specs)]
        self.average: State | None = None
        if optimizer.ema_decay:
            self.average = State(graph, Optimizer("sgd"), seed, device, communicator=self.communicator)
        owners = [node.name for node in graph.nodes if optimizer.weight_decay and not node.weights_of]
        layers = map(self.by_layer(self.dense[0]).__getitem__, owners)
        self._decaying = [weights for layer in layers for weights in layer if weights.ndim > 1]

    def _new_table(self, position: int, spec: TableSpec) -> Table:
        node = self.graph.tables[position]
        limits = node.layer.initial_limits(self.graph.shapes[node.name][1])
        if spec.initial_limit is not None:
            limits = [spec.initial_limit] * len(limits)
        random_stream = stream(self._seed, "table", position)
        arguments = node.layer.width, spec.optimizer, limits, random_stream, spec.capacity, self.device
        if spec.slot_ranges is None:
            return GrowingTable(*arguments)
        own_keys = spec.slot_ranges.of_rank(self.shards[position], self.communicator.rank)
        return DirectTable(*arguments, spec.slot_ranges, own_keys)

    @property
    def growing_tables(self) -> list[GrowingTable]:
        """The tables of a state in which no `TableSpec` had `slot_ranges`, with their exact type."""
        assert all(isinstance(table, GrowingTable) for table in self.tables)
        return cast(list[GrowingTable], self.tables)

    @classmethod
    def for_scoring(cls, graph: Graph, weights: Weights, device: torch.device) -> "State":
        """Returns a state that can only score, and whose tables stay in their files."""
        state = cls(graph, Optimizer("sgd"), 0, device)  # SGD keeps nothing beside the weights
        state.load_dense(weights.dense, weights.statistics)
        state.tables = [StoredTable(rows, device) for rows in weights.tables]
        return state

    def load_dense(self, weights: np.ndarray, statistics: Sequence[np.ndarray]) -> None:
        """Sets the dense weights, and each BatchNorm layer's running mean and variance."""
        self.dense[0] = torch.from_numpy(weights)
        for running, values in zip(self.statistics.values(), statistics, strict=True):
            running.copy_(torch.from_numpy(values))
        if self.average:
            self.average.load_dense(weights, statistics)

    def initialise_dense(self) -> None:
        """Draws the dense weights from their initialisers, with the state's seed."""
        weights = [weight for node in self.graph.nodes for weight in self.graph.weights(node)]
        for position, (weight, values) in enumerate(zip(weights, self._split(self.dense[0]), strict=True)):
            random = np.random.default_rng(stream(self._seed, "dense", position))
            values.copy_(torch.from_numpy(weight.initial.sample(random, weight.count)))
        if self.average:
            self.average.dense[0] = self.dense[0]

    def decay_weights(self, shrinkage: float) -> None:
        """Applies one step of weight decay, which spares biases and all other vectors."""
        for weights in self._decaying:
            weights.mul_(shrinkage)

    def update_average(self, weight: float) -> None:
        """Moves the dense weights' and the statistics' moving averages by `weight` towards their values."""
        if self.average:
            self.average.dense[0].lerp_(self.dense[0], weight)
            for name, values in self.statistics.items():
                self.average.statistics[name].lerp_(values, weight)

    def by_layer(self, flat: torch.Tensor) -> dict[str, list[torch.Tensor]]:
        """Splits a vector that is laid out like the dense weights into views of each layer's tensors."""
        # One split, because the backward pass of each slice would fill a whole vector.
        parts = iter(self._split(flat))
        own = {n.name: [next(parts).view(w.shape) for w in self.graph.weights(n)] for n in self.graph.nodes}
        return {node.name: own[node.weights_of or node.name] for node in self.graph.nodes}

    def _split(self, flat: torch.Tensor) -> Sequence[torch.Tensor]:
        return flat.split([weight.count for node in self.graph.nodes for weight in self.graph.weights(node)])

    def masks(self) -> dict[str, DropoutMask]:
        """Returns each Dropout layer's mask for the coming step."""
        return {
            name: DropoutMask.draw(rate, self._seed, self.step + 1, position, self.communicator.rank)
            for position, (name, rate) in enumerate(self._dropouts.items())
        }

    def contexts(self, training: bool) -> dict[str, Context]:
        """Returns each layer's `Context`, for the coming training step or for evaluation."""
        masks = self.masks() if training else {}
        return self._contexts[training] | {name: Context(True, mask) for name, mask in masks.items()}

    def broadcast_statistics(self) -> None:
        """Gives every rank the BatchNorm running statistics of rank 0, which are those HugeCTR saves."""
        for values in self.statistics.values():
            values.copy_(self.communicator.broadcast(values.cpu()))
        if self.average:
            self.average.broadcast_statistics()

    def penalty(self, rows: int, gradient: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the regularizers' part of the reported loss, and adds its gradient to `gradient`."""
        return self.regularizer.penalty(self.dense[0], rows, gradient)

    def step_sizes(self, dense_rate: float, table_rates: Sequence[float]) -> StepSizes:
        """Turns learning rates into the coming step's step sizes."""
        optimizer, step = self.optimizer, self.step + 1
        pairs = zip(self.tables, table_rates, strict=True)
        return StepSizes(
            optimizer.step_size(dense_rate, step),
            [table.optimizer.step_size(rate, step) for table, rate in pairs],
            shrinkage=1 - dense_rate * optimizer.weight_decay,
            ema_weight=1 - optimizer.ema_decay_at(step),
        )

    def finish_step(self, sizes: StepSizes) -> None:
        """Counts a finished step, and records its step sizes for the lazy updates."""
        self.step += 1
        for table, size in zip(self.tables, sizes.tables, strict=True):
            table.lazy_updates.record(self.step, size)
        if self._decaying and self.step % _STEPS_BETWEEN_FLUSHES == 0:
            for weights in [*self._decaying, *(self.average.dense if self.average else ())]:
                weights.masked_fill_(weights.abs() < _TINY_WEIGHT, 0)

    def save_dense(self, folder: Path, files: ModelFiles) -> None:
        """Writes the dense weights and BatchNorm's statistics, or their averages, as HugeCTR's files."""
        if self.average:
            return self.average.save_dense(folder, files)
        statistics = [values.cpu().numpy() for values in self.statistics.values()]
        write_dense(folder, files, self.dense[0].cpu().numpy(), statistics)
