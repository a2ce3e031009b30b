"""Runs a model function and turns the tensors that it returns into a graph."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ctrforge.data.schema import Schema
from ctrforge.errors import GraphError
from ctrforge.graph.connecting import connect
from ctrforge.graph.graph import DataLayer, Graph, Node, SparseInput
from ctrforge.graph.inputs import Inputs
from ctrforge.graph.layers.base import Layer
from ctrforge.graph.layers.elementwise import Add
from ctrforge.graph.model_result import objectives_of
from ctrforge.graph.objectives import Objective
from ctrforge.graph.tensor import LayerCall, Tensor, apply
from ctrforge.graph.tracing import tracing

ModelFunction = Callable[
    ..., Tensor | Mapping[str, Tensor] | Objective | Sequence[Objective | Mapping[str, Tensor]]
]


@dataclass(frozen=True)
class Declaration:
    """A model's graph, with the schema of the columns that feed its inputs."""

    graph: Graph
    schema: Schema
    # The `vectors` of the tables that have them, by the table's position.
    vectors: Mapping[int, Any] = field(default_factory=dict)


def declare(model: ModelFunction, schema: Schema, /, **arguments: Any) -> Declaration:
    """Calls a model function with `arguments` on the columns of `schema`, and returns its graph.

    Layers that no loss or named output depends on are left out, and the returned schema has only the labels
    and categorical columns that the model uses.
    """
    continuous = Tensor((1, len(schema.dense)))
    with tracing() as trace:
        objectives = objectives_of(model(Inputs(schema, continuous), **arguments), schema)
    # HugeCTR sorts labels by name, so the names must sort in column order.
    count = len(objectives)
    names = [f"label{n:0{len(str(count))}}" for n in range(1, count + 1)] if count > 1 else ["label"]
    labels: dict[Tensor, str] = {}
    losses: list[Tensor] = []
    for objective, name in zip(objectives, names, strict=True):
        label = Tensor((1, len(objective.labels)))
        labels[label] = name
        losses += apply(objective.layer, objective.logits, label)

    results = [*losses, *trace.outputs.values()]
    used = {tensor for call in _upstream_calls(results, {}) for tensor in call.inputs}
    inputs = connect({tensor: what for tensor, what in trace.pending.items() if tensor in used}, continuous)
    calls = list(dict.fromkeys([*inputs.tables, *_upstream_calls(results, inputs.replacements)]))
    groups = tuple(call.slots for call in inputs.tables)
    sparse = [
        SparseInput(f"data{n}", tuple(slot.max_keys for slot in group))
        for n, group in enumerate(groups, start=1)
    ]
    widths = {name: label.shape[0] for label, name in labels.items()}
    data = DataLayer(widths, "dense", inputs.dense.shape[0], tuple(sparse))
    sources = {inputs.dense: data.dense, **labels}
    nodes = _with_merged_adds(_named_nodes(calls, sources, inputs.replacements, sparse))
    graph = Graph(data, nodes).with_explicit_reuse()
    if not any(table.layer.trainable for table in graph.tables) and not graph.dense_parameter_count:
        raise GraphError("the model has no weights to train.", "Use a trainable embedding or a linear layer.")
    columns = tuple(label for objective in objectives for label in objective.labels)
    return Declaration(
        graph, replace(schema.with_labels(columns), sparse=groups, lengths=inputs.lengths), inputs.vectors
    )


def _upstream_calls(outputs: list[Tensor], replacements: Mapping[Tensor, Tensor]) -> list[LayerCall]:
    """Returns the layer calls that the outputs depend on, in the order in which they were made.

    The calls behind a replacement were made last, and come just before the first call that needs them.
    """

    def earlier(call: LayerCall) -> list[LayerCall]:
        return [made for x in call.inputs if (made := replacements.get(x, x).spec.call)]

    calls: set[LayerCall] = set()
    pending = [tensor.spec.call for tensor in outputs]
    while pending:
        call = pending.pop()
        if call is not None and call not in calls:
            calls.add(call)
            pending += earlier(call)
    ordered: dict[LayerCall, None] = {}

    def place(call: LayerCall) -> None:
        if call not in ordered:
            for needed in earlier(call):
                place(needed)
            ordered[call] = None

    for call in sorted(calls, key=lambda call: call.order):
        place(call)
    return list(ordered)


def _named_nodes(
    calls: list[LayerCall],
    sources: dict[Tensor, str],
    replacements: Mapping[Tensor, Tensor],
    sparse: list[SparseInput],
) -> list[Node[Layer]]:
    """Turns layer calls into nodes, and names each output after its layer's stem, such as `fc2`.

    `sources` gives the names of the model's dense and label tensors.
    """
    counts: Counter[str] = Counter()
    tops: dict[LayerCall, tuple[str, ...]] = {}
    owners: dict[object, str] = {}
    sparse_names = (source.name for source in sparse)

    def name_of(tensor: Tensor) -> str:
        tensor = replacements.get(tensor, tensor)
        if tensor.spec.call is not None:
            return tops[tensor.spec.call][tensor.spec.position]
        if tensor not in sources:
            raise GraphError(
                "the model uses a tensor of another model.", "Make every tensor inside the function."
            )
        return sources[tensor]

    nodes = []
    for call in calls:
        layer = call.layer
        counts[layer.stem] += 1
        name = f"{layer.stem}{counts[layer.stem]}"
        parts = 1 if call.slots else len(layer.output_shapes(*(x.spec.shape for x in call.inputs)))
        tops[call] = (name,) if parts == 1 else tuple(f"{name}_{part}" for part in range(parts))
        bottoms = (next(sparse_names),) if call.slots else tuple(map(name_of, call.inputs))
        owner = owners.setdefault(call.weights, name) if call.weights else name
        nodes.append(Node(layer, bottoms, tops[call], None if owner == name else owner, call.output))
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
