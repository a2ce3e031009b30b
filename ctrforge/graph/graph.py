"""A model as HugeCTR sees it: a list of layers that are joined by the names of their tensors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Generic, TypeVar

from ctrforge.data.schema import Schema
from ctrforge.errors import DataError, GraphError
from ctrforge.graph.layers.base import Layer, Shape, Weight, checked_shapes
from ctrforge.graph.layers.dense import BatchNorm
from ctrforge.graph.layers.embedding import Embedding
from ctrforge.graph.layers.losses import Loss
from ctrforge.graph.layers.routing import Slice

# HugeCTR's limit on the readers of one tensor.
MAX_BRANCHES = 5
L = TypeVar("L", bound=Layer, covariant=True)
# A numpy array or a PyTorch tensor.
A = TypeVar("A", bound=Any)


@dataclass(frozen=True)
class SparseInput:
    """The categorical input of one embedding table: a group of slots, one for each column."""

    name: str
    max_keys: tuple[int, ...]  # the most keys that one example can have, for each slot

    @classmethod
    def of(cls, name: str, nnz_per_slot: int | Sequence[int], slot_count: int) -> "SparseInput":
        """Builds the input from HugeCTR's arguments, where `nnz_per_slot` may be one number for all slots."""
        max_keys = tuple(nnz_per_slot) if isinstance(nnz_per_slot, Sequence) else (nnz_per_slot,) * slot_count
        if len(max_keys) != slot_count:
            raise GraphError(f"{name} has {slot_count} slots, but nnz_per_slot has {len(max_keys)} entries.")
        return cls(name, max_keys)


@dataclass(frozen=True)
class DataLayer:
    """A graph's input tensors: the labels, the continuous columns and the sparse inputs.

    `labels` maps each label tensor's name to its width, in the order in which they take the data's label
    columns.
    """

    labels: dict[str, int]
    dense: str
    dense_width: int
    sparse: tuple[SparseInput, ...]

    @property
    def label_width(self) -> int:
        return sum(self.labels.values())

    @property
    def slot_counts(self) -> list[int]:
        return [len(source.max_keys) for source in self.sparse]

    def matches(self, schema: Schema) -> bool:
        """Returns whether the schema has as many columns of each kind as these inputs take."""
        dense_width = len(schema.dense) + len(schema.lengths)
        counts = len(schema.labels), dense_width, [len(group) for group in schema.sparse]
        return counts == (self.label_width, self.dense_width, self.slot_counts)

    def bind_columns(self, schema: Schema, source: str) -> Schema:
        """Returns the schema with its categorical columns assigned to the sparse inputs, in order.

        HugeCTR's reader does the same. `source` names the dataset in the error for a wrong number of columns.
        """
        wanted = self.label_width, self.dense_width, sum(self.slot_counts)
        found = len(schema.labels), len(schema.dense), len(schema.slots)
        if wanted != found:
            counts = "{} label, {} continuous and {} categorical columns".format
            raise DataError(
                f"the model takes {counts(*wanted)}, but {source} has {counts(*found)}. Use data that fits."
            )
        slots = iter(schema.slots)
        return replace(schema, sparse=tuple(tuple(islice(slots, count)) for count in self.slot_counts))

    def with_list_lengths(self, schema: Schema) -> "DataLayer":
        """Returns a copy in which each slot's most keys per example are those of the schema."""
        sparse = tuple(
            SparseInput(source.name, tuple(slot.max_keys for slot in group))
            for source, group in zip(self.sparse, schema.sparse, strict=False)
        )
        return replace(self, sparse=sparse)


@dataclass(frozen=True)
class Node(Generic[L]):
    """One layer in a graph, with the names of its input tensors (`bottoms`) and output tensors (`tops`)."""

    layer: L
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    # The name of an earlier node whose weights this one uses, in place of any of its own.
    weights_of: str | None = None
    # The name under which scoring returns the node's result, which is `[batch, width]`.
    output: str | None = None

    @property
    def name(self) -> str:
        """The node's name, which is that of its first output."""
        return self.tops[0]


