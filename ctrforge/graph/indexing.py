"""Indexing of symbolic tensors, with HugeCTR's Slice, Concat and Reshape wherever a few of those do."""

import math
import numbers
from collections.abc import Sequence

import numpy as np

from ctrforge.errors import GraphError
from ctrforge.graph.layers.embedded_only import Take
from ctrforge.graph.layers.routing import Concat, Slice
from ctrforge.graph.tensor import Tensor, apply, with_shape

# Positions that are scattered over more runs than this are taken by one Take layer.
_MAX_RUNS = 256


def take(x: Tensor, positions: Sequence[int], *, with_spare_output: bool = True) -> Tensor:
    """Returns the given positions of a tensor's last axis.

    NVIDIA's ONNX converter fails on a Slice with one output, so `with_spare_output` gives it an unread one.
    """
    # The start and stop of each run of consecutive positions.
    runs: list[tuple[int, int]] = []
    for position in positions:
        if runs and runs[-1][1] == position:
            runs[-1] = (runs[-1][0], position + 1)
        else:
            runs.append((position, position + 1))
    if runs == [(0, x.shape[-1])]:
        return x
    if not runs:
        return Tensor((*x.spec.shape[:-1], 0))
    if len(runs) > _MAX_RUNS or len(set(positions)) < len(positions):
        return apply(Take(tuple(positions)), x)[0]
    # One Slice serves all the runs, and HugeCTR wants its ranges in ascending order.
    ranges = tuple(sorted(runs))
    if len(runs) == 1 and with_spare_output:
        ((start, stop),) = runs
        ranges = ((start - 1, start), *ranges) if start else (*ranges, (stop, stop + 1))
    parts = dict(zip(ranges, apply(Slice(ranges), x), strict=True))
    return parts[runs[0]] if len(runs) == 1 else apply(Concat(len(x.shape)), *map(parts.get, runs))[0]


def index(x: Tensor, key: object) -> Tensor:
    """Returns `x[key]`, by numpy's rules. A single value of each example is kept as `[batch, 1]`."""
    given = key if isinstance(key, tuple) else (key,)
    entries = tuple(entry.tolist() if isinstance(entry, np.ndarray) else entry for entry in given)
    if not all(map(_is_index, entries)):
        raise GraphError(
            f"indexing: it takes whole numbers, slices, lists of whole numbers, None and ..., not {key!r}."
        )
    # Two examples show whether the key keeps each example's values apart, in its own row.
    width = math.prod(x.shape)
    try:
        chosen = np.arange(2 * width).reshape(2, *x.shape)[entries]
    except (IndexError, TypeError, ValueError) as error:
        raise GraphError(f"indexing: {x!r} can't take {key!r}: {error}.") from None
    keeps_batch = bool(entries) and entries[0] in (slice(None), Ellipsis) and chosen.shape[:1] == (2,)
    if not keeps_batch or not np.array_equal(chosen[0] + width, chosen[1]):
        raise GraphError(
            f"indexing: {key!r} would change the batch axis of {x!r}.", "Begin with a colon, as in x[:, 0]."
        )
    positions = np.atleast_1d(chosen[0])
    if not positions.size:
        return Tensor((x.spec.shape[0], *positions.shape))
    if positions.shape[:-1] == x.shape[:-1]:
        within_rows = positions.reshape(-1, positions.shape[-1]) - np.arange(0, width, x.shape[-1])[:, None]
        stays_in_row = within_rows.min() >= 0 and within_rows.max() < x.shape[-1]
        if stays_in_row and (within_rows == within_rows[0]).all():
            return take(x, within_rows[0].tolist())
    return with_shape(take(with_shape(x, (width,)), positions.reshape(-1).tolist()), positions.shape)


def _is_index(entry: object) -> bool:
    if isinstance(entry, list | tuple | range):
        return all(isinstance(item, numbers.Integral) for item in entry)
    return entry is None or entry is Ellipsis or isinstance(entry, slice | numbers.Integral)
