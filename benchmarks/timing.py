"""Times contenders in turns within one process, and states each against another."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch

from ctrforge.data.reader import WINDOW_ROWS
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.dense import InnerProduct

BATCH = 2048
# A round is one window of the reader, which decodes and shuffles the next during the round's first turn.
ROUND_STEPS = WINDOW_ROWS // BATCH
TURN_STEPS = 8
# The last turn's threads spin for a while before they sleep.
_SETTLING_SECONDS = 0.02

Contender = Callable[[int], object]
Name = TypeVar("Name")


def _layers(graph: Graph, batch: int, device: torch.device | None) -> Iterator[tuple]:
    """Each linear layer's input, weight and output gradient, and whether the input needs a gradient."""
    for node in graph.nodes:
        if isinstance(node.layer, InnerProduct) and node.layer.num_output > 1:
            fan_in, fan_out = graph.weights(node)[0].shape
            shapes = (batch, fan_in), (fan_in, fan_out), (batch, fan_out)
            yield (
                *(torch.randn(shape, device=device) for shape in shapes),
                node.bottoms != (graph.data.dense,),
            )


def _repeating(products: list[Callable]) -> Contender:
    def run(steps: int) -> None:
        for product in products * steps:
            product()

    return run


def floor(graph: Graph, batch: int = BATCH, device: torch.device | None = None) -> Contender:
    """The float32 products of a forward and a backward pass, into reused buffers."""
    sides = []
    for x, w, dy, passes_back in _layers(graph, batch, device):
        sides += [(x, w), (x.T, dy), *([(dy, w.T)] if passes_back else [])]
    return _repeating([partial(torch.mm, a, b, out=a @ b) for a, b in sides])


def floor_on_onednn(graph: Graph) -> Contender:
    """The same, on values converted beforehand where oneDNN takes them so. It allocates its results."""
    products, aten = [], torch.ops.aten
    for x, w, dy, passes_back in _layers(graph, BATCH, None):
        x, w, dy = x.to_mkldnn(), w.T.contiguous(), dy.to_mkldnn()
        products.append(partial(aten.mkldnn_linear, x, w.to_mkldnn()))
        products.append(partial(aten.mkldnn_linear_backward_weights, dy, x, w, False))
        if passes_back:
            products.append(partial(aten.mkldnn_linear_backward_input, x.shape, dy, w))
    return _repeating(products)


def keep_freed_memory() -> None:
    """Or glibc returns it to the system, and whoever allocates at each step pays for the page faults."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)


def interleave(
    contenders: dict[Name, Contender],
    rounds: int,
    round_steps: int = ROUND_STEPS,
    turn_steps: int = TURN_STEPS,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Name, list[float]]:
    """Seconds a step in each round. Short turns spread the machine's moods evenly."""
    times: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        totals = dict.fromkeys(contenders, 0.0)
        for _ in range(round_steps // turn_steps):
            for name, run in contenders.items():
                time.sleep(_SETTLING_SECONDS)
                started = clock()
                run(turn_steps)
                totals[name] += clock() - started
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
