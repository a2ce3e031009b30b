"""Makes the weights of a corrected or calibrated model fit to be trained further."""

import math
from dataclasses import replace

from ctrforge.graph.graph import Graph
from ctrforge.graph.layers.dense import MLP, InnerProduct
from ctrforge.graph.layers.elementwise import Add
from ctrforge.log import log
from ctrforge.store.calibration import without_calibration
from ctrforge.store.model import Model, SavedModel
from ctrforge.store.weights import Weights


def trained_network(model: Model, weights: Weights, negative_rate: float) -> tuple[Graph, Weights]:
    """A saved model's graph and weights without its calibration, to train on data with `negative_rate`.

    If the model learned at another rate, its output's bias is moved to the click rate of the new data.
    """
    graph = without_calibration(model.graph)
    dense = weights.dense[: graph.dense_parameter_count].copy()
    manifest = model.folder.manifest if isinstance(model, SavedModel) else {}
    earlier_rate = manifest.get("negative_rate", 1)
    if earlier_rate != negative_rate:
        position = _output_bias(graph, graph.logits[0]) if len(graph.logits) == 1 else None
        if position is None:
            log.warning(
                f"the model in {model.root} learned at --negative_rate {earlier_rate:g}, and the data has "
                f"{negative_rate:g}. Its output has no bias to adjust, so the first steps must "
                "learn the change."
            )
        else:
            dense[position] += math.log(earlier_rate / negative_rate)
    return graph, replace(weights, dense=dense)


def _output_bias(graph: Graph, tensor: str) -> int | None:
    """The position among the dense weights of a bias that is added straight to the tensor's last column."""
    if sum(node.bottoms.count(tensor) for node in graph.nodes) > 1:  # the bias would reach other layers too
        return None
    end = 0
    for node in graph.nodes:
        end += sum(weight.count for weight in graph.weights(node))
        if node.name != tensor:
            continue
        match node.layer:
            case InnerProduct() | MLP(activations=(*_, "Non"), biases=(*_, True)):
                return end - 1
            case Add():
                positions = (_output_bias(graph, name) for name in node.bottoms)
                return next((position for position in positions if position is not None), None)
    return None
