"""Short runs of a job's graph on made-up rows and small tables, and the comparison of their results.

A trial has its own weights, tables and batches, so it changes nothing in the job. Each is a generator that
pauses wherever the ranks must agree to go on.
"""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ctrforge.data.batch import WEIGHTS, Batch, offsets_of
from ctrforge.data.decode import Origin, decode
from ctrforge.data.schema import Schema
from ctrforge.engines.embedded.building import scoring_state, training_state
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.distributed.gradients import DenseAllReduce
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.network import Kernels, Network
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.step import StepOptions
from ctrforge.engines.embedded.tables.direct import SlotRanges
from ctrforge.engines.embedded.tables.growing import GrowingTable
from ctrforge.engines.embedded.tables.interface import RowChunk
from ctrforge.engines.interface import TrainConfig
from ctrforge.graph.graph import Graph
from ctrforge.store.weights import Weights

# Two steps warm up, the third is recorded and replayed, and the fourth is replayed with other numbers.
STEPS = 4
_MOST_IDS = 1000
_MOST_KEYS_IN_A_LIST = 8
_SCORED_ROWS = 250
# What the paths may differ by in any case, as a share of the values: a few roundings in float32.
_ROUNDING = 1e-6


@dataclass
class Outcome:
    """What a trial gave on one rank: each array's value at the end, and its value at the start."""

    ends: dict[str, np.ndarray] = field(default_factory=dict)
    starts: dict[str, np.ndarray] = field(default_factory=dict)
    # The arrays that are parts of the dense weights.
    dense: list[str] = field(default_factory=list)
    is_recorded: bool = False

    def difference_from(self, reference: "Outcome", tolerance: float) -> str | None:
        """Describes the first array that differs from the reference by over `tolerance` of its change.

        A dense weight may also differ by that share of all dense weights' typical change, because one whose
        gradient is zero moves by rounding alone.
        """
        changes = {name: end - reference.starts.get(name, 0.0) for name, end in reference.ends.items()}
        squares = np.concatenate([np.zeros(1), *(changes[name].ravel() ** 2 for name in self.dense)])
        for name, expected in reference.ends.items():
            if not np.isfinite(expected).all():
                return f"{name} are not finite on the reference path, so the paths can't be compared."
            if self.ends[name].shape != expected.shape:
                return f"{name} have another shape than on the reference path."
            change = np.linalg.norm(changes[name])
            typical = np.sqrt(squares.mean() * expected.size) if name in self.dense else 0.0
            error = np.linalg.norm(self.ends[name] - expected)
            if not error <= tolerance * (change + typical) + _ROUNDING * np.linalg.norm(expected):
                return f"{name} are {error:.2g} from the reference path's, which changed by {change:.2g}."
        return None


Trial = Generator[None, None, Outcome]


@dataclass(frozen=True)
class _Job:
    graph: Graph
    schema: Schema
    device: torch.device

    def _slots(self, kernels: Kernels) -> list[SlotRanges] | None:
        """Returns the job's own key ranges, cut short, so that the trial compiles the job's own kernels."""
        if kernels != "triton":
            return None
        ranges = SlotRanges.of(self.schema)
        return [replace(each, sizes=[min(size, _MOST_IDS) for size in each.sizes]) for each in ranges]

    def _batch(self, rows: int, seed: tuple[int, ...], is_weighted: bool = False) -> Batch:
        """Makes up a batch. A few ids are frequent and most are rare, as in real data."""
        random, schema = np.random.default_rng(seed), replace(self.schema, weight=None)
        columns: dict[str, Any] = {name: np.ones(rows, np.int64) for name in schema.lengths}
        for name in dict.fromkeys(slot.name for slot in schema.slots):
            slots = [slot for slot in schema.slots if slot.name == name]
            pooled = [slot.max_keys for slot in slots if slot.position is None]
            longest = min([_MOST_KEYS_IN_A_LIST, schema.key_limit or _MOST_KEYS_IN_A_LIST, *pooled])
            is_list = any(slot.is_list or slot.position is not None for slot in slots)
            offsets = offsets_of(
                random.integers(longest + 1, size=rows) if is_list else np.ones(rows, np.int64)
            )
            size = min(_MOST_IDS, *(slot.size for slot in slots))
            ids = (size * random.random(offsets[-1]) ** 3).astype(np.int64)
            columns[name] = pa.LargeListArray.from_arrays(offsets, ids) if is_list else ids
        columns |= {name: random.random(rows, np.float32) for name in schema.dense}
        columns |= {name: (random.random(rows) < 0.25).astype(np.float32) for name in schema.labels}
        batch = decode(pa.table(columns), schema, Origin("the self-check's rows"))
        return replace(batch, extras={WEIGHTS: 2 * random.random(rows, np.float32)}) if is_weighted else batch


