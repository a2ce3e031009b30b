"""Standardises the labels of a regression, so that training doesn't depend on their units."""

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.errors import DataError
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers.base import Layer
from ctrforge.graph.layers.losses import SquaredErrorLoss
from ctrforge.metrics.moments import Moments

_ROWS_AT_ONCE = 1 << 18


def with_scaled_targets(graph: Graph, schema: Schema, data: Dataset, log: bool) -> Graph:
    """Returns the graph with each loss standardising its label by the dataset's mean and deviation.

    With `log`, log(1 + label) is standardised. The label columns are read once.
    """

    moments = [Moments() for _ in schema.labels]
    for batch in Reader(data, Schema(schema.labels, (), (), task="regression")).once(_ROWS_AT_ONCE):
        for name, total, values in zip(
            schema.labels, moments, batch.labels.T.astype(np.float64), strict=True
        ):
            if log and values.min() <= -1:
                raise DataError(
                    f"{data.source}, column {name!r}: --log_target is undefined for {values.min():g}. "
                    "Leave the flag out."
                )
            total.add(Moments.of(np.log1p(values) if log else values))
    # Rounded to float32, in which the model stores them.
    pairs = np.array([(total.mean, total.std) for total in moments], np.float32).tolist()
    return _with_scales(graph, [(log, centre, spread or 1.0) for centre, spread in pairs])


def with_targets_of(graph: Graph, trained: Graph) -> Graph:
    """Returns `graph` with the label scaling of the `trained` graph.

    Trained weights fit only the scales that they were trained with.
    """
    layers = [node.layer for node in trained.losses if isinstance(node.layer, SquaredErrorLoss)]
    return _with_scales(graph, [(layer.log, layer.centre, layer.spread) for layer in layers])


def _with_scales(graph: Graph, scales: list[tuple[bool, float, float]]) -> Graph:
    """Returns the graph with each loss given its `(log, mean, standard deviation)`."""
    scaled: dict[str, Node[Layer]] = {}
    for node, (log, centre, spread) in zip(graph.losses, scales, strict=False):
        layer = SquaredErrorLoss(node.layer.regularizer_type, node.layer.lambda_, log, centre, spread)
        scaled[node.name] = Node(layer, node.bottoms, node.tops)
    return Graph(graph.data, [*graph.tables, *(scaled.get(node.name, node) for node in graph.nodes)])
