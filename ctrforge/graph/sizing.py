"""The number of rows that an embedding table can need on each GPU, and the memory that they take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ctrforge.data.schema import Schema
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.optimizer import Optimizer

MEGABYTE = 2**20


@dataclass(frozen=True)
class TableSize:
    """The number of keys that an embedding table may see, and the memory reserved for it on each GPU."""

    declared_rows: int
    row_bytes: int  # with the optimizer's state
    workspace_mb: int  # on each GPU
    gpus: int = 1
    # The rows on each GPU, if HugeCTR sizes the table by its slots instead of its workspace.
    exact_rows: int | None = None

    @property
    def capacity(self) -> int:
        """The number of rows that fit on each GPU."""
        return self.exact_rows or self.workspace_mb * MEGABYTE // self.row_bytes

    def covering(self, rows: int) -> "TableSize":
        """Returns this size, with a workspace large enough for `rows` if it had no workspace."""
        if self.workspace_mb:
            return self
        return replace(self, workspace_mb=1 + rows * self.row_bytes // MEGABYTE)


def usual_width(cardinality: int) -> int:
    """Returns NVTabular's default embedding width for a column with this many ids."""
    return min(512, max(16, round(1.6 * cardinality**0.56)))


def row_bytes(layer: Embedding, optimizer: Optimizer) -> int:
    """Returns the bytes that one row of a table takes, with its optimizer state."""
    return 4 * layer.width * optimizer.depth


def rows_on_fullest_gpu(layer: Embedding, slot_sizes: Sequence[int], gpus: int) -> int:
    """Returns the largest number of a table's rows that any one GPU can hold after sharding.

    HugeCTR puts slot s on GPU `s % gpus`, or, when it shards by key, key k on GPU `k % gpus`.
    """
    if layer.shard_by == "slot":
        return max(sum(slot_sizes[gpu::gpus]) for gpu in range(gpus))
    return math.ceil(sum(slot_sizes) / gpus)


def table_sizes(
    graph: Graph, schema: Schema, optimizer: Optimizer, limit_mb: int | None = None, gpus: int = 1
) -> list[TableSize]:
    """Returns each table's size, with room for every declared key but no more than `limit_mb` a GPU."""
    sizes = []
    for table, declared in zip(graph.tables, schema.slot_sizes, strict=True):
        bytes_per_row = row_bytes(table.layer, optimizer)
        needed = math.ceil(rows_on_fullest_gpu(table.layer, declared, gpus) * bytes_per_row / MEGABYTE)
        sizes.append(TableSize(sum(declared), bytes_per_row, min(needed, limit_mb or needed), gpus))
    return sizes
