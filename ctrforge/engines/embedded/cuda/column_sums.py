"""Matrices whose columns are copies or sums of other matrices' columns.

One such sum stands for a whole chain of Reshape, Slice and Concat layers, or for its backward pass.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ctrforge.data.batch import offsets_of
from ctrforge.engines.embedded.cuda import dense_kernels as kernels
from ctrforge.engines.embedded.cuda.launching import (
    MANY_WARPS,
    VALUES_PER_PROGRAM,
    launch_on_tiles,
    tile_size,
)
from ctrforge.engines.embedded.memory import to_device


class ColumnSum:
    """Makes a matrix of `width` columns from source matrices that have as many rows.

    Term `i` adds column `columns[i]` of source `sources[i]` to column `targets[i]`. A column without terms is
    zero. `self.sources` lists the distinct sources, in the order in which a call takes their matrices.
    """

    def __init__(
        self, width: int, targets: np.ndarray, sources: np.ndarray, columns: np.ndarray, device: torch.device
    ) -> None:
        order = np.argsort(targets, kind="stable")
        distinct, numbers = np.unique(sources[order], return_inverse=True)
        columns = columns[order]
        self.sources: list[int] = distinct.tolist()
        self._width = width
        self._device = device
        # The first column and the step, if the result is a view of one source.
        self._view: tuple[int, int] | None = None
        steps = set(np.diff(columns).tolist()) or {1}
        if len(distinct) == 1 and np.array_equal(targets[order], np.arange(width)) and steps in ({0}, {1}):
            self._view = int(columns[0]), steps.pop()
            return
        self._used_widths = [int(columns[numbers == number].max()) + 1 for number in range(len(distinct))]
        if len(distinct) > kernels.MOST_SOURCES:  # a call then joins them into one
            columns, numbers = columns + offsets_of(np.array(self._used_widths))[numbers], 0 * numbers
        counts = np.bincount(targets, minlength=width)
        self._starts = to_device(offsets_of(counts).astype(np.int32), device)
        self._terms = to_device((columns * kernels.MOST_SOURCES + numbers).astype(np.int32), device)
        self._terms_at_once = tile_size(len(columns) // max(width, 1), 64)

    def __call__(self, matrices: Sequence[torch.Tensor], rows: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns a view of a source if that is possible, and otherwise a new matrix of type `dtype`."""
        if self._view:
            first, step = self._view
            return matrices[0][:, first : first + (self._width if step else 1)].expand(rows, self._width)
        if not matrices:
            return torch.zeros((rows, self._width), dtype=dtype, device=self._device)
        if len(matrices) > kernels.MOST_SOURCES:
            used = zip(matrices, self._used_widths, strict=True)
            matrices = [torch.cat([matrix[:, :width] for matrix, width in used], 1)]
        matrices = [matrix if matrix.stride(1) == 1 else matrix.contiguous() for matrix in matrices]
        filled = [*matrices, *[matrices[0]] * (kernels.MOST_SOURCES - len(matrices))]
        output = torch.empty((rows, self._width), dtype=dtype, device=self._device)
        cells = VALUES_PER_PROGRAM // self._terms_at_once
        columns = tile_size(self._width, min(cells, 32))
        launch_on_tiles(
            kernels.sum_columns,
            (rows, self._width),
            (cells // columns, columns),
            *(output, self._starts, self._terms, rows),
            *(argument for matrix in filled for argument in (matrix, matrix.stride(0))),
            SOURCES=len(matrices),
            WIDTH=self._width,
            TERMS=self._terms_at_once,
            num_warps=MANY_WARPS,
        )
        return output
