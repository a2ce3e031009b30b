"""Standardises the labels of a regression, so that training doesn't depend on their units."""

from dataclasses import replace

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.errors import DataError
from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.losses import SquaredErrorLoss
from ctrforge.metrics.moments import Moments

_ROWS_AT_ONCE = 1 << 18


def with_scaled_targets(graph: Graph, schema: Schema, data: Dataset, log: bool) -> Graph:
    """Returns the graph with each squared error standardising its label by the data's mean and deviation.

    With `log`, log(1 + label) is standardised. The columns of the labels that are quantities are read once.
    """
    quantities = schema.labels_of("regression")
    moments = [Moments() for _ in quantities]
    for batch in Reader(data, Schema(quantities, (), (), task="regression")).once(_ROWS_AT_ONCE):
        for name, total, values in zip(quantities, moments, batch.labels.T.astype(np.float64), strict=True):
            if log and (values <= -1).any():
                raise DataError(
                    f"{data.source}, column {name!r}: --log_target is undefined for {np.nanmin(values):g}. "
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
    """Returns the graph with each squared error given its `(log, mean, standard deviation)`."""
    errors = [(node.name, node.layer) for node in graph.losses if isinstance(node.layer, SquaredErrorLoss)]
    scaled = {
        name: replace(layer, log=log, centre=centre, spread=spread)
        for (name, layer), (log, centre, spread) in zip(errors, scales, strict=False)
    }
    nodes = [replace(node, layer=scaled.get(node.name, node.layer)) for node in graph.nodes]
    return Graph(graph.data, [*graph.tables, *nodes])
