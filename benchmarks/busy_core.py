"""A small model's step beside one busy process, on all threads and on one.

python -m benchmarks.busy_core [--rounds N] [--seconds S]

Each timing is a process of its own, which reads Parquet and has none of OpenMP's variables set.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.timing import spread, verdict
from benchmarks.workload import SMALL_SLOTS, power_law_dataset
from ctrforge import models
from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import WINDOW_ROWS
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.embedded.cpu.threads import ThreadTuner
from ctrforge.engines.interface import TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.log import log
from ctrforge.optimizer import Optimizer
from ctrforge.runtime.environment import usable_cores

BATCH, HIDDEN, TARGET = 512, (64,), 1.2
ONE, TUNED, FIXED = "one thread", "all threads, as by default", "all threads, always"


def _ignore(tuner: ThreadTuner, seconds: float) -> None:
    """Takes the place of `ThreadTuner.record`, so that the count of threads stays."""


def step_seconds(folder: Path, threads: str, seconds: float) -> float:
    """Trains for some seconds, and returns the mean time of a step."""
    data = Dataset.open(folder)
    declared = declare(models.deepfm, data.schema(), hidden=HIDDEN)
    engine = choose_engine(
        EngineSettings(engine="embedded", device="cpu", threads=1 if threads == ONE else None)
    )
    learner = engine.start(declared.graph, declared.schema, TrainConfig(data, data, BATCH, Optimizer()))
    with contextlib.closing(learner), contextlib.ExitStack() as patches:
        if threads == FIXED:
            patches.enter_context(mock.patch.object(ThreadTuner, "record", new=_ignore))
        learner.train(64)
        started, steps = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            # Whole windows, so that every timing includes as much of the reader's work.
            steps += len(learner.train(WINDOW_ROWS // BATCH))
        return (time.perf_counter() - started) / steps


def in_new_process(folder: Path, threads: str, seconds: float) -> float:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))
    }
    command = [
        sys.executable,
        "-m",
        "benchmarks.busy_core",
        "--seconds",
        str(seconds),
        "--one",
        threads,
        folder,
    ]
    return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    # It ends by itself if this process is killed.
    loop = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", loop]) as process:
        try:
            yield
        finally:
            process.kill()


def race(title: str, folder: Path, rounds: int, seconds: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {ONE: [], TUNED: [], FIXED: []}
    for _ in range(rounds):
        for threads, own in times.items():
            own.append(in_new_process(folder, threads, seconds))
    print(f"\n{title:32}{'ms':>8}  against one thread")
    for threads, own in times.items():
        print(f"  {threads:30}{1e3 * statistics.median(own):8.2f}  {spread(own, times[ONE])[1]}", flush=True)
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="the least time of each timing")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    log.setLevel("WARNING")
    if given.one:
        print(step_seconds(Path(given.one[1]), given.one[0], given.seconds))
        return 0
    print(f"DeepFM, hidden {HIDDEN[0]}, batch {BATCH}, {usable_cores()} cores; {given.rounds} rounds")
    with tempfile.TemporaryDirectory() as folder:
        data = power_law_dataset(Path(folder) / "data", SMALL_SLOTS, 4 * WINDOW_ROWS).source
        with busy_process():
            times = race("Beside one busy process", data, given.rounds, given.seconds)
        race("Alone", data, given.rounds, given.seconds)
    is_met = spread(times[TUNED], times[ONE])[0] <= TARGET
    return 0 if verdict(f"{TARGET} times a one-thread step, beside a busy process", is_met) else 1


if __name__ == "__main__":
    sys.exit(main())
