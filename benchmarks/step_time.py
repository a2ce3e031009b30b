"""A training step, read from Parquet, as a multiple of its matrix products alone.

python -m benchmarks.step_time [--rounds N]
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.workload import LARGE_SLOTS, SMALL_SLOTS, power_law_dataset
from ctrforge.data.reader import WINDOW_ROWS
from ctrforge.engines import EngineSettings, choose_engine
from ctrforge.engines.interface import Training
from ctrforge.graph.declare import declare
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.dense import InnerProduct
from ctrforge.models import deepfm, dlrm
from ctrforge.optimizer import Optimizer

BATCH = 2048
# A round is one window of the reader, which decodes and shuffles the next during the round's first turn.
ROUND_STEPS = WINDOW_ROWS // BATCH
TURN_STEPS = 8
SMALL, LARGE = "DeepFM, Adam, 1.2 M keys", "DeepFM, Adam, 54 M keys"
FLOOR_TARGET, SIZE_TARGET = 1.5, 1.15

Contender = Callable[[int], object]


def floor(graph: Graph, batch: int = BATCH, device: torch.device | None = None) -> Contender:
    """The float32 products of a forward and a backward pass, into reused buffers."""
    products = []
    for node in graph.nodes:
        if isinstance(node.layer, InnerProduct) and node.layer.num_output > 1:
            fan_in, fan_out = graph.weights(node)[0].shape
            shapes = (batch, fan_in), (fan_in, fan_out), (batch, fan_out)
            x, w, dy = (torch.randn(shape, device=device) for shape in shapes)
            products += [(x, w, torch.empty_like(dy)), (x.T, dy, torch.empty_like(w))]
            if node.bottoms != (graph.data.dense,):  # the data needs no gradient
                products.append((dy, w.T, torch.empty_like(x)))

    def run(steps: int) -> None:
        for left, right, out in products * steps:
            torch.mm(left, right, out=out)

    return run


def interleave(
    contenders: dict[str, Contender],
    rounds: int,
    round_steps: int = ROUND_STEPS,
    turn_steps: int = TURN_STEPS,
) -> dict[str, list[float]]:
    """Seconds a step in each round. Short turns spread the machine's moods evenly."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        totals = dict.fromkeys(contenders, 0.0)
        for _ in range(round_steps // turn_steps):
            for name, run in contenders.items():
                started = time.perf_counter()
                run(turn_steps)
                totals[name] += time.perf_counter() - started
        for name, total in totals.items():
            times[name].append(total / round_steps)
    return {name: values[1:] for name, values in times.items()}  # the first round compiles and warms up


def spread(ours: list[float], base: list[float]) -> tuple[float, str]:
    ratios = [a / b for a, b in zip(ours, base, strict=True)]
    return statistics.median(
        ratios
    ), f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    engine = choose_engine(EngineSettings(engine="embedded", device="cpu"))
    cases = {
        SMALL: (deepfm, Optimizer("adam"), SMALL_SLOTS),
        LARGE: (deepfm, Optimizer("adam"), LARGE_SLOTS),
        "DLRM, SGD, 1.2 M keys": (dlrm, Optimizer("sgd"), SMALL_SLOTS),
    }
    contenders: dict[str, Contender] = {}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # No row is read twice, so new keys keep arriving.
        rows = (rounds + 2) * WINDOW_ROWS
        datasets = {s: power_law_dataset(folder / str(sum(s)), s, rows) for s in (SMALL_SLOTS, LARGE_SLOTS)}
        for name, (model, optimizer, slots) in cases.items():
            data = datasets[slots]
            declared = declare(model, data.schema())
            learner = engine.start(declared.graph, declared.schema, Training(data, data, BATCH, optimizer))
            contenders.setdefault(model.__name__, floor(declared.graph))
            contenders[name] = stack.enter_context(contextlib.closing(learner)).train
        times = interleave(contenders, rounds)

    print(
        f"batch {BATCH}, {torch.get_num_threads()} threads, {rounds} rounds of {ROUND_STEPS} steps; "
        "median (range)"
    )
    print(f"{'':26}{'ms a step':>10}{'floor':>8}  multiple of the floor")
    for name, (model, _, _) in cases.items():
        ours, base = times[name], times[model.__name__]
        print(
            f"{name:26}{1e3 * statistics.median(ours):10.1f}{1e3 * statistics.median(base):8.1f}  "
            f"{spread(ours, base)[1]}"
        )
    growth, text = spread(times[LARGE], times[SMALL])
    print(f"54 M keys against 1.2 M: {text}")
    met = spread(times[SMALL], times["deepfm"])[0] <= FLOOR_TARGET and growth <= SIZE_TARGET
    print(
        f"targets ({FLOOR_TARGET} times the floor, {SIZE_TARGET} for the size): {'met' if met else 'MISSED'}"
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
