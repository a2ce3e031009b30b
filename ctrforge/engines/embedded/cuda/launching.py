"""Launches Triton kernels."""

import math
from typing import Any

from ctrforge.engines.embedded.cpu.kernels.updates import KINDS
from ctrforge.optimizer import Optimizer

VALUES_PER_PROGRAM = 1024
# For the kernels that keep an address for each value. With 4 warps, a thread needs over 100 registers.
MANY_WARPS = 8


def launch(kernel: Any, count: int, per_program: int, *arguments: Any, **constants: Any) -> None:
    """Launches a kernel on `count` items, `per_program` in each program.

    Of the `constants`, it passes only `num_warps` and those that the kernel takes.
    """
    taken = {name: value for name, value in constants.items() if name in (*kernel.arg_names, "num_warps")}
    if count:
        kernel[(math.ceil(count / per_program),)](*arguments, **taken)


def launch_on_values(kernel: Any, count: int, *arguments: Any, **constants: Any) -> None:
    """Launches a kernel whose programs each take VALUES of `count` values."""
    launch(kernel, count, VALUES_PER_PROGRAM, *arguments, VALUES=VALUES_PER_PROGRAM, **constants)


def launch_on_tiles(
    kernel: Any, shape: tuple[int, int], tile: tuple[int, int], *arguments: Any, **constants: Any
) -> None:
    """Launches a kernel whose programs each take a tile of ROWS x COLUMNS of a matrix of this shape."""
    across = math.ceil(shape[1] / tile[1])
    count = math.ceil(shape[0] / tile[0]) * across
    launch(kernel, count, 1, *arguments, ROWS=tile[0], COLUMNS=tile[1], ACROSS=across, **constants)


def tile_size(values: int, most: int) -> int:
    """Returns the smallest power of two that holds `values`, but no more than `most`."""
    return min(1 << max(values - 1, 0).bit_length(), most)


def optimizer_constants(optimizer: Optimizer) -> dict[str, Any]:
    """Returns an optimizer as compile-time constants of the kernels. BETA1 also stands for the momentum."""
    beta1 = optimizer.momentum if optimizer.kind in ("momentum", "nesterov") else optimizer.beta1
    numbers = {"BETA1": beta1, "BETA2": optimizer.beta2}
    return {"KIND": KINDS[optimizer.kind], "DEPTH": 1 + optimizer.state_count, **numbers}
