"""Checks the Triton path against the reference on a GPU, then times both beside plain PyTorch and the floor.

It also times the reader and the CPU path on each count of threads.

python -m benchmarks.gpu [--rehearse]
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from benchmarks.plain import DLRM, DeepFM, plain_trainer
from benchmarks.timing import Contender, floor, interleave, spread, verdict
from benchmarks.workload import SMALL_SLOTS, power_law_dataset
from ctrforge.data.dataset import DATASET_FORMAT, Dataset
from ctrforge.data.generator import power_law_ranks
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema, Slot
from ctrforge.data.writer import write_dataset
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.engine import EmbeddedEngine
from ctrforge.engines.embedded.learner import training_reader
from ctrforge.engines.embedded.self_check.verdict import Verdict, check_training
from ctrforge.engines.interface import PrecisionName, TrainConfig
from ctrforge.graph import Inputs, Tensor, embedding, flatten, mlp
from ctrforge.graph.declare import Declaration, declare
from ctrforge.io.staging import replacing
from ctrforge.models import deepfm, dlrm
from ctrforge.optimizer import KIND_NAMES, Optimizer, Schedule
from ctrforge.runtime.environment import usable_cores
from ctrforge.store.weights import ModelFiles, Weights

TOLERANCE = 0.01
# On an H100: the speed against plain PyTorch at the small batch, and DeepFM's rows a second at the large one.
SPEED_TARGET, ROWS_TARGET = 3.0, 12e6
# No part begins after this many seconds, so that the whole ends within ten minutes.
LAST_START_SECONDS = 500
FLOOR, PRELOADED = "the floor, fp32", "plain, preloaded, fp32"


@dataclass(frozen=True)
class Case:
    """One model, as ours and as plain PyTorch's. `small` has its arguments for a rehearsal."""

    name: str
    model: Callable
    plain: type[torch.nn.Module]
    optimizer: Optimizer
    small: dict


CASES = [
    Case("DeepFM, Adam", deepfm, DeepFM, Optimizer("adam"), {"dim": 2, "hidden": (4,)}),
    Case("DLRM, SGD", dlrm, DLRM, Optimizer("sgd"), {"dim": 2, "bottom": (), "top": (4,)}),
]


@dataclass(frozen=True)
class Sizes:
    """How much the benchmark does."""

    slots: tuple[int, ...] = SMALL_SLOTS
    rows: int = 1 << 21
    checked_steps: int = 20
    # The small and the large batch, each with its steps in a turn.
    small: tuple[int, int] = (2048, 256)
    large: tuple[int, int] = (65_536, 16)
    rounds: int = 5
    precisions: tuple[PrecisionName, ...] = ("fp32", "tf32", "bf16")
    cpu_turn: int = 24
    most_threads: int = 128
    # The large batches in a turn that is timed with its reading. It has several times the rows read ahead.
    reading_turn: int = 128


REHEARSAL = Sizes((9,) * 3, 64, 2, (4, 1), (8, 1), 1, ("fp32", "bf16"), 1, 2, 1)


def trained(
    kernels: str, declared: Declaration, training: TrainConfig, device: torch.device, steps: int
) -> list[np.ndarray]:
    """The losses with that of validation, the dense weights, and the rows."""
    learner = EmbeddedEngine(device, kernels).start(declared.graph, declared.schema, training)
    with contextlib.closing(learner), tempfile.TemporaryDirectory() as folder:
        losses = [*learner.train(steps), learner.validate()["logloss"]]
        learner.save(Path(folder), ModelFiles("model"))
        weights = Weights.read(Path(folder).joinpath, ModelFiles("model"), declared.graph)
    (rows,) = weights.tables
    return [np.array(losses), weights.dense, rows.vectors[rows.keys.argsort()]]


def pooled(x: Inputs) -> Tensor:
    return mlp(flatten(embedding(x.sparse, 70, combiner="mean")), [16, 1], dropout=0.2)


def agrees(name: str, declared: Declaration, training: TrainConfig, device: torch.device, steps: int) -> bool:
    """Dense weights and rows are each held to a share of how far they have moved."""
    # Adam moves a weight by the whole rate whatever its gradient, so a tiny one's rounding would decide.
    optimizer = replace(training.optimizer, epsilon=1e-4)
    training = replace(
        training, optimizer=optimizer, schedule=Schedule(0.003 if optimizer.kind.startswith("ada") else 0.05)
    )
    ours, theirs = (
        trained(kernels, declared, training, device, steps) for kernels in ("triton", "reference")
    )
    still = trained("reference", declared, replace(training, schedule=Schedule(0)), device, steps)
    shares = [
        np.linalg.norm(a - b) / np.linalg.norm(b - c) if a.shape == b.shape else np.inf
        for a, b, c in zip(ours, theirs, still, strict=True)
    ]
    is_close = all(share <= TOLERANCE for share in shares)
    verdict = "ok" if is_close else "FAILED"
    print(f"{name}: after {steps} steps the paths differ by {max(shares):.1e} of their movement: {verdict}")
    return is_close


