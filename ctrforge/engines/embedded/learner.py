"""The embedded engine's `Learner`: a model in training on one rank."""

import contextlib
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ctrforge.data.batch import WEIGHTS, Batch
from ctrforge.data.reader import Reader
from ctrforge.data.sampling_reader import SamplingReader
from ctrforge.data.schema import Schema
from ctrforge.engines.embedded import files as model_files
from ctrforge.engines.embedded.device_prefetch import prefetch_to_device
from ctrforge.engines.embedded.distributed.batches import local_batches
from ctrforge.engines.embedded.distributed.gradients import DenseAllReduce
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.network import Kernels, Network
from ctrforge.engines.embedded.scorer import scored_rows
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.step import StagedBatch, StepOptions
from ctrforge.engines.embedded.tracing import StepProfiler, span
from ctrforge.engines.interface import Learner, TrainConfig
from ctrforge.engines.validation import corrected_for_downsampling, measure_dataset
from ctrforge.errors import EngineError, ModelError
from ctrforge.graph.hugectr_json import graph_to_json
from ctrforge.io.paths import read_json, write_json
from ctrforge.metrics.stream import Metrics
from ctrforge.runtime.environment import usable_cores
from ctrforge.store.checkpoint import STATE_FOLDER
from ctrforge.store.weights import ModelFiles

# Decoding is some thirty times faster than training on the same core, and slower than training on a GPU.
_CORES_PER_DECODER = {"cpu": 8, "cuda": 2}
# A GPU waits for the host at the end of each call of `train`.
STEPS_PER_CALL = {"cpu": 8, "cuda": 64}
_COUNTERS_FILE = f"{STATE_FOLDER}/counters.json"


