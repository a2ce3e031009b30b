"""The model DSL: the graphs that it declares, their JSON and summary, and its errors."""

import inspect
import json
import re
from dataclasses import replace

import numpy as np
import pytest

from ctrforge import GraphError, models
from ctrforge import graph as g
from ctrforge.graph.declare import declare
from ctrforge.graph.graph import Graph, Node
from ctrforge.graph.hugectr_json import graph_from_json, graph_to_json
from ctrforge.graph.layers.dense import InnerProduct
from ctrforge.graph.sizing import table_sizes
from ctrforge.graph.summary import summarize
from ctrforge.models import deepfm, dlrm
from ctrforge.optimizer import Optimizer
from tests.support.graphs import CASES, declared_case
from tests.support.helpers import make_schema

CRITEO = make_schema([100] * 26, dense=13)


def as_json(declared):
    sizes = table_sizes(declared.graph, declared.schema, Optimizer())
    return json.loads(graph_to_json(declared.graph, [Optimizer()] * len(sizes), sizes))


def with_numbered_tensors(layers):
    """Returns the layers with each tensor's name replaced by a number, in the order of first use."""
    numbers = {"label": 0, "dense": 1, "data1": 2}
    for layer in layers[1:]:
        for key in ("bottom", "top"):
            names = [layer[key]] if isinstance(layer[key], str) else layer[key]
            layer[key] = [numbers.setdefault(name, len(numbers)) for name in names]
        layer.pop("name", None)
        if layer["type"] == "Concat":
            layer.setdefault("axis", 1)
        if details := layer.get("sparse_embedding_hparam"):
            layer["sparse_embedding_hparam"] = details["embedding_vec_size"], details["combiner"]
    return layers[1:]


def test_deepfm_is_layer_for_layer_what_hugectr_wrote(shared):
    theirs = json.loads((shared / "reference/hugectr-graphs/deepfm_graph_to_json.json").read_text())["layers"]
    ours = as_json(declare(deepfm, CRITEO))["layers"]
    assert with_numbered_tensors(ours) == with_numbered_tensors(theirs)
    theirs[0]["sparse"][0]["nnz_per_slot"] = [1] * 26
    assert ours[0] == theirs[0]


def test_dlrm_is_layer_for_layer_hugectrs(shared):
    theirs = json.loads((shared / "reference/hugectr-graphs/dlrm_1gpu.json").read_text())["layers"]
    ours = as_json(declare(dlrm, CRITEO, dim=128, bottom=(512, 256), top=(1024, 1024, 512, 256)))["layers"]
    del ours[1]["optimizer"]
    assert with_numbered_tensors(ours) == with_numbered_tensors(theirs)


def test_deepfms_dense_file_has_hugectrs_size():
    assert 4 * declare(deepfm, CRITEO).graph.dense_parameter_count == 1_910_976


def in_float32(node):
    rounded = {name: float(np.float32(v)) for name, v in vars(node.layer).items() if isinstance(v, float)}
    return replace(node, layer=replace(node.layer, **rounded))


@pytest.mark.parametrize("name", CASES)
def test_json_round_trip_and_one_reader_per_tensor(name):
    declared, _ = declared_case(name, 0.5)
    loaded = graph_from_json(as_json(declared))
    graph = declared.graph
    assert (loaded.data, loaded.tables, loaded.nodes) == (
        graph.data,
        graph.tables,
        [*map(in_float32, graph.nodes)],
    )
    assert max(len(node.tops) for node in graph.nodes) <= 5
    read = [bottom for node in graph.nodes for bottom in node.bottoms]
    assert len(read) == len(set(read))


def test_a_chain_of_sums_is_one_add_and_unused_layers_are_left_out():
    def model(x):
        g.linear(g.embedding(x.sparse, 4), 3)
        return sum(g.linear(x.dense, 1) for _ in range(3))

    declared = declare(model, make_schema())
    kinds = [node.layer.type for node in declared.graph.nodes]
    assert kinds == ["Slice", *["InnerProduct"] * 3, "Add", "BinaryCrossEntropyLoss"]
    assert declared.graph.tables == []
    assert declared.schema.slots == ()


def test_each_table_gets_keys_of_its_own():
    declared, _ = declared_case("two tables", 0)
    assert [[slot.name for slot in group] for group in declared.schema.sparse] == [
        ["c0", "c1", "c2"],
        ["c2", "c1"],
    ]
    assert declared.schema.offsets == [[0, 7, 57], [60, 63]]


