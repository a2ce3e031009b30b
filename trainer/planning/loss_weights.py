"""Gives the labels the weights of --loss_weights."""

from collections.abc import Mapping
from dataclasses import replace

from ctrforge.data.schema import Schema
from ctrforge.errors import SettingsError, listing, suggestion
from ctrforge.graph.graph import Graph


def with_loss_weights(graph: Graph, schema: Schema, weights: Mapping[str, float]) -> Graph:
    """Returns the graph with `weights` in place of those that its losses have for the same labels.

    They replace and don't multiply, so that a daily warm start with the same flag keeps the same weights.
    """
    if not weights:
        return graph
    if len(schema.labels) == 1:
        raise SettingsError(
            f"--loss_weights weighs labels against each other, but the model "
            f"predicts only {schema.labels[0]!r}.",
            "Leave it out.",
        )
    for name in weights:
        if name not in schema.labels:
            raise SettingsError(
                f"--loss_weights: there is no label {name!r} among {listing(schema.labels)}."
                f"{suggestion(name, schema.labels)}"
            )
    labels = iter(schema.labels)
    layers = {
        node.name: node.layer.with_label_weights(
            [weights.get(next(labels), own) for own in node.layer.label_weights]
        )
        for node in graph.losses
    }
    if not any(weight for layer in layers.values() for weight in layer.label_weights):
        raise SettingsError("--loss_weights are all 0, so nothing would be learned.", "Raise one of them.")
    nodes = [replace(node, layer=layers.get(node.name, node.layer)) for node in graph.nodes]
    return Graph(graph.data, [*graph.tables, *nodes])


def describe_loss_weights(graph: Graph, schema: Schema) -> str:
    """A line for the log with each label's weight, spelled as --loss_weights takes it."""
    weights = (weight for node in graph.losses for weight in node.layer.label_weights)
    pairs = zip(schema.labels, weights, strict=True)
    return "loss weights: " + " ".join(f"{label}={weight:.3g}" for label, weight in pairs)
