"""Rewrites a graph into one that has the same scores and weight files, and that HugeCTR runs correctly.

HugeCTR gets the rewritten graph, and the model folder keeps the declared one.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.layers.attention import MatrixMultiply, MultiHeadAttention
from ctrforge.graph.layers.base import Layer, Shape
from ctrforge.graph.layers.crossing import Interaction
from ctrforge.graph.layers.elementwise import Dropout, ReduceMean, ReduceSum, Softmax
from ctrforge.graph.layers.losses import Loss
from ctrforge.graph.layers.routing import Concat, FusedReshapeConcatGeneral, Reshape, Scale, Slice


def pruned(graph: Graph) -> Graph:
    """The graph without the layers, and the outputs of Slices, that neither a loss nor any weights need.

    HugeCTR writes a tensor's gradient over its values, so it would take an unread tensor's values for one.
    """
    read: set[str] = set()
    nodes: list[Node[Layer]] = []
    for node in reversed(graph.nodes):
        if read.isdisjoint(node.tops) and not isinstance(node.layer, Loss) and not graph.weights(node):
            continue
        if isinstance(node.layer, Slice):
            kept = {top: span for top, span in zip(node.tops, node.layer.ranges, strict=True) if top in read}
            node = Node(Slice(tuple(kept.values())), node.bottoms, tuple(kept))
        read.update(node.bottoms)
        nodes.append(replace(node, output=None))
    return Graph(graph.data, [*graph.tables, *reversed(nodes)])


def learned_tensors(graph: Graph) -> set[str]:
    """The names of the tensors whose gradient reaches a table or a dense weight."""
    learned = {table.name for table in graph.tables}
    for node in graph.nodes:
        if graph.weights(node) or (node.layer.has_gradient and not learned.isdisjoint(node.bottoms)):
            learned.update(node.tops)
    return learned


def rewritten(graph: Graph, has_whole_attention: bool = False) -> Graph:
    """The pruned graph, in which other layers replace those that HugeCTR would get wrong.

    `has_whole_attention` is true for the releases after 23.08, where one layer does all of attention.
    """
    graph = pruned(graph)
    learned, writer = learned_tensors(graph), _Writer(graph)
    # All Concats of three axes keep their inputs' sizes in one array on the GPU, and the last one's stay.
    concats_clash = len({_part_sizes(graph, node) for node in graph.nodes} - {None}) > 1
    for node in graph.nodes:
        match node.layer:
            case Concat() if concats_clash and _part_sizes(graph, node):
                writer.concat_as_matrices(node, node.layer.axis)
            case Dropout() if len(graph.shapes[node.name]) == 3:
                writer.dropout_as_matrix(node)
            case Scale() if node.name in learned and node.layer.factor > 1:
                writer.scale_by_copies(node, node.layer)
            case MultiHeadAttention() if len(node.bottoms) > 2 and len(node.tops) == 1:
                writer.attention(node, node.layer.num_attention_heads, has_whole_attention)
            case _:
                writer.add(node)
    return Graph(graph.data, [*graph.tables, *writer.nodes])


def _part_sizes(graph: Graph, node: Node[Layer]) -> tuple[int, ...] | None:
    """The inputs' sizes along the axis of a Concat of three axes, or None for any other node."""
    if isinstance(node.layer, Concat) and len(graph.shapes[node.name]) == 3:
        return tuple(shape[node.layer.axis] for shape in graph.input_shapes(node))
    return None


def _needs_declared_axes(layer: Layer) -> bool:
    """Whether `Model.add` reads the third axis of the shape that it has noted for the layer's inputs."""
    if isinstance(layer, ReduceSum | ReduceMean):
        return layer.axis == 2
    return isinstance(layer, MultiHeadAttention | MatrixMultiply | FusedReshapeConcatGeneral | Interaction)


class _Writer:
    """Collects the nodes of a rewritten graph, and names the tensors that it adds."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node[Layer]] = []
        self._shapes: dict[str, Shape] = dict(graph.shapes)
        self._names = (name for n in itertools.count(1) if (name := f"step{n}") not in graph.shapes)
        # `Model.add` notes two axes for each output of a Slice, and passes that mistake on to later layers.
        self._misdeclared: set[str] = set()

    def add(self, node: Node[Layer]) -> None:
        """Adds a node, after a Reshape of each input whose axes HugeCTR needs and has lost track of."""
        if _needs_declared_axes(node.layer):
            bottoms = [
                self._reshaped(name, self._shapes[name][1:])
                if name in self._misdeclared and len(self._shapes[name]) == 3
                else name
                for name in node.bottoms
            ]
            node = replace(node, bottoms=tuple(bottoms))
        inherits = not isinstance(node.layer, Reshape) and not self._misdeclared.isdisjoint(node.bottoms)
        if inherits or isinstance(node.layer, Slice):
            self._misdeclared.update(top for top in node.tops if len(self._shapes[top]) > 2)
        self.nodes.append(node)

    def _apply(self, layer: Layer, bottoms: Sequence[str], top: str | None = None) -> tuple[str, ...]:
        shapes = layer.output_shapes(*(self._shapes[name] for name in bottoms))
        tops = (top,) if top else tuple(itertools.islice(self._names, len(shapes)))
        self._shapes.update(zip(tops, shapes, strict=True))
        self.add(Node(layer, tuple(bottoms), tops))
        return tops

    def _reshaped(self, name: str, row: Shape, top: str | None = None) -> str:
        return self._apply(Reshape(row[-1], row[0] if len(row) == 2 else 0), [name], top)[0]

    def _finish(self, name: str, node: Node[Layer]) -> None:
        """Gives a tensor the shape and the name of the output of the node that is being replaced."""
        self._reshaped(name, self._shapes[node.name][1:], node.name)

    def concat_as_matrices(self, node: Node[Layer], axis: int) -> None:
        parts = [self._reshaped(name, (math.prod(self._shapes[name][axis:]),)) for name in node.bottoms]
        self._finish(self._apply(Concat(), parts)[0], node)

    def dropout_as_matrix(self, node: Node[Layer]) -> None:
        """HugeCTR's Dropout takes the first two sizes of its input for all of it."""
        matrix = self._reshaped(node.bottoms[0], (math.prod(self._shapes[node.name][1:]),))
        self._finish(self._apply(node.layer, [matrix])[0], node)

    def scale_by_copies(self, node: Node[Layer], layer: Scale) -> None:
        """HugeCTR's Scale passes back only the gradient of the first copy, and a Slice adds up them all."""
        source = node.bottoms[0] if layer.axis else self._reshaped(node.bottoms[0], (1,))
        copies = self._apply(Slice(((0, self._shapes[source][1]),) * layer.factor), [source])
        self._finish(self._apply(Concat(), copies)[0], node)

    def attention(self, node: Node[Layer], heads: int, is_whole: bool) -> None:
        """Release 23.08 computes the scores, their softmax and the weighted sums in three layers."""
        if is_whole:
            return self.add(node)
        scores, values = self._apply(MultiHeadAttention(heads, transpose_b=True), node.bottoms[:3])
        (weights,) = self._apply(Softmax(1.0), [scores, *node.bottoms[3:]])
        self._apply(MultiHeadAttention(heads), [weights, values], node.name)