def vectors(x, dim=4):
    return g.embedding(x.sparse, dim)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: g.reshape(vectors(x), 5), r"Reshape: \[batch, 3, 4\] has 12 values .* rows of 5"),
        (lambda x: g.concat(vectors(x), x.dense), r"Concat: \[batch, 3, 4\] and \[batch, 2\]"),
        (lambda x: x.dense + g.linear(x.dense, 5), r"Add: .*\[batch, 2\] and \[batch, 5\]"),
        (lambda x: g.interaction(x.dense, vectors(x)), r"Interaction: .*\[batch, 2\] and \[batch, 3, 4\]"),
        (lambda x: g.fm_order2(g.flatten(vectors(x)), 5), "FmOrder2: .* 12 is not a multiple .* 5"),
        (lambda x: g.fm_order2(vectors(x), 4), "FmOrder2: .*flatten it first"),
        (lambda x: g.split(vectors(x), [2, 1]), "Slice: .* add up to 3, but the input's width is 4"),
        (lambda x: g.reduce_sum(x.dense, 0), "ReduceSum: .* no axis 0"),
        (lambda x: g.dropout(x.dense, 1.0), "Dropout: .* below 1, not 1.0"),
        (lambda x: g.linear(x.dense, 0), "InnerProduct: .* at least 1, not 0"),
        (lambda x: g.linear(x.dense, 2.5), "InnerProduct: .* whole number"),
        (lambda x: g.linear(x.dense, 1, weight_init="he"), "InnerProduct: there is no initializer 'he'"),
        (lambda x: g.linear(x.sparse, 1), r"InnerProduct: .*embedding\(x.sparse"),
        (lambda x: g.embedding(x.dense, 4), "embedding: it takes categorical columns"),
        (lambda x: vectors(x, 1025), "at most 1024"),
        (lambda x: x.dense * "2", "ElementwiseMultiply: it takes tensors, but got str"),
        (lambda x: x.select("c11"), "no feature 'c11' .* Did you mean c1"),
        (lambda x: g.linear(x.select("c0").dense, 1), "InnerProduct: its input has no columns"),
    ],
)
def test_a_mistake_raises_where_it_is_written(mistake, message):
    def model(x):
        with pytest.raises(GraphError, match=message):
            mistake(x)
        return g.linear(x.dense, 1)

    declare(model, make_schema())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.dense, r"one logit an example, \[batch, 1\], but this one ends in \[batch, 2\]"),
        (lambda x: None, "must return its logit tensor"),
        (lambda x: {"click": g.linear(x.dense, 1)}, "predicts 'click', but the data's labels are label"),
        (lambda x: g.reduce_sum(x.dense), "no weights"),
    ],
)
def test_a_wrong_result_is_refused(model, message):
    with pytest.raises(GraphError, match=message):
        declare(model, make_schema())


@pytest.mark.parametrize(("bottom", "message"), [("dense", "has no columns"), ("loss", "reads the loss")])
def test_a_script_cant_compute_on_a_loss_or_on_nothing(bottom, message):
    graph = declare(deepfm, make_schema(dense=0)).graph
    name = {"dense": graph.data.dense, "loss": graph.losses[0].name}[bottom]
    with pytest.raises(GraphError, match=message):
        Graph(graph.data, [*graph.tables, *graph.nodes, Node(InnerProduct(1), (name,), ("more",))])


def test_summary_shows_shapes_parameters_and_memory():
    declared = declare(deepfm, make_schema([1_000_000] * 26, dense=13))
    text = summarize(
        declared.graph, table_sizes(declared.graph, declared.schema, Optimizer()), Optimizer(), 2048
    )
    assert ["fc1", "InnerProduct", "[batch,", "400]", "156,400"] in [
        line.split() for line in text.splitlines()
    ]
    assert "477,744 parameters" in text
    assert "132 bytes for each key seen, with optimizer state; at most 26,000,000 keys, 3.2 GiB" in text


def test_the_types_that_the_dsl_returns_are_exported():
    def model(x):
        assert isinstance(x.sparse, g.Categorical)
        loss = g.binary_cross_entropy(g.linear(x.dense, 1))
        assert isinstance(loss, g.Objective)
        return loss

    declare(model, make_schema())


@pytest.mark.parametrize("module", [g, models])
def test_help_lists_the_arguments_of_each_function_that_has_several(module):
    for function in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
        parameters = list(inspect.signature(function).parameters)
        listed = re.findall(r"^    (\w+): ", inspect.getdoc(function), re.MULTILINE)
        assert listed == (parameters if len(parameters) > 1 else []), function.__name__