def lists_agree(folder: Path, device: torch.device, batch: int, steps: int) -> bool:
    random, schema = np.random.default_rng(0), Schema(("label",), (), ((Slot("tags", 20 * batch, True, 4),),))
    tags = [power_law_ranks(random, 20 * batch, length) for length in random.integers(5, size=batch * steps)]
    rows = pa.table({"tags": tags, "label": np.arange(len(tags)) % 2})
    with replacing(folder, DATASET_FORMAT) as staging:
        staging.commit(write_dataset(staging, [rows], schema, None))
    data, declared = Dataset.open(folder), declare(pooled, schema)
    trainings = [TrainConfig(data, data, batch, Optimizer(kind), max_eval_batches=1) for kind in KIND_NAMES]
    cases = {each.optimizer.kind: each for each in trainings}
    regularized = Optimizer(embedding_l2=0.003, weight_decay=0.01, ema_decay=0.9)
    cases["adam, regularized"] = replace(cases["adam"], optimizer=regularized)
    return all(agrees(f"lists, {name}", declared, each, device, steps) for name, each in cases.items())


def waiting(run: Contender, device: torch.device) -> Contender:
    def run_and_wait(steps: int) -> None:
        run(steps)
        if device.type == "cuda":
            torch.cuda.synchronize()

    return run_and_wait


def passes_self_check(declared: Declaration, training: TrainConfig, device: torch.device) -> bool:
    """Makes the check with which a job on a GPU starts. A failure prints its warning."""
    started = time.perf_counter()
    outcome = check_training(declared.graph, declared.schema, training, device, Communicator())
    is_good = outcome == Verdict("triton", records=True)
    seconds = time.perf_counter() - started
    print(f"self-check, {training.precision}: {seconds:.1f} s: {'ok' if is_good else 'FAILED'}")
    return is_good


def time_paths(
    case: Case, declared: Declaration, training: TrainConfig, device: torch.device, turn: int, sizes: Sizes
) -> dict[str, list[float]]:
    """Prints and returns the seconds that a step takes in each round, for every path and every peer.

    A reader works ahead during the others' turns, so these times don't show whether it can keep up.
    """
    graph, schema, batch = declared.graph, declared.schema, training.batch_size
    plain = partial(plain_trainer, case.plain, graph, sum(sizes.slots), case.optimizer.kind == "adam")
    with contextlib.ExitStack() as stack:

        def ours(kernels: str, precision: PrecisionName) -> Contender:
            learner = EmbeddedEngine(device, kernels).start(
                graph, schema, replace(training, precision=precision)
            )
            return stack.enter_context(contextlib.closing(learner)).train

        contenders = {
            FLOOR: floor(graph, batch, device),
            PRELOADED: plain(list(Reader(training.train, schema).once(batch, turn)), device),
            "reference, fp32": ours("reference", "fp32"),
        }
        for precision in sizes.precisions:
            batches = training_reader(training, schema, device).forever(batch, training.order_seed)
            contenders[f"plain, reading, {precision}"] = plain(batches, device, precision=precision)
            contenders[f"triton, {precision}"] = ours("triton", precision)
        timed = {label: waiting(run, device) for label, run in contenders.items()}
        times = interleave(timed, sizes.rounds, turn, turn)
    title = f"{case.name}, batch {batch}"
    print(f"{title:28}{'ms a step':>10}{'M rows/s':>10}  {'speed against preloaded':26}multiple of the floor")
    for label, own in times.items():
        seconds, against = (
            statistics.median(own),
            (spread(times[PRELOADED], own)[1], spread(own, times[FLOOR])[1]),
        )
        print(f"  {label:26}{1e3 * seconds:10.3f}{batch / seconds / 1e6:10.2f}  {against[0]:26}{against[1]}")
    return times


def rows_a_second(engine: EmbeddedEngine, declared: Declaration, training: TrainConfig, turn: int) -> float:
    """Times three turns of steps without a pause, after one that uses up the rows that were read ahead."""
    with engine, contextlib.closing(engine.start(declared.graph, declared.schema, training)) as learner:
        learner.train(turn)
        started = time.perf_counter()
        for _ in range(3):
            learner.train(turn)
        return 3 * turn * training.batch_size / (time.perf_counter() - started)


