"""A text summary of a model's layers, shapes, parameters and memory."""

import math
from collections.abc import Sequence

from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.base import shape_text
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.graph.sizing import TableSize
from ctrforge.optimizer import Optimizer


def bytes_text(count: float) -> str:
    """Formats a number of bytes in a suitable unit, such as "3.2 GiB"."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.3g} {unit}" if count < 100 else f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:,.1f} GiB"


def dense_bytes(graph: Graph, optimizer: Optimizer) -> int:
    """Returns the memory that the dense weights take, with their gradients and optimizer state."""
    return 4 * graph.dense_parameter_count * (1 + optimizer.depth)


def activation_bytes(graph: Graph, batch_size: int) -> int:
    """Returns the memory that the values and gradients of all tensors take for one batch."""
    tops = [top for node in [*graph.tables, *graph.nodes] for top in node.tops]
    return 8 * batch_size * sum(math.prod(graph.shapes[top]) for top in tops)


def layer_table(graph: Graph, sizes: Sequence[TableSize]) -> str:
    """Returns a text table of each layer's name, type, output shape and number of parameters."""
    counts = {t.name: size.declared_rows * t.layer.width for t, size in zip(graph.tables, sizes, strict=True)}
    counts.update({node.name: sum(weight.count for weight in graph.weights(node)) for node in graph.nodes})
    rows = [("layer", "type", "output", "parameters")]
    for node in [*graph.tables, *graph.nodes]:
        kind = "Embedding" if isinstance(node.layer, Embedding) else node.layer.type
        if isinstance(node.layer, Embedding) and not node.layer.trainable:
            kind += " (frozen)"
        shapes = " ".join(shape_text(graph.shapes[top]) for top in node.tops)
        rows.append((node.name, kind, shapes, f"{counts[node.name]:,}" if counts[node.name] else ""))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = [
        f"{name:<{widths[0]}}  {kind:<{widths[1]}}  {shapes:<{widths[2]}}  {count:>{widths[3]}}".rstrip()
        for name, kind, shapes, count in rows
    ]

    return "\n".join(lines)


def summarize(
    graph: Graph,
    sizes: Sequence[TableSize],
    optimizer: Optimizer,
    batch_size: int,
    frozen_tables_have_state: bool = False,
) -> str:
    """Returns the table of layers, and then the memory that the weights, tables and activations need."""
    dense = graph.dense_parameter_count
    lines = [
        layer_table(graph, sizes),
        "",
        f"dense layers: {dense:,} parameters, {bytes_text(dense_bytes(graph, optimizer))} with gradients "
        "and optimizer state",
    ]
    for table, size in zip(graph.tables, sizes, strict=True):
        max_keys = min(size.declared_rows, size.capacity * size.gpus)
        has_state = table.layer.trainable or frozen_tables_have_state
        row_bytes = size.row_bytes if has_state else 4 * table.layer.width
        lines.append(
            f"{table.name}: {row_bytes} bytes for each key seen, {'with' if has_state else 'without'} "
            f"optimizer state; at most {max_keys:,} keys, {bytes_text(max_keys * row_bytes)}"
        )
    lines.append(
        f"activations: at most {bytes_text(activation_bytes(graph, batch_size))} at batch {batch_size}"
    )
    return "\n".join(lines)
