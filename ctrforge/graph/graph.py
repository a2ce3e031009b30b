"""A checked network of named tensors, as HugeCTR sees it."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from ctrforge.data.schema import Schema
from ctrforge.errors import GraphError
from ctrforge.graph.layers import BinaryCrossEntropyLoss, Embedding, Layer, Shape, Weight, checked_shapes

L = TypeVar("L", bound=Layer, covariant=True)


@dataclass(frozen=True)
class SparseInput:
    name: str
    max_keys: tuple[int, ...]  # for each slot


@dataclass(frozen=True)
class DataLayer:
    """The graph's input tensors. Each label is one column wide."""

    labels: tuple[str, ...]
    dense: str
    dense_width: int
    sparse: tuple[SparseInput, ...]

    def matches(self, schema: Schema) -> bool:
        ours = len(self.labels), self.dense_width, [len(source.max_keys) for source in self.sparse]
        return ours == (len(schema.labels), len(schema.dense), [len(group) for group in schema.sparse])


@dataclass(frozen=True)
class Node(Generic[L]):
    layer: L
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.tops[0]


class Graph:
    """Table `i` reads sparse input `i`. `nodes` are the other layers, in the order of the dense file."""

    def __init__(self, data: DataLayer, nodes: list[Node[Layer]]) -> None:
        self.data = data
        self.tables = [Node(n.layer, n.bottoms, n.tops) for n in nodes if isinstance(n.layer, Embedding)]
        self.nodes = [node for node in nodes if not isinstance(node.layer, Embedding)]
        if [table.bottoms for table in self.tables] != [(source.name,) for source in data.sparse]:
            raise GraphError("each sparse input must feed exactly one embedding, in the same order.")

        self.shapes: dict[str, Shape] = {data.dense: (1, data.dense_width)}
        self.shapes.update(dict.fromkeys(data.labels, (1, 1)))
        self.shapes.update({source.name: (1, len(source.max_keys)) for source in data.sparse})
        for node in [*self.tables, *self.nodes]:
            self._add_shapes(node)

        losses = {n.bottoms[1]: n for n in self.nodes if isinstance(n.layer, BinaryCrossEntropyLoss)}
        if set(losses) != set(data.labels):
            raise GraphError("each label must have a BinaryCrossEntropyLoss.")
        self.losses = [losses[label] for label in data.labels]

    def _add_shapes(self, node: Node[Layer]) -> None:
        for name in node.bottoms:
            if name not in self.shapes:
                raise GraphError(f"{node.layer.type} reads {name!r}, which no earlier layer makes.")
        shapes = checked_shapes(node.layer, self.input_shapes(node))
        if len(shapes) != len(node.tops) or any(name in self.shapes for name in node.tops):
            raise GraphError(f"{node.layer.type} needs {len(shapes)} new names, but has {list(node.tops)}.")
        self.shapes.update(zip(node.tops, shapes, strict=True))

    def input_shapes(self, node: Node[Layer]) -> list[Shape]:
        return [self.shapes[name] for name in node.bottoms]

    def weights(self, node: Node[Layer]) -> list[Weight]:
        return node.layer.weights(*self.input_shapes(node))

    @property
    def logits(self) -> list[str]:
        return [loss.bottoms[0] for loss in self.losses]

    @property
    def dense_parameter_count(self) -> int:
        return sum(weight.count for node in self.nodes for weight in self.weights(node))