def best_from_parquet(declared: Declaration, large: TrainConfig, device: torch.device, sizes: Sizes) -> float:
    """Prints the rows a second that each format sustains together with its reader, and returns the most."""
    speeds = []
    for precision in sizes.precisions:
        engine, training = EmbeddedEngine(device, "triton"), replace(large, precision=precision)
        speeds.append(rows_a_second(engine, declared, training, sizes.reading_turn))
        print(f"  sustained from Parquet, {precision}: {speeds[-1] / 1e6:6.2f} M rows/s", flush=True)
    return max(speeds)


def sweep_threads(declared: Declaration, training: TrainConfig, device: torch.device, sizes: Sizes) -> None:
    """Times DeepFM with 1, 2, 4 and more threads: reading for the GPU, and then training on the CPU alone."""
    cores = min(usable_cores(), sizes.most_threads)
    counts = sorted({cores, *(1 << power for power in range(cores.bit_length()))})
    large = replace(training, batch_size=sizes.large[0], precision=sizes.precisions[-1])
    print(f"DeepFM from Parquet, batch {large.batch_size}, triton, {large.precision}")
    for workers in sorted(
        {training_reader(replace(large, workers=n), declared.schema, device).workers for n in counts}
    ):
        speed = rows_a_second(
            EmbeddedEngine(device, "triton"), declared, replace(large, workers=workers), sizes.reading_turn
        )
        print(f"  {workers:3} reading threads: {speed / 1e6:6.2f} M rows/s", flush=True)
    print(f"DeepFM on the CPU, batch {training.batch_size}")
    speeds = []
    for threads in counts:
        engine = EmbeddedEngine(torch.device("cpu"), "auto", threads=threads)
        speeds.append(rows_a_second(engine, declared, training, sizes.cpu_turn))
        print(
            f"  {threads:3} threads: {speeds[-1]:10,.0f} rows/s, {speeds[-1] / speeds[0]:.1f} times one",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes in Triton's interpreter; no GPU needed"
    )
    is_rehearsal = parser.parse_args().rehearse
    if is_rehearsal:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. --rehearse tries the command without one.")
    device, sizes = (torch.device("cpu"), REHEARSAL) if is_rehearsal else (torch.device("cuda:0"), Sizes())
    print("a rehearsal, whose times mean nothing" if is_rehearsal else torch.cuda.get_device_name(device))
    started = time.monotonic()
    checks: list[bool] = []
    targets: dict[str, bool] = {}

    def has_time(part: str) -> bool:
        if is_rehearsal or time.monotonic() - started < LAST_START_SECONDS:
            return True
        print(f"{part}: SKIPPED for lack of time")
        checks.append(False)
        return False

    with tempfile.TemporaryDirectory() as folder:
        data = power_law_dataset(Path(folder, "clicks"), sizes.slots, sizes.rows)
        jobs = []
        for case in CASES:
            declared = declare(case.model, data.schema(), **(case.small if is_rehearsal else {}))
            training = TrainConfig(data, data, sizes.small[0], case.optimizer, max_eval_batches=1, workers=16)
            jobs.append((declared, training))
            if not has_time(case.name):
                continue
            checks.append(agrees(case.name, declared, training, device, sizes.checked_steps))
            times = time_paths(case, declared, training, device, sizes.small[1], sizes)
            speed = min(
                spread(times[peer], times["triton, fp32"])[0] for peer in (PRELOADED, "plain, reading, fp32")
            )
            targets[f"{case.name}, {SPEED_TARGET} times plain PyTorch in float32"] = speed >= SPEED_TARGET
            if case is CASES[0]:
                large = replace(training, batch_size=sizes.large[0])
                time_paths(case, declared, large, device, sizes.large[1], sizes)
                best = best_from_parquet(declared, large, device, sizes)
                targets[f"{case.name}, {ROWS_TARGET:,.0f} rows/s from Parquet"] = best >= ROWS_TARGET
        if not is_rehearsal and has_time("the self-check"):  # it needs a GPU
            declared, training = jobs[0]
            checks += [
                passes_self_check(declared, replace(training, precision=p), device) for p in sizes.precisions
            ]
        if has_time("the check of lists"):
            checks.append(lists_agree(Path(folder, "lists"), device, sizes.small[0], sizes.checked_steps))
        if has_time("the sweep over threads"):
            sweep_threads(*jobs[0], device, sizes)
    if not is_rehearsal:
        checks += [verdict(f"on an H100, {target}", is_met) for target, is_met in targets.items()]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
