"""One rank of the embedded engine. Alone, it is the whole engine."""

import contextlib
import importlib.util
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch

from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.engines.embedded import files as stored
from ctrforge.engines.embedded.cuda.feed import staged_ahead
from ctrforge.engines.embedded.devices import memory_bytes
from ctrforge.engines.embedded.network import Kernels, Network, usual_kernels
from ctrforge.engines.embedded.precision import Precision
from ctrforge.engines.embedded.ranks import feed
from ctrforge.engines.embedded.ranks.gradients import DenseAverage
from ctrforge.engines.embedded.ranks.peers import Peers
from ctrforge.engines.embedded.scorer import EmbeddedScorer, load_scorer, scored_rows
from ctrforge.engines.embedded.state import State, TableSpec
from ctrforge.engines.embedded.team import Team
from ctrforge.engines.interface import Engine, Learner, Training
from ctrforge.environment import usable_cores
from ctrforge.errors import EngineError, ModelError, SettingsError
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import graph_to_json
from ctrforge.graph.summary import activation_bytes, bytes_text, dense_bytes
from ctrforge.metrics.stream import Metrics
from ctrforge.metrics.tasks import measure
from ctrforge.store.checkpoint import STATE_FOLDER
from ctrforge.store.model import Model
from ctrforge.store.paths import read_json, write_json
from ctrforge.store.weights import ModelFiles, Weights

# Decoding is some thirty times faster than training on the same core, and slower than training on a GPU.
_CORES_PER_DECODER = {"cpu": 8, "cuda": 2}
# A GPU waits for the host at the end of each stretch.
STRETCH_STEPS = {"cpu": 8, "cuda": 64}
_COUNTERS_FILE = f"{STATE_FOLDER}/counters.json"


@contextlib.contextmanager
def _naming_a_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise EngineError("the GPU's memory is full. Use more GPUs, a smaller batch or fewer ids.") from error


