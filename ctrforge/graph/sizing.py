"""How many rows an embedding table can need, and what they take in memory."""

import math
from dataclasses import dataclass

from ctrforge.data.schema import Schema
from ctrforge.graph.graph import Graph
from ctrforge.optimizer import Optimizer

MEGABYTE = 2**20


@dataclass(frozen=True)
class TableSize:
    declared_rows: int
    row_bytes: int  # with the optimizer's state
    limit_mb: float | None = None

    @property
    def workspace_mb(self) -> int:
        """Enough for every declared key, unless the user's limit is lower."""
        needed = math.ceil(self.declared_rows * self.row_bytes / MEGABYTE)
        return needed if self.limit_mb is None else min(needed, math.ceil(self.limit_mb))

    @property
    def capacity(self) -> int:
        return self.workspace_mb * MEGABYTE // self.row_bytes


def table_sizes(
    graph: Graph, schema: Schema, optimizer: Optimizer, limit_mb: float | None = None
) -> list[TableSize]:
    return [
        TableSize(sum(s.size for s in slots), 4 * table.layer.width * (1 + optimizer.state_count), limit_mb)
        for table, slots in zip(graph.tables, schema.sparse, strict=True)
    ]
