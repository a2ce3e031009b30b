"""Triton kernels for the dense layers. They compute what ../forward.py and ../randomness.py do.

The kernels compute in float32, whatever the type of their tensors. A tensor that is passed with its strides
may be any view, including one that repeats a value. Every other tensor is contiguous.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Tile: TypeAlias = tl.tensor
# A term of `sum_columns` is a column's number, followed by two bits for its source.
MOST_SOURCES = 4


@triton.jit
def _tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACROSS: tl.constexpr) -> Tile:
    """Returns the rows and the columns of this program's tile, in a matrix that is ACROSS tiles wide."""
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _mix(bits: Tile) -> Tile:
    """Hashes 32 bits with MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _kept(stream: Tile, rows: Tile, columns: Tile, THRESHOLD: tl.constexpr) -> Tile:
    """Returns a tile of the dropout mask that `DropoutMask.kept` gives."""
    row_keys = _mix(_mix(rows.to(tl.uint32)) ^ tl.load(stream).to(tl.uint32))
    return _mix(row_keys[:, None] + columns.to(tl.uint32)[None, :] * 0x9E3779B9).to(tl.int64) >= THRESHOLD


@triton.jit(do_not_specialize=["row_count", "first_row"])
def draw_mask(
    kept: Tile,
    stream: Tile,
    row_count: Tile,
    first_row: Tile,
    WIDTH: tl.constexpr,
    THRESHOLD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Fills `kept` with a dropout mask."""
    rows, columns = _tile(ROWS, COLUMNS, ACROSS)
    mask = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    is_kept = _kept(stream, rows + first_row, columns, THRESHOLD)
    tl.store(kept + rows[:, None] * WIDTH + columns[None, :], is_kept, mask)


