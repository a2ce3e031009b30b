"""A DeepFM training step with every regularization flag on, against the same step with none.

python -m benchmarks.regularization [--rounds N] [--cpu_time]
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.timing import BATCH, interleave, keep_freed_memory, spread, verdict
from benchmarks.workload import LARGE_SLOTS, SMALL_SLOTS, power_law_dataset
from ctrforge.data.reader import WINDOW_ROWS
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.interface import TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.log import log
from ctrforge.models import deepfm
from ctrforge.optimizer import Optimizer

TARGET = 1.15
SIZES = {"1.2 M keys": SMALL_SLOTS, "54 M keys": LARGE_SLOTS}


def step_times(
    folder: Path, slots: tuple[int, ...], hidden: list[int], rounds: int, clock: Callable[[], float]
) -> dict[str, list[float]]:
    """Seconds a step in each round, with the flags "off" and "on". No row is read twice."""
    data = power_law_dataset(folder, slots, (rounds + 2) * WINDOW_ROWS)
    declared = declare(deepfm, data.schema(), hidden=hidden)
    off = TrainConfig(data, data, BATCH)
    optimizer = Optimizer(embedding_l2=0.003, weight_decay=0.01, ema_decay=0.99)
    on = replace(off, optimizer=optimizer, embedding_init=0.005, embedding_lr=0.002)
    engine = choose_engine(EngineSettings(engine="embedded", device="cpu"))
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, training in {"off": off, "on": on}.items():
            learner = engine.start(declared.graph, declared.schema, training)
            contenders[name] = stack.enter_context(contextlib.closing(learner)).train
        return interleave(contenders, rounds, clock=clock)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--hidden", type=int, nargs="+", default=[400, 400, 400])
    parser.add_argument("--cpu_time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    given = parser.parse_args()
    clock = time.process_time if given.cpu_time else time.perf_counter
    log.setLevel("WARNING")
    keep_freed_memory()
    print(f"batch {BATCH}, {torch.get_num_threads()} threads; the median and range of {given.rounds} rounds")
    met = []
    for title, slots in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            times = step_times(Path(folder, "data"), slots, given.hidden, given.rounds, clock)
        off, on = (1e3 * statistics.median(times[name]) for name in ("off", "on"))
        ratio, text = spread(times["on"], times["off"])
        print(f"DeepFM, Adam, {title}: {off:.1f} ms off, {on:.1f} ms on, ratio {text}")
        met.append(verdict(f"at most {TARGET} times the plain step", ratio <= TARGET))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
