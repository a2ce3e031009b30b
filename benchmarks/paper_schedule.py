"""DeepFM's step on many threads, scheduled on paper from tasks that are timed one by one on a single core.

python -m benchmarks.paper_schedule [--threads N...] [--steps N]

This is no measurement on many cores. It leaves out barriers, memory bandwidth, traffic between caches and the
reader. Each stage's tasks are dealt out as `run_tasks` deals them, the loops over keys and weights count as
evenly divided, and everything else counts as serial. Times are the thread's CPU time, and each task's
is its median over the steps.
"""

import argparse
import contextlib
import heapq
import statistics
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import torch

from benchmarks.timing import BATCH, TURN_STEPS, verdict
from benchmarks.workload import SMALL_SLOTS, power_law_dataset
from ctrforge import models
from ctrforge.data.batch import Batch
from ctrforge.data.reader import Reader
from ctrforge.engines.embedded.cpu import backend, distinct_keys, embedder, program
from ctrforge.engines.embedded.cpu.kernels.calls import run_tasks
from ctrforge.engines.embedded.cpu.threads import ThreadTuner
from ctrforge.engines.embedded.network import Network
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables import growing
from ctrforge.graph.declare import declare
from ctrforge.optimizer import Optimizer

TARGET_THREADS, TARGET = 16, 11
# The table starts with the keys of this many batches, as it would be some seconds into a run.
EARLIER_BATCHES = 512
WARM_UP_STEPS = 4
# The parallel loops that are not lists of tasks, by the module that calls them.
LOOPS = {
    embedder: ("catch_up_rows", "pool_bags", "update_rows"),
    backend: ("update_dense",),
    growing: ("find_rows",),
}


def makespan(seconds: Sequence[float], workers: int) -> float:
    """Returns when the last task ends, if each worker takes its own range of tasks and then steals."""
    edges = [worker * len(seconds) // workers for worker in range(workers + 1)]
    queues = [deque(seconds[edges[worker] : edges[worker + 1]]) for worker in range(workers)]
    free_at = [(0.0, worker) for worker in range(workers)]
    for _ in seconds:
        now, worker = heapq.heappop(free_at)
        queue = next(queue for queue in queues[worker:] + queues[:worker] if queue)
        heapq.heappush(free_at, (now + queue.popleft(), worker))
    return max(free_at)[0]


class PaperRun:
    """A DeepFM whose steps are cut for `threads` threads, but run on one."""

    def __init__(self, state: State, threads: int) -> None:
        self._network = Network(state, "numba")
        self._threads = threads
        # For each step: the seconds outside the tasks, and each stage's workers and its tasks' seconds.
        self._steps: list[tuple[Counter[str], list[tuple[int, np.ndarray]]]] = []

    def step(self, batch: Batch) -> None:
        self._seconds, self._stages = Counter(), []
        with self._timing_kernels():
            started = time.thread_time()
            self._network.step(batch, 0.001)
            self._seconds["serial"] += time.thread_time() - started
        self._steps.append((self._seconds, self._stages))

    def stages(self) -> list[tuple[int, np.ndarray]]:
        """Returns each stage's workers, and the median seconds of each of its tasks."""
        by_stage = zip(*(stages for _, stages in self._steps[WARM_UP_STEPS:]), strict=True)
        return [(runs[0][0], np.median([seconds for _, seconds in runs], axis=0)) for runs in by_stage]

    def schedule(self) -> dict[str, float]:
        """Returns the seconds that each kind of work adds to a step, and their total."""
        parts = {"tasks": sum(makespan(seconds, workers) for workers, seconds in self.stages())}
        for part in ("loops", "serial"):
            parts[part] = statistics.median(seconds[part] for seconds, _ in self._steps[WARM_UP_STEPS:])
        return {**parts, "step": sum(parts.values())}

    @contextlib.contextmanager
    def _timing_kernels(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            replacements = [
                (torch, "get_num_threads", lambda: self._threads),
                (ThreadTuner, "record", lambda tuner, seconds: None),
                (program, "run_tasks", self._run_tasks),
                (distinct_keys, "run_tasks", self._run_tasks),
                *(
                    (module, name, self._divided(getattr(module, name)))
                    for module in LOOPS
                    for name in LOOPS[module]
                ),
            ]
            for replacement in replacements:
                patches.enter_context(mock.patch.object(*replacement))
            yield

    def _run_tasks(self, calls: np.ndarray, starts: np.ndarray, workers: int) -> None:
        clock = [time.thread_time()]
        for task in range(len(starts) - 1):
            run_tasks(calls, starts[task : task + 2], 1)
            clock.append(time.thread_time())
        self._stages.append((workers, np.diff(clock)))
        self._seconds["serial"] -= time.thread_time() - clock[0]

    def _divided(self, kernel: Callable[..., None]) -> Callable[..., None]:
        def timed(*arguments: object) -> None:
            started = time.thread_time()
            kernel(*arguments)
            seconds = time.thread_time() - started
            self._seconds["loops"] += seconds / self._threads
            self._seconds["serial"] -= seconds

        return timed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 4, 8, 12, 16, 24, 32, 48])
    parser.add_argument("--steps", type=int, default=44)
    parser.add_argument("--stages", action="store_true", help="also list each stage of tasks")
    given = parser.parse_args()
    numba.set_num_threads(1)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        rows = (EARLIER_BATCHES + WARM_UP_STEPS + given.steps) * BATCH
        data = power_law_dataset(Path(folder) / "data", SMALL_SLOTS, rows)
        declared = declare(models.deepfm, data.schema())
        batches = list(Reader(data, declared.schema).once(BATCH))
    earlier = np.concatenate([batch.sparse[0].values for batch in batches[:EARLIER_BATCHES]])
    known = np.flatnonzero(np.bincount(earlier))
    slots = np.searchsorted(declared.schema.offsets[0], known, "right") - 1

    runs = {}
    for threads in sorted({1, TARGET_THREADS, *given.threads}):
        state = State(declared.graph, Optimizer(), 0, torch.device("cpu"))
        state.initialise_dense()
        state.tables[0].find_or_add(known, slots, 0)
        runs[threads] = PaperRun(state, threads)
    for first in range(EARLIER_BATCHES, len(batches), TURN_STEPS):
        for run in runs.values():
            for batch in batches[first : first + TURN_STEPS]:
                run.step(batch)

    print(f"DeepFM, Adam, batch {BATCH}, ON PAPER: medians of {given.steps} steps, in ms of CPU time")
    schedules = {threads: run.schedule() for threads, run in runs.items()}
    gains = {threads: schedules[1]["step"] / parts["step"] for threads, parts in schedules.items()}
    print(f"{'threads':>8}", *(f"{part:>8}" for part in schedules[1]), "  against one thread")
    for threads, parts in schedules.items():
        print(
            f"{threads:8}",
            *(f"{1e3 * seconds:8.2f}" for seconds in parts.values()),
            f"  {gains[threads]:.1f}",
        )
        for workers, seconds in runs[threads].stages() if given.stages else ():
            work, span = 1e3 * seconds.sum(), 1e3 * makespan(seconds, workers)
            print(f"{len(seconds):18} tasks, {work:.2f} ms of work, done in {span:.2f}")
    return 0 if verdict(f"{TARGET} times on {TARGET_THREADS} threads", gains[TARGET_THREADS] >= TARGET) else 1


if __name__ == "__main__":
    sys.exit(main())
