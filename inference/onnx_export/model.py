"""A whole model as an ONNX graph from keys and continuous values to scores."""

from typing import Any

import numpy as np

from ctrforge.data.schema import Schema
from ctrforge.graph.graph import Graph
from ctrforge.store.weights import Weights
from inference.onnx_export.builder import Builder
from inference.onnx_export.layers import lower
from inference.onnx_export.tables import lower_table

OUTPUT = "score"


def lower_model(b: Builder, graph: Graph, schema: Schema, weights: Weights) -> list[dict[str, Any]]:
    """Returns a description of each input."""
    values, inputs = dict.fromkeys(graph.data.labels, ""), []
    if any(graph.data.dense in node.bottoms for node in graph.nodes):
        values[graph.data.dense] = b.input("dense", np.float32, ["batch", len(schema.dense)])
        inputs.append(
            {"name": "dense", "kind": "dense", "columns": [{"name": name} for name in schema.dense]}
        )
    tables = zip(graph.tables, weights.tables, schema.sparse, schema.offsets, strict=True)
    for position, (table, rows, slots, offsets) in enumerate(tables):
        b.scope = table.name
        values[table.name], own = lower_table(b, f"keys{position}", table.layer, rows, slots, offsets)
        inputs += own

    statistics = dict(zip((node.name for node in graph.batch_norms), weights.statistics, strict=True))
    start = 0
    for node in graph.nodes:
        b.scope, arrays = node.name, []
        for weight in graph.weights(node):
            arrays.append(weights.dense[start : start + weight.count].reshape(weight.shape))
            start += weight.count
        bottoms = [values[name] for name in node.bottoms]
        tops = lower(
            b, node.layer, bottoms, graph.input_shapes(node), [*arrays, *statistics.get(node.name, ())]
        )
        values.update(zip(node.tops, tops, strict=True))

    b.scope, scores = OUTPUT, [values[loss.name] for loss in graph.losses]
    b.output(OUTPUT, b.node("Concat", *scores, axis=1), ["batch", len(schema.labels)])
    return inputs
