"""The kernels of the network that scores requests. Each runs on the calling thread, and keeps no state."""

from typing import Any

import numpy as np

from ctrforge.engines.embedded.cpu.kernels.calls import CALL_WORDS, call_kernel
from ctrforge.jit.decorators import inline, serial
from ctrforge.jit.intrinsics import pointer_to, stack_alloc
from ctrforge.jit.simd import LANES, fma, load, move, splat, store, where_positive

# With fewer rows, the engine's GEMM would spend most of its time on packing the weights.
_MIN_ROWS_TO_PACK = 5
# The share of a layer's inputs that must be the same in all rows, for multiplying those once to pay.
_MIN_SHARED = 0.125
# The words of a call, and their increases for each further worker, which are all 0 here.
_CALL_SIZE = 2 * CALL_WORDS


@serial
def _add_row_product(x: Any, w: Any, used: Any, count: int, total: Any, columns: int) -> None:
    """Adds `x[k] * w[k]` to `total`, for the first `count` of `used` as k. All arrays are pointers.

    The sums run in the order of the engine's GEMM, so a row's score doesn't depend on its batch's size.
    """
    whole = count - count % 4
    for n in range(0, whole, 4):
        k0, k1, k2, k3 = used[n], used[n + 1], used[n + 2], used[n + 3]
        a, b, c, d = splat(x[k0]), splat(x[k1]), splat(x[k2]), splat(x[k3])
        for j in range(0, columns, LANES):
            rest = columns - j
            value = fma(a, load(w, k0 * columns + j, rest), load(total, j, rest))
            value = fma(b, load(w, k1 * columns + j, rest), value)
            value = fma(c, load(w, k2 * columns + j, rest), value)
            store(total, j, fma(d, load(w, k3 * columns + j, rest), value), rest)
    for n in range(whole, count):
        for j in range(0, columns, LANES):
            rest = columns - j
            term = load(w, used[n] * columns + j, rest)
            store(total, j, fma(splat(x[used[n]]), term, load(total, j, rest)), rest)


@inline
def _multiply_shared(x: np.ndarray, w: np.ndarray, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Writes the product for the columns that all rows share to `out`. Returns the rest of `x` and of `w`."""
    (rows, inner), columns = x.shape, w.shape[1]
    candidates = 0
    for k in range(inner):
        candidates += (x[0, k] == x[rows - 1, k]) & (x[0, k] != 0)
    if candidates < _MIN_SHARED * inner:  # as in most layers after the first
        return x, w
    varies = np.zeros(inner, np.uint32)
    for row in range(1, rows):
        for k in range(inner):
            varies[k] |= np.uint32(x[row, k] != x[0, k])
    shared, others = np.empty(inner, np.int64), np.empty(inner, np.int64)
    shared_count = count = 0
    for k in range(inner):
        shared[shared_count] = others[count] = k
        shared_count += varies[k] == 0 and x[0, k] != 0
        count += varies[k] != 0
    if shared_count < _MIN_SHARED * inner:
        return x, w
    pointers = pointer_to(x, 0), pointer_to(w, 0), pointer_to(shared, 0)
    _add_row_product(*pointers, np.int64(shared_count), pointer_to(out, 0), columns)
    shared[0] = 0  # keeps the array alive until here: numba frees an array after its last use
    for row in range(1, rows):
        move(out, 0, out, row * columns, columns, False)
    own_x, own_w = np.empty((rows, count), np.float32), np.empty((count, columns), np.float32)
    for n in range(count):
        move(w, others[n] * columns, own_w, n * columns, columns, False)
    for row in range(rows):
        for n in range(count):
            own_x[row, n] = x[row, np.uintp(others[n])]
    return own_x, own_w


@serial
def affine(
    gemm: int, x: np.ndarray, w: np.ndarray, bias: np.ndarray, relu: bool, has_context: bool, out: np.ndarray
) -> int:
    """Writes `x @ w + bias` to `out`, after ReLU if `relu` is set.

    `gemm` is the address of the engine's GEMM. Returns the number of columns of `x` that were multiplied for
    each row, and not once for all.
    """
    rows, columns = out.shape
    for position in range(0, out.size, LANES):
        store(out, position, splat(0), out.size - position)
    if has_context and rows > 1:
        x, w = _multiply_shared(x, w, out)
    inner = x.shape[1]
    if rows >= _MIN_ROWS_TO_PACK and inner:
        call = stack_alloc(_CALL_SIZE, np.int64)
        for position in range(_CALL_SIZE):
            call[position] = 0
        left, right, result = np.int64(x.ctypes.data), np.int64(w.ctypes.data), np.int64(out.ctypes.data)
        for position, word in enumerate(
            (gemm, rows, inner, columns, left, inner, right, columns, result, columns, 1)
        ):
            call[position] = word
        call_kernel(call, 0, 0)
    else:
        nonzero = np.empty(inner, np.int64)
        for row in range(rows):
            count = 0
            for k in range(inner):
                nonzero[count] = k
                count += x[row, k] != 0
            pointers = pointer_to(x, row * inner), pointer_to(w, 0), pointer_to(nonzero, 0)
            _add_row_product(*pointers, np.int64(count), pointer_to(out, row * columns), columns)
    for row in range(rows):
        for j in range(0, columns, LANES):
            value = load(out, row * columns + j, columns - j) + load(bias, j, columns - j)
            store(out, row * columns + j, where_positive(value, value) if relu else value, columns - j)
    return min(x.shape[1], len(w))  # a last use of both, until which numba keeps them


@serial
def copy_runs(source: np.ndarray, runs: np.ndarray, out: np.ndarray) -> None:
    """Copies runs of columns. A run is its start in `source`, its start in `out`, and its length."""
    for row in range(len(out)):
        origin, target = row * source.shape[1], row * out.shape[1]
        for run in range(len(runs)):
            for j in range(0, runs[run, 2], LANES):
                rest = runs[run, 2] - j
                store(out, target + runs[run, 1] + j, load(source, origin + runs[run, 0] + j, rest), rest)


@serial
def weight_multiply(x: np.ndarray, w: np.ndarray, out: np.ndarray) -> None:
    """Multiplies each column of `x` by its row of `w`."""
    count, width = w.shape
    for row in range(len(x)):
        for k in range(count):
            for j in range(0, width, LANES):
                product = splat(x[row, k]) * load(w, k * width + j, width - j)
                store(out, (row * count + k) * width + j, product, width - j)


@serial
def fm_order2(x: np.ndarray, out: np.ndarray) -> None:
    """A factorization machine's second-order term, for fields as wide as a row of `out`."""
    width = out.shape[1]
    for row in range(len(x)):
        for j in range(0, width, LANES):
            total = squares = splat(0)
            for start in range(row * x.shape[1], (row + 1) * x.shape[1], width):
                value = load(x, start + j, width - j)
                total = total + value
                squares = squares + value * value
            store(out, row * width + j, splat(0.5) * (total * total - squares), width - j)


@serial
def matrix_products(left: np.ndarray, right: np.ndarray, factor: np.float32, out: np.ndarray) -> None:
    """Writes `left[n] @ right[n] * factor` to `out[n]`, for many small matrices."""
    count, rows, inner = left.shape
    columns = right.shape[2]
    for n in range(count):
        for row in range(rows):
            for j in range(0, columns, LANES):
                total = splat(0)
                for k in range(inner):
                    term = load(right, (n * inner + k) * columns + j, columns - j)
                    total = fma(splat(left[n, row, k]), term, total)
                store(out, (n * rows + row) * columns + j, total * splat(factor), columns - j)
