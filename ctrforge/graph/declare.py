"""Runs a model function and turns the tensors that it returns into a graph."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ctrforge.data.schema import Schema
from ctrforge.errors import GraphError, listing
from ctrforge.graph.graph import DataLayer, Graph, Node, SparseInput
from ctrforge.graph.inputs import Inputs
from ctrforge.graph.layers import Add, BinaryCrossEntropyLoss, Layer, Slice
from ctrforge.graph.tensor import Call, Tensor, apply

ModelFunction = Callable[..., Tensor | Mapping[str, Tensor]]


@dataclass(frozen=True)
class Declaration:
    """A graph, and the columns that feed its inputs."""

    graph: Graph
    schema: Schema


def declare(model: ModelFunction, schema: Schema, /, **arguments: Any) -> Declaration:
    dense = Tensor((1, len(schema.dense)))
    logits = _logits_by_label(model(Inputs(schema, dense), **arguments), schema.labels)
    # HugeCTR sorts labels by name, so the names must sort in column order.
    digits = len(str(len(logits)))
    label_names = [f"label{n:0{digits}}" if len(logits) > 1 else "label" for n in range(1, len(logits) + 1)]
    labels = {Tensor((1, 1)): name for name in label_names}
    losses = [apply(BinaryCrossEntropyLoss(), *pair)[0] for pair in zip(logits.values(), labels, strict=True)]

    calls = _calls_behind(losses)
    groups = tuple(call.slots for call in calls if call.slots)
    sparse = [SparseInput(f"data{n}", tuple(s.max_keys for s in g)) for n, g in enumerate(groups, start=1)]
    data = DataLayer(tuple(label_names), "dense", len(schema.dense), tuple(sparse))
    nodes = _with_merged_adds(_named_nodes(calls, {dense: data.dense, **labels}, sparse))
    graph = _with_explicit_reuse(Graph(data, nodes))
    if not graph.tables and not graph.dense_parameter_count:
        raise GraphError("the model has no weights to train. Use an embedding or a linear layer.")
    return Declaration(graph, replace(schema, labels=tuple(logits), sparse=groups))


def _logits_by_label(result: object, labels: tuple[str, ...]) -> dict[str, Tensor]:
    if isinstance(result, Tensor) and len(labels) == 1:
        return {labels[0]: result}
    if not isinstance(result, Mapping) or not result:
        wanted = "its logit tensor" if len(labels) == 1 else f"a dict of logits by label ({listing(labels)})"
        raise GraphError(f"the model function must return {wanted}, but returned {result!r}.")
    for label in result:
        if label not in labels:
            raise GraphError(f"the model predicts {label!r}, but the data's labels are {listing(labels)}.")
    return {label: result[label] for label in labels if label in result}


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


def _with_explicit_reuse(graph: Graph) -> Graph:
    """HugeCTR's inference refuses a tensor with two readers, so each gets a full-width Slice of its own."""
    uses = Counter(name for node in graph.nodes for name in node.bottoms)
    handed_out: dict[str, int] = defaultdict(int)
    nodes: list[Node[Layer]] = list(graph.tables)
    for node in graph.nodes:
        bottoms = []
        for name in node.bottoms:
            copies = tuple(f"{name}_slice{n}" for n in range(uses[name])) if uses[name] > 1 else (name,)
            if len(copies) > 1 and not handed_out[name]:
                nodes.append(Node(Slice(((0, graph.shapes[name][-1]),) * len(copies)), (name,), copies))
            bottoms.append(copies[handed_out[name]])
            handed_out[name] += 1
        nodes.append(replace(node, bottoms=tuple(bottoms)))
    return Graph(graph.data, nodes)
