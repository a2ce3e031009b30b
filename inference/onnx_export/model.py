"""Converts a whole model to an ONNX graph from keys and continuous values to scores."""

from typing import Any

import numpy as np

from ctrforge.data.schema import Schema
from ctrforge.graph.graph import Graph
from ctrforge.store.weights import Weights
from inference.onnx_export.builder import OnnxBuilder
from inference.onnx_export.layers import lower_layer
from inference.onnx_export.tables import lower_table

OUTPUT_NAME = "score"


def lower_model(b: OnnxBuilder, graph: Graph, schema: Schema, weights: Weights) -> list[dict[str, Any]]:
    """Adds a model's tables and layers to the builder `b`. Returns each input's entry for export.json."""
    # The ONNX name of each tensor of the graph. Scoring reads no labels, so they have none.
    values = dict.fromkeys(graph.data.labels, "")
    inputs = []
    if any(graph.data.dense in node.bottoms for node in graph.nodes):
        values[graph.data.dense] = b.input("dense", np.float32, ["batch", len(schema.dense)])
        inputs.append(
            {"name": "dense", "kind": "dense", "columns": [{"name": name} for name in schema.dense]}
        )
    tables = zip(graph.tables, weights.tables, schema.sparse, schema.offsets, strict=True)
    for position, (table, rows, slots, offsets) in enumerate(tables):
        b.scope = table.name
        values[table.name], table_inputs = lower_table(
            b, f"keys{position}", table.layer, rows, slots, offsets
        )
        inputs += table_inputs

    statistics = dict(zip((node.name for node in graph.batch_norms), weights.statistics, strict=True))
    start = 0
    for node in graph.nodes:
        b.scope = node.name
        arrays = []
        for weight in graph.weights(node):
            arrays.append(weights.dense[start : start + weight.count].reshape(weight.shape))
            start += weight.count
        bottoms = [values[name] for name in node.bottoms]
        arrays.extend(statistics.get(node.name, ()))
        tops = lower_layer(b, node.layer, bottoms, graph.input_shapes(node), arrays)
        values.update(zip(node.tops, tops, strict=True))

    b.scope = OUTPUT_NAME
    scores = [values[loss.name] for loss in graph.losses]
    b.output(OUTPUT_NAME, b.node("Concat", *scores, axis=1), ["batch", len(schema.labels)])
    return inputs
