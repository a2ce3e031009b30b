"""Runs lists of calls to native kernels on all threads, with no Python between them."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ctrforge.jit.decorators import parallel, prange
from ctrforge.jit.intrinsics import emit_address

# A call is this many 64-bit words: a kernel's address, and then its arguments, padded with zeros. The C
# calling convention lets a function be passed more words than it takes.
CALL_WORDS = 16
# Keeps each worker's counter on a cache line of its own.
_COUNTER_STRIDE = 16


@intrinsic
def call_kernel(typing_context: Any, calls: Any, position: Any, worker: Any) -> Any:
    """Calls the kernel whose address is `calls[position]`, with the words after it as arguments.

    Each word is first raised by `worker` times the word that lies `CALL_WORDS` after it.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(64)
        first = emit_address(context, builder, calls, arguments, word)
        terms = [builder.load(builder.gep(first, [word(n)])) for n in range(2 * CALL_WORDS)]
        kernel, *words = (
            builder.add(terms[n], builder.mul(terms[CALL_WORDS + n], arguments[2])) for n in range(CALL_WORDS)
        )
        function_type = ir.FunctionType(ir.VoidType(), [word] * len(words))
        builder.call(builder.inttoptr(kernel, function_type.as_pointer()), words)

    return types.none(calls, types.int64, types.int64), generate


@intrinsic
def _fetch_and_increment(typing_context: Any, counters: Any, position: Any) -> Any:
    """Atomically adds one to `counters[position]`, and returns the value that it had before."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        return builder.atomic_rmw(
            "add", emit_address(context, builder, counters, arguments, word), word(1), "monotonic"
        )

    return types.int64(counters, types.int64), generate


@parallel
def run_tasks(calls: np.ndarray, starts: np.ndarray, workers: int) -> None:
    """Runs independent tasks on `workers` threads. Task `t` is the calls `calls[starts[t]:starts[t + 1]]`.

    `calls` is `[count, 2, CALL_WORDS]`: each call's words for worker 0, and their increase for each further
    worker, by which a worker gets scratch memory of its own.

    Each worker begins with its own range of tasks, whose data its cache may still hold, and then steals tasks
    from the other workers.
    """
    tasks = len(starts) - 1
    next_task = np.empty(workers * _COUNTER_STRIDE, np.int64)
    for worker in range(workers):
        next_task[worker * _COUNTER_STRIDE] = worker * tasks // workers
    for worker in prange(workers):
        for turn in range(workers):
            owner = (np.int64(worker) + turn) % workers
            task = _fetch_and_increment(next_task, owner * _COUNTER_STRIDE)
            while task < (owner + 1) * tasks // workers:
                for number in range(starts[task], starts[task + 1]):
                    call_kernel(calls, number * 2 * CALL_WORDS, np.int64(worker))
                task = _fetch_and_increment(next_task, owner * _COUNTER_STRIDE)
