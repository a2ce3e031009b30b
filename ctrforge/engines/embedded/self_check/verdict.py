"""Decides whether a job on a GPU takes the Triton path. Every rank reaches the same verdict.

The ranks vote through gloo after each part of a trial, so one rank's failure never leaves the others waiting
for long. A trial has an NCCL group of its own, which is aborted if an exchange hangs.
"""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ctrforge.data.schema import Schema
from ctrforge.engines.diagnosis import FAILED_SELF_CHECK
from ctrforge.engines.embedded.building import table_optimizer
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.memory import memory_bytes
from ctrforge.engines.embedded.network import Kernels
from ctrforge.engines.embedded.requirements import check_triton
from ctrforge.engines.embedded.self_check.trials import Outcome, ScoringTrial, TrainingTrial, Trial
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.direct import DirectTable, SlotRanges, reserved_bytes
from ctrforge.engines.embedded.tables.shards import Shards
from ctrforge.engines.interface import PrecisionName, TrainConfig
from ctrforge.errors import EngineError, SettingsError, cause_of
from ctrforge.graph.graph import Graph
from ctrforge.graph.summary import bytes_text
from ctrforge.log import log
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import Weights

# How far the paths may differ, as a share of how far training has moved the weights. The shorter formats
# round differently on the two paths, so a job that uses one is also checked in float32.
_TOLERANCES = {"fp32": 0.01, "tf32": 0.25, "fp16": 0.25, "bf16": 0.4}
_SCORING_TOLERANCE = 1e-3
# How long one step may take on several ranks, once its kernels are compiled.
_HANG_SECONDS = 120.0
_LONGEST_CAUSE = 400
# The share of a GPU's memory that must stay free, for the batches that wait for their steps and for saving.
_SPARE_MEMORY = 0.02
# A pass of this few rows on each rank takes too little memory to be worth halving.
_FEW_ROWS = 128


@dataclass(frozen=True)
class Verdict:
    """The kernels that a job uses, and whether it may record its step as a CUDA graph."""

    kernels: Kernels
    records: bool = True


class _CheckFailed(Exception):
    """Raised on every rank at once. Its text is the cause, as whole sentences."""


def check_training(
    graph: Graph, schema: Schema, training: TrainConfig, device: torch.device, group: Communicator
) -> Verdict:
    """Trains a few steps on both paths, and returns the fastest way that gives the reference's results."""
    check, records = _Check(device, group), can_record(training)
    try:
        capacities = [size.capacity for size in training.table_sizes(graph, schema, group.size)]
        check.prepare(graph, schema, training.optimizer, capacities)
        for precision in dict.fromkeys(["fp32", training.precision]):
            trial = TrainingTrial(graph, schema, device, _in_precision(training, precision, group.size))
            reference, tolerance = check.reference(trial), _TOLERANCES[precision]
            check.compile(trial)
            try:
                is_recorded = check.compare(trial, reference, tolerance, records).is_recorded
            except _CheckFailed as failure:
                if not records:
                    raise
                is_recorded = check.compare(trial, reference, tolerance, records=False).is_recorded
                check.warn(
                    f"the training step {FAILED_SELF_CHECK} as a CUDA graph: {failure} "
                    "Its kernels are launched one by one, which is slower at small batch sizes."
                )
            records = is_recorded
    except _CheckFailed as failure:
        return _fall_back("training", str(failure), group)
    finally:
        check.release()
    if group.is_leader:
        log.info("the Triton path gave the reference path's results in a check, and is used")
    return Verdict("triton", records)


