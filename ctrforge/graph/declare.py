"""Runs a model function and turns the tensors that it returns into a graph."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ctrforge.data.schema import Schema
from ctrforge.errors import GraphError, listing
from ctrforge.graph.graph import DataLayer, Graph, Node, SparseInput
from ctrforge.graph.inputs import Inputs
from ctrforge.graph.layers.base import Layer
from ctrforge.graph.layers.elementwise import Add
from ctrforge.graph.layers.losses import MultiCrossEntropyLoss, SquaredErrorLoss
from ctrforge.graph.layers.routing import Slice
from ctrforge.graph.objectives import Objective, binary_cross_entropy, squared_error
from ctrforge.graph.tensor import Call, Tensor, apply

ModelFunction = Callable[..., Tensor | Mapping[str, Tensor] | Objective | Sequence[Objective]]


@dataclass(frozen=True)
class Declaration:
    """A graph, and the columns that feed its inputs."""

    graph: Graph
    schema: Schema


def declare(model: ModelFunction, schema: Schema, /, **arguments: Any) -> Declaration:
    dense = Tensor((1, len(schema.dense)))
    objectives = _objectives(model(Inputs(schema, dense), **arguments), schema)
    # HugeCTR sorts labels by name, so the names must sort in column order.
    count = len(objectives)
    names = [f"label{n:0{len(str(count))}}" for n in range(1, count + 1)] if count > 1 else ["label"]
    labels = {Tensor((1, len(o._labels))): name for o, name in zip(objectives, names, strict=True)}
    losses = [apply(o._layer, o._logits, label)[0] for o, label in zip(objectives, labels, strict=True)]

    calls = _calls_behind(losses)
    groups = tuple(call.slots for call in calls if call.slots)
    sparse = [SparseInput(f"data{n}", tuple(s.max_keys for s in g)) for n, g in enumerate(groups, start=1)]
    widths = {name: label.shape[0] for label, name in labels.items()}
    data = DataLayer(widths, "dense", len(schema.dense), tuple(sparse))
    nodes = _with_merged_adds(_named_nodes(calls, {dense: data.dense, **labels}, sparse))
    graph = Graph(data, nodes).with_explicit_reuse()
    if not graph.tables and not graph.dense_parameter_count:
        raise GraphError("the model has no weights to train. Use an embedding or a linear layer.")
    columns = tuple(label for objective in objectives for label in objective._labels)
    return Declaration(graph, replace(schema, labels=columns, sparse=groups))


def _objectives(result: object, schema: Schema) -> list[Objective]:
    """Each with its labels named, in the order of the data's columns."""
    labels, is_regression = schema.labels, schema.task == "regression"
    usual = squared_error if is_regression else binary_cross_entropy
    if isinstance(result, Tensor):
        result = usual(result)
    elif isinstance(result, Mapping):
        result = [usual(logit, label) for label, logit in result.items()]
    listed: list[Any] = list(result) if isinstance(result, list | tuple) else [result]
    if not listed or not all(isinstance(item, Objective) for item in listed):
        raise GraphError(
            f"the model function must return its logit tensor or its losses, but returned {result!r}."
        )

    if any(isinstance(objective._layer, SquaredErrorLoss) != is_regression for objective in listed):
        raise GraphError(
            "the labels are quantities, so every loss must be squared_error."
            if is_regression
            else "squared_error needs labels that are quantities. Preprocess or train with --regression."
        )
    objectives = [replace(objective, _labels=objective._labels or labels) for objective in listed]
    named = [label for objective in objectives for label in objective._labels]
    for label in named:
        if label not in labels:
            raise GraphError(f"the model predicts {label!r}, but the data's labels are {listing(labels)}.")
    unnamed = [
        o for o in objectives if len(o._labels) > 1 and not isinstance(o._layer, MultiCrossEntropyLoss)
    ]
    if unnamed or len(set(named)) < len(named):
        raise GraphError(
            f"each of the labels ({listing(labels)}) can have one loss. Return a dict of logits by label."
        )
    return sorted(objectives, key=lambda objective: labels.index(objective._labels[0]))


def _calls_behind(outputs: list[Tensor]) -> list[Call]:
    """The calls that the outputs depend on, in the order of their creation."""
    calls: set[Call] = set()
    pending = list(outputs)
    while pending:
        call = pending.pop()._call
        if call is not None and call not in calls:
            calls.add(call)
            pending += call.inputs
    return sorted(calls, key=lambda call: call.order)


def _named_nodes(
    calls: list[Call], sources: dict[Tensor, str], sparse: list[SparseInput]
) -> list[Node[Layer]]:
    counts: Counter[str] = Counter()
    tops: dict[Call, tuple[str, ...]] = {}
    sparse_names = (source.name for source in sparse)

    def name_of(tensor: Tensor) -> str:
        if tensor._call is not None:
            return tops[tensor._call][tensor._position]
        if tensor not in sources:
            raise GraphError(
                "the model uses a tensor of another model. Make every tensor inside the function."
            )
        return sources[tensor]

    nodes = []
    for call in calls:
        layer = call.layer
        counts[layer.stem] += 1
        name = f"{layer.stem}{counts[layer.stem]}"
        parts = len(layer.ranges) if isinstance(layer, Slice) else 1
        tops[call] = (name,) if parts == 1 else tuple(f"{name}_{part}" for part in range(parts))
        bottoms = (next(sparse_names),) if call.slots else tuple(map(name_of, call.inputs))
        nodes.append(Node(layer, bottoms, tops[call]))
    return nodes


def _with_merged_adds(nodes: list[Node[Layer]]) -> list[Node[Layer]]:
    """Makes `a + b + c` one Add, unless `a + b` is also used elsewhere."""
    uses = Counter(name for node in nodes for name in node.bottoms)
    merged: dict[str, Node[Layer]] = {}
    for node in nodes:
        if isinstance(node.layer, Add):
            bottoms: list[str] = []
            for name in node.bottoms:
                is_partial_sum = uses[name] == 1 and name in merged and isinstance(merged[name].layer, Add)
                bottoms += merged.pop(name).bottoms if is_partial_sum else [name]
            node = replace(node, bottoms=tuple(bottoms))
        merged[node.name] = node
    return list(merged.values())