@dataclass(frozen=True)
class TrainingTrial(_Job):
    """A few steps with a job's graph, optimizer, precision and batch size, and then some scores."""

    training: TrainConfig

    def run(self, kernels: Kernels, group: Communicator, records: bool = False, steps: int = STEPS) -> Trial:
        # With its usual epsilon, Adam moves a weight by the whole rate even if its gradient is only rounding.
        optimizer = replace(self.training.optimizer, epsilon=1e-4)
        rate = 0.001 if optimizer.kind in ("adam", "adagrad") else 0.01
        training = replace(self.training, optimizer=optimizer, loss_scale=128.0, workspace_mb=None)
        state = training_state(self.graph, self.schema, training, self.device, group, self._slots(kernels))
        state.initialise_dense()
        hook = DenseAllReduce(state, group, training) if isinstance(group, ProcessGroup) else None
        network = Network(state, kernels, StepOptions(training.accumulation, False, hook, records))
        rows, is_weighted = training.batch_size // group.size, bool(training.train.weight)
        batches = [network.stage(self._batch(rows, (step, group.rank), is_weighted)) for step in range(steps)]
        outcome, losses = Outcome(starts=_dense_weights(state)), []
        for number, batch in enumerate(batches):
            yield
            with group.counting_traffic():
                losses.append(network.step(batch, rate * (1 + number / steps)).cpu().numpy())
        yield
        # A whole validation batch, because it must fit beside the memory that a CUDA graph keeps for itself.
        scored_rows = max(min(training.eval_rows, training.valid.rows) // group.size, _SCORED_ROWS)
        scores = network.scores(self._batch(scored_rows + group.rank, (steps, group.rank)))
        outcome.ends = {"the losses": np.array(losses, np.float64), **_dense_weights(state)}
        outcome.dense, outcome.is_recorded = list(outcome.starts), network.records
        for node, table in zip(self.graph.tables, state.tables, strict=True):
            keys, slots = (
                np.concatenate([np.empty(0, np.int64), *table.chunks(f)]) for f in ("keys", "slots")
            )
            vectors = np.concatenate([np.empty((0, node.layer.width)), *table.vectors(state.step)])
            name, order = f"the rows of {node.name}", keys.argsort()
            outcome.ends[name] = vectors[order]
            if isinstance(table, GrowingTable):
                outcome.starts[name] = table.initial_vectors(keys[order], slots[order])
        outcome.ends["the scores"] = scores.astype(np.float64)
        return outcome


@dataclass(frozen=True)
class ScoringTrial(_Job):
    """The scores of some rows, with a saved model's dense weights and made-up embedding vectors."""

    weights: Weights

    def run(self, kernels: Kernels, group: Communicator, records: bool = False, steps: int = 0) -> Trial:
        state = scoring_state(self.graph, self.schema, self.device, group, self._slots(kernels))
        state.load_dense(self.weights.dense, self.weights.statistics)
        for table, shards, slots in zip(state.tables, state.shards, self._slots("triton") or (), strict=True):
            for slot, own in enumerate(slots.of_rank(shards, group.rank)):
                keys = np.array(own[::2], np.int64)  # the others must read as zeros
                shape = len(keys), 1, table.blocks.shape[2]
                vectors = np.random.default_rng(slot).uniform(-0.1, 0.1, shape).astype(np.float32)
                table.add(RowChunk(keys, np.full(len(keys), slot), vectors, np.zeros(len(keys), np.int32)), 0)
        network, batch = Network(state, kernels), self._batch(_SCORED_ROWS + group.rank, (group.rank,))
        yield
        return Outcome({"the scores": network.scores(batch).astype(np.float64)})


def _dense_weights(state: State) -> dict[str, np.ndarray]:
    """Returns a copy of each dense matrix or vector, by its name in a message."""
    return {
        f"the weights of {name} (part {number + 1})": weights.numpy()
        for name, layer in state.by_layer(state.dense[0].cpu().double()).items()
        for number, weights in enumerate(layer)
    }