def _in_precision(training: TrainConfig, precision: PrecisionName, ranks: int) -> TrainConfig:
    """Returns a job in another format. Float32 gets half of a 16-bit job's rows, so that it fits as well."""
    passes = training.accumulation * ranks
    rows = training.batch_size // passes
    if precision == "fp32" and training.precision in ("bf16", "fp16") and rows > _FEW_ROWS:
        training = replace(training, batch_size=rows // 2 * passes)
    return replace(training, precision=precision)


def check_scoring(
    graph: Graph, schema: Schema, weights: Weights, device: torch.device, group: Communicator
) -> Verdict:
    """Scores some rows on both paths, and returns the Triton path if it gives the reference's scores."""
    check, trial = _Check(device, group), ScoringTrial(graph, schema, device, weights)
    try:
        check.prepare(graph, schema, Optimizer("sgd"), [None] * len(graph.tables))
        reference = check.reference(trial)
        check.compile(trial)
        check.compare(trial, reference, _SCORING_TOLERANCE, records=False)
    except _CheckFailed as failure:
        return _fall_back("scoring", str(failure), group)
    finally:
        check.release()
    return Verdict("triton")


def holds_all_keys(state: State, work: str, is_asked_for: bool) -> bool:
    """Tells whether every rank's reserved tables took all the rows that were loaded, and warns if not.

    If the Triton path was asked for, it raises SettingsError in place of the warning.
    """
    has_refused = any(isinstance(table, DirectTable) and table.has_refused_keys for table in state.tables)
    problem = state.communicator.first_problem(
        "the model has keys beyond the slot sizes." if has_refused else None
    )
    if problem and is_asked_for:
        raise SettingsError(problem, "Leave --kernels out.")
    if problem:
        _fall_back(work, problem, state.communicator)
    return not problem


def can_record(training: TrainConfig) -> bool:
    """Tells whether a job's steps are all alike. PowerSGD changes its method, and waits for the GPU."""
    return training.compression != "powersgd"


def _fall_back(work: str, cause: str, group: Communicator) -> Verdict:
    """Warns that the Triton path can't be used, and returns the verdict for the reference path."""
    if group.is_leader:
        log.warning(
            f"{work} uses the slower reference path, because the Triton path {FAILED_SELF_CHECK}: {cause} "
            "To skip the check, pass --kernels reference."
        )
    return Verdict("reference")


class _Unconnected(Communicator):
    """One rank of several whose exchanges stay on its own GPU. Its results mean nothing."""

    def __init__(self, group: Communicator) -> None:
        self.rank, self.size = group.rank, group.size

    def all_gather(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([rows] * self.size)

    def all_to_all(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.clone()

    def reduce_scatter(self, rows: torch.Tensor, output: torch.Tensor) -> None:
        output.copy_(rows[: len(output)])


class _Check:
    """The parts of a check. All ranks call each together, and all raise `_CheckFailed` if it fails on any."""

    def __init__(self, device: torch.device, group: Communicator) -> None:
        self._device = device
        self._group = group
        self._table_bytes = 0

    def prepare(
        self, graph: Graph, schema: Schema, optimizer: Optimizer, capacities: Sequence[int | None]
    ) -> None:
        """Checks that Triton can compile, and that a row can be reserved for every key."""
        self._together(lambda: check_triton(self._device, is_asked_for=False))
        problem = "its ids are not checked against slot sizes." if schema.fixed_offsets is not None else None
        for node, slots, capacity in zip(graph.tables, SlotRanges.of(schema), capacities, strict=True):
            shards = Shards(self._group.size, node.layer.shard_by == "slot")
            rows = sum(map(len, slots.of_rank(shards, self._group.rank)))
            self._table_bytes += reserved_bytes(
                rows, node.layer.width, table_optimizer(node.layer, optimizer)
            )
            if capacity is not None and rows > capacity:
                problem = f"it reserves all {rows:,} rows of a table, which is more than the workspace holds."
        torch.cuda.empty_cache()
        if self._table_bytes > (free := torch.cuda.mem_get_info(self._device)[0]):
            needed = bytes_text(self._table_bytes)
            problem = f"it reserves {needed} for the tables, and the GPU has {bytes_text(free)} free."
        self._vote(problem)

    def reference(self, trial: TrainingTrial | ScoringTrial) -> Outcome:
        """Runs a trial on the reference path. An error there is the job's own, and is raised as it is."""
        try:
            return _finish(trial.run("reference", self._group))
        except torch.OutOfMemoryError as error:
            raise EngineError(
                "the GPU's memory is full in the check against the reference path.",
                "Use more GPUs or a smaller batch, or pass --kernels triton, which skips the check.",
            ) from error

    def compile(self, trial: TrainingTrial | ScoringTrial) -> None:
        """Compiles a trial's kernels without any exchange, so that a rank that fails leaves none waiting."""
        if self._group.size > 1:
            self._together(lambda: _finish(trial.run("triton", _Unconnected(self._group), steps=1)))

    def compare(
        self, trial: TrainingTrial | ScoringTrial, reference: Outcome, tolerance: float, records: bool
    ) -> Outcome:
        """Runs a trial on the Triton path, beside as much memory as the job's tables will take."""
        self.release()
        size = self._table_bytes + int(_SPARE_MEMORY * memory_bytes(self._device))
        with (
            self._holding(size),
            self._group.spare() as group,
            contextlib.closing(trial.run("triton", group, records)) as parts,
        ):
            while (outcome := self._together(lambda: _advance(parts), group)) is None:
                pass
        self._vote(outcome.difference_from(reference, tolerance))
        return outcome

    @contextlib.contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        """Takes `size` bytes of the GPU's memory within a block."""
        held: list[torch.Tensor] = []
        try:
            self._together(lambda: held.append(torch.empty(size, dtype=torch.uint8, device=self._device)))
            yield
        finally:
            held.clear()  # or a failure's traceback would keep the memory during the next trial

    def warn(self, message: str) -> None:
        if self._group.is_leader:
            log.warning(message)

    def release(self) -> None:
        """Gives the memory of finished trials back to the GPU."""
        gc.collect()
        with contextlib.suppress(RuntimeError):  # a GPU that has failed is reported elsewhere
            torch.cuda.empty_cache()

    def _together(self, work: Callable[[], Any], exchanging: Communicator | None = None) -> Any:
        """Returns the result of `work`, if it succeeds on every rank."""
        result = problem = None
        with _aborting_after(_HANG_SECONDS, exchanging) as has_hung:
            try:
                result = work()
                torch.cuda.synchronize()
            except Exception as error:
                problem = _shortened(cause_of(error))
        if has_hung.is_set():
            problem = f"an exchange between the GPUs did not finish in {_HANG_SECONDS:g} seconds."
        if problem:
            self._check_gpu_survives(problem)
        # An error is reported before a hang, because the other ranks hang when one rank fails.
        self._vote(None if has_hung.is_set() else problem)
        self._vote(problem)
        return result

    def _vote(self, problem: str | None) -> None:
        if problem := self._group.first_problem(problem):
            raise _CheckFailed(problem)

    def _check_gpu_survives(self, problem: str) -> None:
        """Ends the job after an error, such as an illegal address, that makes CUDA refuse all later work."""
        try:
            torch.ones(1, device=self._device).item()
        except RuntimeError as error:
            raise EngineError(
                f"the check of the Triton path left {self._device} unusable in this process: {problem}",
                "Run the job again with --kernels reference.",
            ) from error


@contextlib.contextmanager
def _aborting_after(seconds: float, group: Communicator | None) -> Iterator[threading.Event]:
    """Aborts a group's exchanges if a block takes too long. The event tells whether it did."""
    has_hung = threading.Event()
    if not isinstance(group, ProcessGroup):
        yield has_hung
        return

    def abort() -> None:
        has_hung.set()
        group.abort()

    timer = threading.Timer(seconds, abort)
    timer.daemon = True
    timer.start()
    try:
        yield has_hung
    finally:
        timer.cancel()
        timer.join()


def _advance(parts: Trial) -> Outcome | None:
    """Runs a trial up to its next pause. Returns its outcome once it has ended."""
    try:
        next(parts)
    except StopIteration as end:
        return end.value
    return None


def _finish(parts: Trial) -> Outcome:
    while (outcome := _advance(parts)) is None:
        pass
    return outcome


def _shortened(cause: str) -> str:
    """Cuts the middle out of a long message. A compiler's quotes the source, and ends with the error."""
    half = _LONGEST_CAUSE // 2
    return cause if len(cause) <= _LONGEST_CAUSE else f"{cause[:half]} ... {cause[-half:]}"
