"""How many rows an embedding table can need on each GPU, and what they take in memory."""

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
    declared_rows: int
    row_bytes: int  # with the optimizer's state
    workspace_mb: int  # on each GPU
    gpus: int = 1
    # On each GPU, for a table that HugeCTR sizes by its slots instead of its workspace.
    exact_rows: int | None = None

    @property
    def capacity(self) -> int:
        """Rows on each GPU."""
        return self.exact_rows or self.workspace_mb * MEGABYTE // self.row_bytes

    def covering(self, rows: int) -> "TableSize":
        """For a table that was given no size, and grew."""
        return (
            self if self.workspace_mb else replace(self, workspace_mb=1 + rows * self.row_bytes // MEGABYTE)
        )


def usual_width(cardinality: int) -> int:
    """NVTabular's rule for an embedding."""
    return min(512, max(16, round(1.6 * cardinality**0.56)))


def row_bytes(layer: Embedding, optimizer: Optimizer) -> int:
    return 4 * layer.width * (1 + optimizer.state_count)


def rows_on_fullest_gpu(layer: Embedding, slot_sizes: Sequence[int], gpus: int) -> int:
    """HugeCTR puts slot s, or else key k, on GPU s % gpus or k % gpus."""
    if layer.shard_by == "slot":
        return max(sum(slot_sizes[gpu::gpus]) for gpu in range(gpus))
    return math.ceil(sum(slot_sizes) / gpus)


def table_sizes(
    graph: Graph, schema: Schema, optimizer: Optimizer, limit_mb: int | None = None, gpus: int = 1
) -> list[TableSize]:
    """Workspaces with room for every declared key, unless the user's limit is lower."""
    sizes = []
    for table, slots in zip(graph.tables, schema.sparse, strict=True):
        declared, width = [slot.size for slot in slots], row_bytes(table.layer, optimizer)
        needed = math.ceil(rows_on_fullest_gpu(table.layer, declared, gpus) * width / MEGABYTE)
        sizes.append(TableSize(sum(declared), width, min(needed, limit_mb or needed), gpus))
    return sizes
