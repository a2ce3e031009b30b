"""Chooses the format version of a saved model: the lowest whose readers score the model correctly."""

from ctrforge.data.schema import Schema
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers import attention, elementwise, embedded_only, losses, routing
from ctrforge.graph.layers.base import Layer

_LAYERS_OF_VERSION_2 = (
    attention.MatrixMultiply,
    attention.MultiHeadAttention,
    attention.SequenceMask,
    elementwise.PReLU_Dice,
    embedded_only.EmbeddedOnly,
    losses.EntireSpaceLoss,
    routing.FusedReshapeConcatGeneral,
)


def version_needed(graph: Graph, schema: Schema) -> int:
    """The version for a model's manifest. A release that knows only earlier versions refuses the model."""
    in_version_2 = [
        any(map(_needs_version_2, graph.nodes)),
        any(not table.layer.trainable for table in graph.tables),
        any(slot.ids_of or slot.position is not None for slot in schema.slots),
        # A reader of version 1 gives each slot keys of its own.
        schema.slot_sizes != [[slot.size for slot in group] for group in schema.sparse],
        schema.lengths,
        schema.regression_labels,
    ]
    return 2 if any(in_version_2) else 1


def _needs_version_2(node: Node[Layer]) -> bool:
    layer = node.layer
    return (
        isinstance(layer, _LAYERS_OF_VERSION_2)
        or (isinstance(layer, elementwise.Softmax) and len(node.bottoms) == 2)
        or (isinstance(layer, losses.Loss) and layer.loss_weight != 1)
        or bool(node.weights_of or node.output)
    )
