"""Converts a whole model to an ONNX graph from keys and continuous values to scores and named outputs."""

from collections.abc import Sequence
from typing import Any

from ctrforge.data.schema import Schema
from ctrforge.graph.graph import Graph
from ctrforge.store.weights import Weights
from inference.onnx_export.builder import OnnxBuilder
from inference.onnx_export.inputs import GraphInputs, joined
from inference.onnx_export.layers import lower_layer
from inference.onnx_export.tables import lower_lookups
from inference.scoring.subgraph import Subgraph, output_widths

# Some tensors, each with the positions that its entries have on axis 1 of a larger tensor.
_Parts = list[tuple[str, Sequence[int]]]


def lower_model(
    b: OnnxBuilder, graph: Graph, schema: Schema, weights: Weights, outputs: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Adds a model's tables and layers to the builder `b`. Returns each input's entry for export.json.

    With `outputs`, the graph has only those, and only the inputs and layers that they need.
    """
    part = Subgraph.of(graph, schema, outputs or list(output_widths(graph)))
    inputs = GraphInputs(b, schema, part.columns, part.results)
    # The ONNX name of each tensor of the graph. Scoring reads no labels, so they have none.
    values = dict.fromkeys(graph.data.labels, "") | _lower_sources(b, part, schema, weights, inputs)
    arrays = part.arrays(weights)
    for node in part.nodes:
        b.scope = node.name
        bottoms = [values[name] for name in node.bottoms]
        tops = lower_layer(b, node.layer, bottoms, graph.input_shapes(node), arrays[node.name])
        values.update(zip(node.tops, tops, strict=True))
    for name, width in part.widths.items():
        b.scope = name
        b.output(
            name, b.node("Concat", *[values[top] for top in part.results[name]], axis=1), ["batch", width]
        )
    return inputs.entries


def _lower_sources(
    b: OnnxBuilder, part: Subgraph, schema: Schema, weights: Weights, inputs: GraphInputs
) -> dict[str, str]:
    """Adds the dense tensor and the tables' outputs, and returns their ONNX names."""
    graph = part.graph
    dense = graph.data.dense
    sources: dict[str, _Parts] = {}
    if part.reads(dense):
        positions = [position for position, name in enumerate(schema.dense) if name in part.columns]
        continuous = inputs.continuous()
        sources[dense] = [(continuous, positions)] if continuous else []
    tables = zip(graph.tables, weights.tables, schema.sparse, schema.offsets, strict=True)
    for number, (table, rows, slots, offsets) in enumerate(tables):
        b.scope = table.name
        if part.reads(table.name):
            sources[table.name] = lower_lookups(b, inputs, f"keys{number}", table.layer, rows, slots, offsets)
    if dense in sources:
        b.scope = dense
        sources[dense] += [(length, [position]) for position, length in inputs.lengths().items()]
    if not inputs.entries:  # only the lengths of columns that are no lists are read
        inputs.sequence(min(part.columns))

    values = {}
    for name, parts in sources.items():
        b.scope = name
        _, count, *width = graph.shapes[name]
        # What is left is the length of a column that is no list, or has no effect on the outputs.
        is_whole = sum(len(positions) for _, positions in parts) == count
        if count:
            values[name] = joined(b, parts, count, None if is_whole else inputs.filled(1, 1, *width))
        else:
            values[name] = inputs.filled(1, 0)
    return values