@contextlib.contextmanager
def reporting_out_of_memory() -> Iterator[None]:
    """Turns PyTorch's error for a full GPU into an EngineError with a remedy."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise EngineError(
            "the GPU's memory is full.",
            "Use more GPUs, a smaller batch or fewer ids. With --kernels reference, a table holds only the "
            "keys that it has seen.",
        ) from error


def training_reader(training: TrainConfig, schema: Schema, device: torch.device) -> Reader:
    """Returns the reader of the training data, with as many decoding threads as the cores can spare."""
    workers = min(training.workers, 1 + usable_cores() // _CORES_PER_DECODER[device.type])
    if training.negatives:
        return SamplingReader(training.train, schema, workers, training.negatives, training.seed)
    return Reader(training.train, replace(schema, weight=training.train.weight), workers)


def _with_relative_weights(
    batches: Generator[Batch, None, None], mean: float
) -> Generator[Batch, None, None]:
    """Divides the rows' weights by their mean over the dataset.

    A batch's own mean would bias the gradient against heavy rows, and the ranks would have to exchange it.
    """
    with contextlib.closing(batches):
        for batch in batches:
            weights = np.divide(batch.extras[WEIGHTS], mean, dtype=np.float64).astype(np.float32)
            yield replace(batch, extras={**batch.extras, WEIGHTS: weights})


class EmbeddedLearner(Learner):
    """A model in training on one rank, with its readers. Several ranks call each method together."""

    def __init__(
        self,
        state: State,
        kernels: Kernels,
        schema: Schema,
        training: TrainConfig,
        reader: Reader,
        records: bool,
    ) -> None:
        self._schema = schema
        self._training = training
        communicator, device = state.communicator, state.device
        self.steps_per_call = STEPS_PER_CALL[device.type]
        self._all_reduce = (
            DenseAllReduce(state, communicator, training) if isinstance(communicator, ProcessGroup) else None
        )
        options = StepOptions(training.accumulation, training.compiles, self._on_dense_gradient, records)
        self._network = Network(state, kernels, options)
        self._profile: StepProfiler | None = None
        self._reader_wait_seconds = 0.0
        self._valid = Reader(training.valid, schema, reader.workers)
        order = training.batch_size, training.order_seed, training.rows_done
        if isinstance(communicator, ProcessGroup):
            batches = local_batches(communicator, reader, *order)
        else:
            batches = reader.forever(*order)
        if training.train.weight:
            batches = _with_relative_weights(batches, training.mean_weight)
        self._batches: Generator[StagedBatch, None, None] = prefetch_to_device(
            batches, self._network.stage, device
        )
        if training.resume:
            self._restore_counters(training.resume.folder / _COUNTERS_FILE)

    def train(self, steps: int) -> list[float]:
        communicator = self._network.state.communicator
        with reporting_out_of_memory(), communicator.counting_traffic():
            losses = [self._take_step() for _ in range(steps)]
            return communicator.mean(torch.stack(losses).sum(1)).tolist()

    def _take_step(self) -> torch.Tensor:
        """Trains on the next batch, at the learning rates that the schedules give for this step."""
        training, state = self._training, self._network.state
        table_rates = [training.embedding_schedule.rate(state.step + 1)] * len(state.tables)
        return self._network.step(self._next_batch(), training.schedule.rate(state.step + 1), table_rates)

    def _next_batch(self) -> StagedBatch:
        """Returns the next staged batch, and counts the time spent waiting for it."""
        started = time.perf_counter()
        with span("reading"):
            batch = next(self._batches)
        self._reader_wait_seconds += time.perf_counter() - started
        if self._profile:
            self._profile.count_keys(batch.sparse)
        return batch

    def accuracy(self) -> float | None:
        return self._network.accuracy()

    def set_profiled(self, is_profiled: bool) -> None:
        """Tells this rank whether any rank is profiling. NCCL needs all ranks to replay a graph, or none."""
        self._network.state.is_profiled = is_profiled

    def start_profile(self) -> None:
        self.set_profiled(True)
        self._profile = StepProfiler(self._network.state, self._schema)

    def stop_profile(self, file: Path) -> dict[str, float]:
        profile = self._profile
        self._profile = None
        self.set_profiled(False)
        assert profile
        profile.stop()
        profile.write(file)
        return profile.sparsity()

    def _on_dense_gradient(self, gradient: torch.Tensor) -> None:
        """Averages the dense gradient over the ranks in place, and shows it to a running profiler."""
        if self._all_reduce:
            self._all_reduce(gradient)
        if self._profile:
            self._profile.count_zeros(gradient)

    def validate(self) -> Metrics:
        training, state = self._training, self._network.state
        state.broadcast_statistics()
        max_rows = training.max_eval_batches and training.max_eval_batches * training.eval_rows
        scored = scored_rows(
            self._network, self._valid, training.eval_rows // state.communicator.size, max_rows
        )
        if not state.communicator.is_leader:
            list(scored)  # scoring sends the results to the leader
            return {}
        scored = corrected_for_downsampling(scored, training.train.negative_rate)
        return measure_dataset(scored, self._schema, training.valid, training.valid_groups)

    def statistics(self) -> Metrics:
        return {
            "reader_wait_seconds": self._reader_wait_seconds,
            **self._network.state.precision.statistics(),
            **(self._all_reduce.statistics() if self._all_reduce else {}),
        }

    def save(self, folder: Path, files: ModelFiles) -> None:
        state = self._network.state
        model_files.save_weights(state, folder, files)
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
                model_files.save_state(state, folder)
            raise
        model_files.save_state(state, folder)
        if state.communicator.is_leader:
            traffic = {"traffic": self._all_reduce.totals()} if self._all_reduce else {}
            write_json(
                folder / _COUNTERS_FILE,
                {
                    "precision": state.precision.counters.tolist(),
                    "waited": self._reader_wait_seconds,
                    **traffic,
                },
            )

    def _restore_counters(self, file: Path) -> None:
        """Restores the loss scale and the run's statistics from a checkpoint."""
        state = self._network.state
        counters = state.communicator.broadcast(
            read_json(file, ModelError) if state.communicator.is_leader else {}
        )
        state.precision.restore(counters["precision"])
        self._reader_wait_seconds = counters.get("waited", 0.0)
        if self._all_reduce and "traffic" in counters:
            self._all_reduce.restore(counters["traffic"])

    def close(self) -> None:
        if self._profile:
            self._profile.stop()
        self._batches.close()
        del self._network, self._all_reduce, self._profile
