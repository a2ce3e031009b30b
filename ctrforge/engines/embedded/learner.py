"""A model in training on one rank."""

import contextlib
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch

from ctrforge.data.reader import Reader
from ctrforge.data.sampling_reader import SamplingReader
from ctrforge.data.schema import Schema
from ctrforge.engines.embedded import files as stored
from ctrforge.engines.embedded.accumulation import GradientAccumulation
from ctrforge.engines.embedded.device_prefetch import staged_ahead
from ctrforge.engines.embedded.distributed.batches import own_batches
from ctrforge.engines.embedded.distributed.gradients import DenseAverage
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.network import Kernels, Network
from ctrforge.engines.embedded.scorer import scored_rows
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tracing import Profile, span
from ctrforge.engines.interface import Learner, TrainConfig
from ctrforge.errors import EngineError, ModelError
from ctrforge.graph.hugectr_json import graph_to_json
from ctrforge.io.paths import read_json, write_json
from ctrforge.metrics.stream import Metrics
from ctrforge.metrics.tasks import measure
from ctrforge.runtime.environment import usable_cores
from ctrforge.store.checkpoint import STATE_FOLDER
from ctrforge.store.weights import ModelFiles

# Decoding is some thirty times faster than training on the same core, and slower than training on a GPU.
_CORES_PER_DECODER = {"cpu": 8, "cuda": 2}
# A GPU waits for the host at the end of each stretch.
STEPS_PER_CALL = {"cpu": 8, "cuda": 64}
_COUNTERS_FILE = f"{STATE_FOLDER}/counters.json"


@contextlib.contextmanager
def naming_a_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise EngineError("the GPU's memory is full. Use more GPUs, a smaller batch or fewer ids.") from error


def training_reader(training: TrainConfig, schema: Schema, device: torch.device) -> Reader:
    workers = min(training.workers, 1 + usable_cores() // _CORES_PER_DECODER[device.type])
    if training.negatives:
        return SamplingReader(training.train, schema, workers, training.negatives, training.seed)
    return Reader(training.train, schema, workers)


class EmbeddedLearner(Learner):
    def __init__(
        self, state: State, kernels: Kernels, schema: Schema, training: TrainConfig, reader: Reader
    ) -> None:
        self._schema, self._training, communicator, device = (
            schema,
            training,
            state.communicator,
            state.device,
        )
        self.steps_per_call = STEPS_PER_CALL[device.type]
        self._average = (
            DenseAverage(state, communicator, training) if isinstance(communicator, ProcessGroup) else None
        )
        self._network = Network(
            state, kernels, GradientAccumulation(training.accumulation, training.compiles, self._share)
        )
        self._profile: Profile | None = None
        self._waited = 0.0
        self._valid = Reader(training.valid, schema)
        place = training.batch_size, training.order_seed, training.rows_done
        batches = (
            own_batches(communicator, reader, *place)
            if isinstance(communicator, ProcessGroup)
            else reader.forever(*place)
        )
        self._batches: Generator[Any, None, None] = staged_ahead(batches, self._network.stage, device)
        if training.resume:
            self._restore_counters(training.resume.folder / _COUNTERS_FILE)

    def train(self, steps: int) -> list[float]:
        network, state, schedule = self._network, self._network.state, self._training.schedule
        with (
            naming_a_full_gpu(),
            state.communicator.traffic.counting()
            if isinstance(state.communicator, ProcessGroup)
            else contextlib.nullcontext(),
        ):
            losses = [network.step(self._next_batch(), schedule.rate(state.step + 1)) for _ in range(steps)]
            return state.communicator.mean(torch.stack(losses).sum(1)).tolist()

    def _next_batch(self) -> Any:
        started = time.perf_counter()
        with span("reading"):
            batch = next(self._batches)
        self._waited += time.perf_counter() - started
        if self._profile:
            self._profile.note_keys(batch.sparse)
        return batch

    def accuracy(self) -> float | None:
        return self._network.accuracy()

    def start_profile(self) -> None:
        self._profile = Profile(self._network.state, self._schema)

    def stop_profile(self, file: Path) -> dict[str, float]:
        profile, self._profile = self._profile, None
        assert profile
        profile.stop()
        profile.write(file)
        return profile.sparsity()

    def _share(self, gradient: torch.Tensor) -> None:
        if self._average:
            self._average(gradient)
        if self._profile:
            self._profile.note_gradient(gradient)

    def validate(self) -> Metrics:
        training, state = self._training, self._network.state
        state.take_leaders_statistics()
        max_rows = training.max_eval_batches and training.max_eval_batches * training.eval_rows
        scored = scored_rows(
            self._network, self._valid, training.eval_rows // state.communicator.size, max_rows
        )
        if not state.communicator.is_leader:
            list(scored)
            return {}
        return measure(scored, self._schema, str(training.valid.source), training.valid.rows)

    def statistics(self) -> Metrics:
        return {
            "reader_wait_seconds": self._waited,
            **self._network.state.precision.statistics(),
            **(self._average.statistics() if self._average else {}),
        }

    def save(self, folder: Path, files: ModelFiles) -> None:
        state = self._network.state
        stored.save_weights(state, folder, files)
        if state.communicator.is_leader:
            sizes = self._training.table_sizes(state.graph, self._schema, state.communicator.size)
            graph = graph_to_json(state.graph, [state.optimizer] * len(sizes), sizes)
            (folder / files.graph).write_text(graph, encoding="ascii")

    def save_checkpoint(self, folder: Path, files: ModelFiles) -> None:
        state = self._network.state
        try:
            self.save(folder, files)
        except OSError:
            if state.communicator.size > 1:  # the other ranks know nothing of it, and send their state next
                stored.save_state(state, folder)
            raise
        stored.save_state(state, folder)
        if state.communicator.is_leader:
            traffic = {"traffic": self._average.totals()} if self._average else {}
            write_json(
                folder / _COUNTERS_FILE,
                {"precision": state.precision.counters.tolist(), "waited": self._waited, **traffic},
            )

    def _restore_counters(self, file: Path) -> None:
        state = self._network.state
        counters = state.communicator.broadcast(
            read_json(file, ModelError) if state.communicator.is_leader else {}
        )
        state.precision.restore(counters["precision"])
        self._waited = counters.get("waited", 0.0)
        if self._average and "traffic" in counters:
            self._average.restore(counters["traffic"])

    def close(self) -> None:
        if self._profile:
            self._profile.stop()
        self._batches.close()
        del self._network, self._average, self._profile