class Graph:
    """A model's layers, checked to fit together, with the shape of every tensor in `shapes`.

    `tables` are the embeddings, of which table `i` reads sparse input `i`. `nodes` are the other layers, in
    the order of their weights in the dense file. `losses` are in the order of the labels. `outputs` gives the
    tensor of each named output.
    """

    def __init__(self, data: DataLayer, nodes: list[Node[Layer]]) -> None:
        self.data = data
        self.tables = [Node(n.layer, n.bottoms, n.tops) for n in nodes if isinstance(n.layer, Embedding)]
        self.nodes = [
            replace(node, layer=node.layer.for_outputs(len(node.tops)))
            for node in nodes
            if not isinstance(node.layer, Embedding)
        ]
        self.outputs = {node.output: node.name for node in self.nodes if node.output}
        self.batch_norms = [node for node in self.nodes if isinstance(node.layer, BatchNorm)]
        if [table.bottoms for table in self.tables] != [(source.name,) for source in data.sparse]:
            raise GraphError("each sparse input must feed exactly one embedding, in the same order.")

        self.shapes: dict[str, Shape] = {data.dense: (1, data.dense_width)}
        self.shapes.update({name: (1, width) for name, width in data.labels.items()})
        self.shapes.update({source.name: (1, len(source.max_keys)) for source in data.sparse})
        for node in [*self.tables, *self.nodes]:
            self._add_shapes(node)
        self._check_shared_weights()

        losses = [Node(n.layer, n.bottoms, n.tops) for n in self.nodes if isinstance(n.layer, Loss)]
        read = {name for node in self.nodes for name in node.bottoms}
        read_losses = [loss.name for loss in losses if loss.name in read]
        if read_losses:
            raise GraphError(f"a layer reads the loss {read_losses[0]!r}.", "Let it read that loss's logit.")
        if sorted(loss.bottoms[1] for loss in losses) != sorted(data.labels):
            raise GraphError(f"each label ({', '.join(data.labels)}) must go straight into one loss.")
        self.losses = sorted(losses, key=lambda loss: list(data.labels).index(loss.bottoms[1]))

    def _add_shapes(self, node: Node[Layer]) -> None:
        """Checks a node against the tensors made so far, and records the shapes of its outputs."""
        for name in node.bottoms:
            if name not in self.shapes:
                raise GraphError(f"{node.layer.type} reads {name!r}, which no earlier layer makes.")
            if not self.shapes[name][-1] and not node.layer.only_routes:
                raise GraphError(
                    f"{node.layer.type} reads {name!r}, which has no columns. Leave the layer out."
                )
        try:
            shapes = checked_shapes(node.layer, self.input_shapes(node))
        except GraphError as error:
            raise GraphError(f"layer {', '.join(node.tops)}: {error}") from None
        if len(shapes) != len(node.tops) or any(name in self.shapes for name in node.tops):
            raise GraphError(f"{node.layer.type} needs {len(shapes)} new names, but has {list(node.tops)}.")
        self.shapes.update(zip(node.tops, shapes, strict=True))

    def _check_shared_weights(self) -> None:
        owned: dict[str, list[Shape]] = {}
        for node in self.nodes:
            shapes = [weight.shape for weight in node.layer.weights(*self.input_shapes(node))]
            if node.weights_of is None:
                owned[node.name] = shapes
            elif owned.get(node.weights_of) != shapes:
                raise GraphError(f"layer {node.name}: no earlier layer {node.weights_of!r} has its weights.")

    def input_shapes(self, node: Node[Layer]) -> list[Shape]:
        return [self.shapes[name] for name in node.bottoms]

    def weights(self, node: Node[Layer]) -> list[Weight]:
        """Returns the shape and initializer of each weight that a node has in the dense file."""
        return [] if node.weights_of else node.layer.weights(*self.input_shapes(node))

    def by_layer(self, dense: A) -> dict[str, list[A]]:
        """Splits an array or tensor that is laid out like the dense file into views of each node's weights.

        A node that uses another's weights gets that node's views.
        """
        views: dict[str, list[A]] = {}
        start = 0
        for node in self.nodes:
            views[node.name] = list(views[node.weights_of]) if node.weights_of else []
            for weight in self.weights(node):
                views[node.name].append(dense[start : start + weight.count].reshape(weight.shape))
                start += weight.count
        return views

    @property
    def logits(self) -> list[str]:
        """The name of the tensor that each loss reads as the model's output."""
        return [loss.bottoms[0] for loss in self.losses]

    @property
    def dense_parameter_count(self) -> int:
        return sum(weight.count for node in self.nodes for weight in self.weights(node))

    def with_explicit_reuse(self) -> "Graph":
        """Returns the graph with a Slice that copies each tensor that has several readers, once for each.

        HugeCTR's inference refuses a tensor with two readers.
        """
        uses = Counter(name for node in self.nodes for name in node.bottoms)
        copies: dict[str, list[str]] = {}
        nodes: list[Node[Layer]] = list(self.tables)
        for node in self.nodes:
            for name in node.bottoms:
                if name not in copies:
                    copies[name] = [name]
                    if uses[name] > 1:
                        copies[name] = [f"{name}_slice{n}" for n in range(uses[name])]
                    nodes += _branches(name, copies[name], self.shapes[name][-1])
            nodes.append(replace(node, bottoms=tuple(copies[name].pop(0) for name in node.bottoms)))
        return Graph(self.data, nodes)


def _branches(name: str, copies: list[str], width: int) -> list[Node[Layer]]:
    """Returns the Slice nodes that copy a tensor to these names, chained if one Slice can't make so many."""
    if len(copies) < 2:
        return []
    if len(copies) <= MAX_BRANCHES:
        return [Node(Slice(((0, width),) * len(copies)), (name,), tuple(copies))]
    first = copies[: MAX_BRANCHES - 1]
    rest = copies[MAX_BRANCHES - 1 :]
    next_input = f"{name}_more"
    return [*_branches(name, [*first, next_input], width), *_branches(next_input, rest, width)]
