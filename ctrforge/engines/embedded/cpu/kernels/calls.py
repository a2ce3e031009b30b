"""Runs lists of calls to native kernels on all threads, with no Python between them."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ctrforge.jit.decorators import parallel, prange
from ctrforge.jit.intrinsics import address

# A call is a kernel's address and its arguments. In C, a function may be given more words than it takes.
CALL_WORDS = 16
# Keeps each worker's counter on a cache line of its own.
_APART = 16


@intrinsic
def _call(typing_context: Any, calls: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        word = ir.IntType(64)
        first = address(context, builder, calls, given, word)
        kernel, *arguments = (builder.load(builder.gep(first, [word(n)])) for n in range(CALL_WORDS))
        kind = ir.FunctionType(ir.VoidType(), [word] * len(arguments))
        builder.call(builder.inttoptr(kernel, kind.as_pointer()), arguments)

    return types.none(calls, types.int64), generate


@intrinsic
def _take_number(typing_context: Any, counters: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        word = ir.IntType(64)
        return builder.atomic_rmw(
            "add", address(context, builder, counters, given, word), word(1), "monotonic"
        )

    return types.int64(counters, types.int64), generate


@parallel
def run_tasks(calls: np.ndarray, starts: np.ndarray, workers: int) -> None:
    """Task `t` is `calls[starts[t]:starts[t + 1]]`, and depends on no other.

    Each worker begins with its own run of tasks, whose data its cache may hold, and then helps the rest.
    """
    tasks, taken = len(starts) - 1, np.empty(workers * _APART, np.int64)
    for worker in range(workers):
        taken[worker * _APART] = worker * tasks // workers
    for worker in prange(workers):
        for turn in range(workers):
            owner = (np.int64(worker) + turn) % workers
            task = _take_number(taken, owner * _APART)
            while task < (owner + 1) * tasks // workers:
                for number in range(starts[task], starts[task + 1]):
                    _call(calls, number * CALL_WORDS)
                task = _take_number(taken, owner * _APART)
