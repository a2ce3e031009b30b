"""Finds the layers and the columns that some of a model's outputs depend on, such as one tower's."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctrforge.data.schema import Schema
from ctrforge.errors import ModelError, SettingsError, listing, suggestion
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers.base import Layer
from ctrforge.graph.layers.elementwise import PReLU_Dice
from ctrforge.graph.layers.embedded_only import Parameter
from ctrforge.store.weights import Weights
from inference.scoring.routing import only_routes, route

# The output that every model has, with one column for each label.
SCORE = "score"


def output_widths(graph: Graph) -> dict[str, int]:
    """The number of values that each of a model's outputs has for a row. The score comes first."""
    named = {name: graph.shapes[tensor][1] for name, tensor in graph.outputs.items()}
    return {SCORE: graph.data.label_width, **named}


def checked_outputs(names: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """The names without repeats. Raises SettingsError unless they are one or more of the `known` outputs."""
    remedy = f"Choose from {listing(known)}."
    if len(known) == 1:
        remedy = f"It has only {SCORE!r}. A model function names further ones with `output`."
    if not names:
        raise SettingsError("no output is asked for.", remedy)
    for name in names:
        if name not in known:
            near = suggestion(str(name)[:60], known)
            raise SettingsError(f"the model has no output {name!r:.60}.{near}", remedy)
    return tuple(dict.fromkeys(names))


def layer_across_rows(graph: Graph) -> str | None:
    """If a row's score depends on the other rows of its batch, a sentence that names the layer at fault."""
    for node in graph.nodes:
        if isinstance(node.layer, PReLU_Dice):
            return (
                f"the model's layer {node.name!r} is a PReLU_Dice, which makes a row's score depend on the "
                "rows that are scored with it."
            )
    return None


def check_scores_rows_alone(graph: Graph) -> None:
    """Refuses a graph whose score for a request would depend on the other requests."""
    if cause := layer_across_rows(graph):
        raise ModelError(cause, "Score files with `predict`, or train the model with another activation.")


@dataclass(frozen=True)
class Subgraph:
    """The part of a graph that computes some outputs."""

    graph: Graph
    # For each output, the tensors whose columns it has.
    results: dict[str, list[str]]
    nodes: list[Node[Layer]]
    # The features whose values can change the outputs. With the score, these are all of the model's.
    columns: frozenset[str]

    @classmethod
    def of(cls, graph: Graph, schema: Schema, outputs: Sequence[str] = (SCORE,)) -> "Subgraph":
        """Raises SettingsError if the graph lacks one of the outputs."""
        tensors = {name: [tensor] for name, tensor in graph.outputs.items()}
        tensors = {SCORE: [loss.name for loss in graph.losses], **tensors}
        results = {name: tensors[name] for name in checked_outputs(outputs, list(tensors))}
        ends = [tensor for own in results.values() for tensor in own]
        needed = set(ends)
        for node in reversed(graph.nodes):
            if needed.intersection(node.tops):
                needed.update(node.bottoms)
        nodes = [node for node in graph.nodes if needed.intersection(node.tops)]
        columns = frozenset() if SCORE in results else _columns_behind(graph, schema, nodes, ends)
        # An output of parameters alone still needs some input, which tells the number of rows.
        return cls(graph, results, nodes, columns or frozenset([*schema.dense, *schema.categorical]))

    @property
    def widths(self) -> dict[str, int]:
        widths = output_widths(self.graph)
        return {name: widths[name] for name in self.results}

    def reads(self, tensor: str) -> bool:
        return any(tensor in node.bottoms for node in self.nodes)

    def arrays(self, weights: Weights) -> dict[str, list[np.ndarray]]:
        """Each node's weights. Those of a BatchNorm end with its running mean and variance."""
        arrays = self.graph.by_layer(weights.dense)
        for node, statistics in zip(self.graph.batch_norms, weights.statistics, strict=True):
            arrays[node.name].extend(statistics)
        return arrays


def split_outputs(values: np.ndarray, widths: dict[str, int]) -> dict[str, np.ndarray]:
    """Divides a matrix that has several outputs side by side."""
    ends = itertools.accumulate(widths.values())
    return {name: values[:, end - widths[name] : end] for name, end in zip(widths, ends, strict=True)}


def _columns_behind(
    graph: Graph, schema: Schema, nodes: Sequence[Node[Layer]], tensors: Sequence[str]
) -> frozenset[str]:
    """The columns that the tensors depend on.

    One table may serve both towers, so each value is followed through the layers that only move values.
    """
    # Each value of a tensor is represented by the number of the set of columns that it depends on.
    sets: list[frozenset[str]] = []

    def number(columns: frozenset[str]) -> int:
        sets.append(columns)
        return len(sets) - 1

    def of_columns(names: Sequence[str]) -> np.ndarray:
        return np.array([[number(frozenset([name])) for name in names]], np.int64)

    def union(names: Sequence[str]) -> frozenset[str]:
        return frozenset().union(*(sets[n] for name in names for n in np.unique(numbers[name])))

    numbers = {graph.data.dense: of_columns([*schema.dense, *schema.lengths])}
    for table, slots in zip(graph.tables, schema.sparse, strict=True):
        by_slot = of_columns([slot.name for slot in slots])
        numbers[table.name] = np.broadcast_to(by_slot[:, :, None], graph.shapes[table.name])
    for node in nodes:
        if only_routes(node.layer):
            routed = route(node.layer, [numbers[name] for name in node.bottoms])
            numbers.update(zip(node.tops, routed, strict=True))
        else:
            own = number(union(() if isinstance(node.layer, Parameter) else node.bottoms))
            numbers.update({name: np.broadcast_to(own, graph.shapes[name]) for name in node.tops})
    return union(tensors)