class EmbeddedLearner(Learner):
    def __init__(self, state: State, kernels: Kernels, schema: Schema, training: Training) -> None:
        self._schema, self._training, team, device = schema, training, state.team, state.device
        self.stretch_steps = STRETCH_STEPS[device.type]
        self._average = DenseAverage(state, team, training) if isinstance(team, Peers) else None
        self._network = Network(state, kernels, self._average or (lambda gradient: None))
        self._valid = Reader(training.valid, schema)
        workers = min(training.workers, 1 + usable_cores() // _CORES_PER_DECODER[device.type])
        reader = Reader(training.train, schema, workers)
        place = training.batch_size, None if training.shuffle is False else training.seed, training.rows_done
        batches = (
            feed.own_batches(team, reader, *place) if isinstance(team, Peers) else reader.forever(*place)
        )
        self._batches: Generator[Any, None, None] = staged_ahead(batches, self._network.stage, device)
        if training.resume:
            self._restore_counters(training.resume.folder / _COUNTERS_FILE)

    def train(self, steps: int) -> list[float]:
        network, state, schedule = self._network, self._network.state, self._training.schedule
        with (
            _naming_a_full_gpu(),
            state.team.traffic.counting() if isinstance(state.team, Peers) else contextlib.nullcontext(),
        ):
            losses = [network.step(next(self._batches), schedule.rate(state.step + 1)) for _ in range(steps)]
            return state.team.mean(torch.stack(losses).sum(1)).tolist()

    def validate(self) -> Metrics:
        training, state = self._training, self._network.state
        state.take_leaders_statistics()
        max_rows = training.max_eval_batches and training.max_eval_batches * training.batch_size
        scored = scored_rows(self._network, self._valid, training.batch_size // state.team.size, max_rows)
        if not state.team.leads:
            list(scored)
            return {}
        return measure(scored, self._schema, str(training.valid.source), training.valid.rows)

    def statistics(self) -> Metrics:
        return {
            **self._network.state.precision.statistics(),
            **(self._average.statistics() if self._average else {}),
        }

    def save(self, folder: Path, files: ModelFiles) -> None:
        state = self._network.state
        stored.save_weights(state, folder, files)
        if state.team.leads:
            sizes = self._training.table_sizes(state.graph, self._schema, state.team.size)
            graph = graph_to_json(state.graph, [state.optimizer] * len(sizes), sizes)
            (folder / files.graph).write_text(graph, encoding="ascii")

    def save_checkpoint(self, folder: Path, files: ModelFiles) -> None:
        state = self._network.state
        self.save(folder, files)
        stored.save_state(state, folder)
        if state.team.leads:
            traffic = {"traffic": self._average.totals()} if self._average else {}
            write_json(folder / _COUNTERS_FILE, {"precision": state.precision.counters.tolist(), **traffic})

    def _restore_counters(self, file: Path) -> None:
        state = self._network.state
        counters = state.team.share(read_json(file, ModelError) if state.team.leads else {})
        state.precision.restore(counters["precision"])
        if self._average and "traffic" in counters:
            self._average.restore(counters["traffic"])

    def close(self) -> None:
        self._batches.close()
        del self._network, self._average


class EmbeddedEngine(Engine):
    name = "embedded"

    def __init__(self, device: torch.device, kernels: str, team: Team | None = None) -> None:
        self._device, self._kernels, self._team = device, kernels, team or Team()
        self.device = str(device)
        if device.type == "cuda":
            torch.cuda.set_device(device)

    @_naming_a_full_gpu()
    def start(self, graph: Graph, schema: Schema, training: Training) -> EmbeddedLearner:
        team, device = self._team, self._device
        kernels = choose_kernels(self._kernels, device, training, team.size)
        needed = (
            dense_bytes(graph, training.optimizer)
            + activation_bytes(graph, training.batch_size // team.size) // 4
        )
        if needed > (present := memory_bytes(device)):
            raise SettingsError(
                f"the dense layers need over {bytes_text(needed)} at this batch size, and {device} has "
                f"{bytes_text(present)}. Use narrower layers or a smaller batch."
            )
        tables = [
            TableSpec(
                training.optimizer,
                size.capacity,
                (offsets, [s.size for s in slots]) if kernels == "triton" else None,
            )
            for size, offsets, slots in zip(
                training.table_sizes(graph, schema, team.size), schema.offsets, schema.sparse, strict=True
            )
        ]
        state = State(graph, training.optimizer, training.seed, device, tables, team=team)
        state.precision = Precision(training.precision, training.loss_scale, device)
        if training.resume:
            stored.load_state(state, training.resume)
        elif training.initial:
            stored.load_weights(state, training.initial)
        else:
            state.initialise_dense()
        return EmbeddedLearner(state, kernels, schema, training)

    def load(self, model: Model) -> EmbeddedScorer:
        return self.scorer(model.graph, model.schema, model.weights(mapped=True))

    @_naming_a_full_gpu()
    def scorer(self, graph: Graph, schema: Schema, weights: Weights) -> EmbeddedScorer:
        return load_scorer(graph, schema, weights, self._device, self._team, self._kernels)

    def rehearse(self, graph: Graph, schema: Schema, training: Training, course: object) -> None:
        choose_kernels(self._kernels, self._device, training, self._team.size)


def choose_kernels(asked: str, device: torch.device, training: Training, ranks: int) -> Kernels:
    """Also refuses what this device or count of ranks can't do."""
    if training.precision == "tf32" and device.type != "cuda":
        raise SettingsError("--precision tf32 is a format of NVIDIA's GPUs. On a CPU, leave it out.")
    if training.compression != "none" and ranks == 1:
        raise SettingsError("--compression applies between ranks, and there is only one. Leave it out.")
    if training.compression == "powersgd" and device.type == "cpu" and torch.cuda.is_available():
        raise SettingsError(
            "PyTorch's PowerSGD fails on a CPU beside a GPU. Set CUDA_VISIBLE_DEVICES to nothing."
        )
    if asked == "triton":
        if importlib.util.find_spec("triton") is None:
            raise SettingsError(
                "--kernels triton needs Triton, which PyTorch's CUDA builds bring. Install one."
            )
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise SettingsError("--kernels triton needs a GPU. On a CPU, leave it out.")
        return "triton"
    return "reference" if asked == "reference" or training.precision != "fp32" else usual_kernels(device)