@triton.jit
def pad_weights(
    padded: Tile,
    weights: Tile,
    positions: Tile,
    cleared: Tile,
    COUNT: tl.constexpr,
    CLEARED: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Sets `padded` to `weights[positions]`, where position -1 gives 0. It also sets `cleared` to zeros."""
    own = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    position = tl.load(positions + own, own < COUNT, other=-1)
    tl.store(padded + own, tl.load(weights + position, position >= 0, other=0.0), own < COUNT)
    tl.store(cleared + own, 0.0, own < CLEARED)


@triton.jit
def add_padded_gradients(
    padded: Tile, gradient: Tile, positions: Tile, COUNT: tl.constexpr, VALUES: tl.constexpr
) -> None:
    """Adds `padded` to `gradient[positions]`, except at position -1. A position may repeat."""
    own = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    position = tl.load(positions + own, own < COUNT, other=-1)
    values = tl.load(padded + own, position >= 0, other=0.0).to(tl.float32)
    tl.atomic_add(gradient + position, values, position >= 0, sem="relaxed")


@triton.jit
def _from_source(
    source: Tile, stride: Tile, rows: Tile, term: Tile, mask: Tile, NUMBER: tl.constexpr
) -> Tile:
    is_own = mask & ((term & 3) == NUMBER)
    return tl.load(source + rows * stride + (term >> 2), is_own, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["row_count", "stride0", "stride1", "stride2", "stride3"])
def sum_columns(
    output: Tile,
    starts: Tile,
    terms: Tile,
    row_count: Tile,
    source0: Tile,
    stride0: Tile,
    source1: Tile,
    stride1: Tile,
    source2: Tile,
    stride2: Tile,
    source3: Tile,
    stride3: Tile,
    SOURCES: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Sets the output's column `c` to the sum of the sources' columns in `terms[starts[c]:starts[c + 1]]`."""
    # The tile is flat, so that neighbouring threads take neighbouring columns whatever the terms are.
    cells = tl.arange(0, ROWS * COLUMNS)
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + cells // COLUMNS
    columns = tl.program_id(0) % ACROSS * COLUMNS + cells % COLUMNS
    inside = (rows < row_count) & (columns < WIDTH)
    first = tl.load(starts + columns, inside, other=0)
    counts = tl.load(starts + columns + 1, inside, other=0) - first
    total = tl.zeros((ROWS * COLUMNS, TERMS), tl.float32)
    most = tl.max(counts, 0)
    taken = 0
    while taken < most:
        numbers = taken + tl.arange(0, TERMS)[None, :]
        mask = numbers < counts[:, None]
        term = tl.load(terms + first[:, None] + numbers, mask, other=0)
        total += _from_source(source0, stride0, rows[:, None], term, mask, 0)
        if SOURCES > 1:
            total += _from_source(source1, stride1, rows[:, None], term, mask, 1)
        if SOURCES > 2:
            total += _from_source(source2, stride2, rows[:, None], term, mask, 2)
        if SOURCES > 3:
            total += _from_source(source3, stride3, rows[:, None], term, mask, 3)
        taken += TERMS
    tl.store(output + rows * WIDTH + columns, tl.sum(total, 1), inside)


@triton.jit(do_not_specialize=["row_count", "first_row"], do_not_specialize_on_alignment=["bias", "stream"])
def activate(
    values: Tile,
    bias: Tile,
    stream: Tile,
    row_count: Tile,
    first_row: Tile,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BIAS: tl.constexpr,
    RELU: tl.constexpr,
    THRESHOLD: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Applies a bias, ReLU and dropout to a matrix product in place. Its padding is set to zeros."""
    rows, columns = _tile(ROWS, COLUMNS, ACROSS)
    pointers = values + rows[:, None] * PADDED + columns[None, :]
    mask = (rows < row_count)[:, None] & (columns < PADDED)[None, :]
    x = tl.load(pointers, mask, other=0.0).to(tl.float32)
    if BIAS:
        x += tl.load(bias + columns, columns < WIDTH, other=0.0)[None, :]
    if RELU:
        x = tl.where(x < 0, 0.0, x)  # a value that is not a number stays so
    if THRESHOLD > 0:
        x = tl.where(_kept(stream, rows + first_row, columns, THRESHOLD), x * SCALE, 0.0)
    tl.store(pointers, tl.where((columns < WIDTH)[None, :], x, 0.0), mask)


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["bias_gradient"])
def activate_backward(
    product_gradient: Tile,
    bias_gradient: Tile,
    values: Tile,
    row_count: Tile,
    gradient: Tile,
    row_stride: Tile,
    column_stride: Tile,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BIAS: tl.constexpr,
    RELU: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """The backward pass of `activate`. A positive output shows that both ReLU and dropout kept a value."""
    rows, columns = _tile(ROWS, COLUMNS, ACROSS)
    cells = rows[:, None] * PADDED + columns[None, :]
    mask = (rows < row_count)[:, None] & (columns < PADDED)[None, :]
    pointers = gradient + rows[:, None] * row_stride + columns[None, :] * column_stride
    g = tl.load(pointers, mask & (columns < WIDTH)[None, :], other=0.0).to(tl.float32)
    if RELU:
        g = tl.where(tl.load(values + cells, mask, other=0.0).to(tl.float32) <= 0, 0.0, g * SCALE)
    tl.store(product_gradient + cells, g, mask)
    if BIAS:
        tl.atomic_add(bias_gradient + columns, tl.sum(g, 0), columns < WIDTH, sem="relaxed")


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["weight_gradient"])
def weight_multiply_backward(
    weight_gradient: Tile,
    row_count: Tile,
    x: Tile,
    x_row_stride: Tile,
    x_column_stride: Tile,
    gradient: Tile,
    row_stride: Tile,
    column_stride: Tile,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Adds to the gradient of WeightMultiply's weights, whose vectors have DIM values."""
    rows, columns = _tile(ROWS, COLUMNS, ACROSS)
    mask = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    inputs = x + rows[:, None] * x_row_stride + (columns // DIM)[None, :] * x_column_stride
    g = tl.load(gradient + rows[:, None] * row_stride + columns[None, :] * column_stride, mask, other=0.0)
    products = g.to(tl.float32) * tl.load(inputs, mask, other=0.0)
    tl.atomic_add(weight_gradient + columns, tl.sum(products, 0), columns < WIDTH, sem="relaxed")


@triton.jit(do_not_specialize=["row_count"])
def fm_order2(
    output: Tile,
    sums: Tile,
    x: Tile,
    row_count: Tile,
    PADDED: tl.constexpr,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    FIELD_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Computes FmOrder2, and keeps the sum of the fields for the backward pass."""
    rows, columns = _tile(ROWS, COLUMNS, ACROSS)
    inside = (rows < row_count)[:, None] & (columns < DIM)[None, :]
    total = tl.zeros((ROWS, FIELD_TILE, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, FIELD_TILE, COLUMNS), tl.float32)
    for first in range(0, FIELDS, FIELD_TILE):
        fields = (first + tl.arange(0, FIELD_TILE))[None, :, None]
        pointers = x + rows[:, None, None] * PADDED + fields * DIM + columns[None, None, :]
        values = tl.load(pointers, inside[:, None, :] & (fields < FIELDS), other=0.0)
        total += values
        squares += values * values
    cells, summed = rows[:, None] * DIM + columns[None, :], tl.sum(total, 1)
    tl.store(sums + cells, summed, inside)
    tl.store(output + cells, 0.5 * (summed * summed - tl.sum(squares, 1)), inside)


@triton.jit(do_not_specialize=["row_count"])
def fm_order2_backward(
    x_gradient: Tile,
    sums: Tile,
    x: Tile,
    row_count: Tile,
    gradient: Tile,
    row_stride: Tile,
    column_stride: Tile,
    PADDED: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Computes the gradient of FmOrder2's input. What it writes to the padding is never read."""
    rows, columns = _tile(ROWS, COLUMNS, ACROSS)
    cells, parts = rows[:, None] * PADDED + columns[None, :], (columns % DIM)[None, :]
    mask = (rows < row_count)[:, None] & (columns < PADDED)[None, :]
    g = tl.load(gradient + rows[:, None] * row_stride + parts * column_stride, mask).to(tl.float32)
    others = tl.load(sums + rows[:, None] * DIM + parts, mask) - tl.load(x + cells, mask)
    tl.store(x_gradient + cells, g * others, mask)


@triton.jit(do_not_specialize=["row_count", "logit_stride", "label_stride"])
def binary_cross_entropy(
    loss: Tile,
    logit_gradients: Tile,
    accuracy_counts: Tile,
    logits: Tile,
    logit_stride: Tile,
    labels: Tile,
    label_stride: Tile,
    row_weights: Tile,
    loss_scale: Tile,
    factor: Tile,
    row_count: Tile,
    WEIGHTED: tl.constexpr,
    SCALED: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Adds `factor` times the rows' losses to `loss`, writes its gradient, and counts the right predictions.

    A row whose label is not a number adds nothing.
    """
    rows = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    inside = rows < row_count
    x = tl.load(logits + rows * logit_stride, inside, other=0.0).to(tl.float32)
    label = tl.load(labels + rows * label_stride, inside, other=0.0)
    is_known = inside & (label == label)
    label = tl.where(is_known, label, 0.0)
    weight = is_known.to(tl.float32)
    if WEIGHTED:
        weight *= tl.load(row_weights + rows, inside, other=0.0)
    tail = tl.exp(-tl.abs(x))
    losses = tl.where(x < 0, 0.0, x) - x * label + tl.log(1 + tail)
    tl.atomic_add(loss, factor * tl.sum(losses * weight, 0), sem="relaxed")
    gradient = (tl.where(x < 0, tail, 1.0) / (1 + tail) - label) * weight * factor
    if SCALED:
        gradient *= tl.load(loss_scale)
    tl.store(logit_gradients + rows, gradient, inside)
    correct = tl.where((x > 0).to(tl.float32) == label, weight, 0.0)
    tl.atomic_add(accuracy_counts, tl.sum(correct, 0).to(tl.float64), sem="relaxed")
    tl.atomic_add(accuracy_counts + 1, tl.sum(weight, 0).to(tl.float64), sem="relaxed")
