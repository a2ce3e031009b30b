"""Times contenders in turns within one process, and states each against another."""

import statistics
import time
from collections.abc import Callable

import torch

from ctrforge.data.reader import WINDOW_ROWS
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.dense import InnerProduct

BATCH = 2048
# A round is one window of the reader, which decodes and shuffles the next during the round's first turn.
ROUND_STEPS = WINDOW_ROWS // BATCH
TURN_STEPS = 8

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


def verdict(target: str, met: bool) -> bool:
    print(f"  target, {target}: {'met' if met else 'MISSED'}", flush=True)
    return met
