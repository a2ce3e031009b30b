"""The DSL's expressions against numpy's, its shared tables and weights, and its examples."""

import runpy
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from ctrforge import GraphError, models
from ctrforge import graph as g
from ctrforge.data.schema import Slot
from ctrforge.engines.embedded.forward import forward
from ctrforge.graph.declare import declare
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import TableRows
from tests.support.graphs import declared_case, with_history
from tests.support.helpers import ROOT, as_batch, make_network, make_schema, random_table

VALUES = np.random.default_rng(0).standard_normal((2, 2, 3, 4), np.float32)


def computed(expression):
    """Returns the value that an expression has for `VALUES`."""
    shapes = []

    def model(x):
        shapes.append(g.output(expression(g.reshape(x.dense, 2, 3, 4)), "result").shape)
        return g.linear(x.dense, 1)

    graph = declare(model, make_schema((), dense=24)).graph
    values = {"dense": torch.from_numpy(VALUES.reshape(2, -1))}
    for node in graph.nodes[:-2]:
        values.update(zip(node.tops, forward(node.layer, [values[n] for n in node.bottoms]), strict=True))
    return values[graph.outputs["result"]].numpy().reshape(2, *shapes[0])


@pytest.mark.parametrize(
    "expression",
    [
        lambda v: 2 * v - 1,
        lambda v: np.float32(0.5) - v / 4,
        lambda v: 3 / (v**2 + 1) ** 0.5,
        lambda v: sum([v, -v[:, :1], v[..., 1:2]]),
        lambda v: v[:, :1] * v[:, :, :1] / v[..., :1],
        lambda v: v[:, -1, 1:],
        lambda v: v[:, ::-1, [2, 0, 2]],
        lambda v: v[:, :, None, 0, 3:0:-2],
        lambda v: v[..., 0],
        lambda v: v[:, 0, :, :3] @ v[:, 1],
        lambda v: v[..., :3] @ v,
        lambda v: v[:, :1, :, :3] @ v,
        lambda v: abs(v[:, :, np.array([2, 0])][..., (1, 3)]),
    ],
)
def test_an_expression_means_what_it_does_in_numpy(expression):
    np.testing.assert_allclose(computed(expression), expression(VALUES), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (lambda v: v[:, 1, 2, 3], VALUES[:, 1, 2, 3:]),
        (lambda v: v + v[:, 0, 0], VALUES + VALUES[:, :1, :1]),
        (lambda v: v[:, 0] @ v[:, 1, 0], np.einsum("bmn,bn->bm", VALUES[:, 0], VALUES[:, 1, 0])),
        (lambda v: v[:, 0, 0] @ v[:, 1, 0], (VALUES[:, 0, 0] * VALUES[:, 1, 0]).sum(1, keepdims=True)),
        (lambda v: v[..., :3] @ v[:, 0], VALUES[..., :3] @ VALUES[:, :1]),
        (lambda v: v[:, 0, 0, :3] @ v, np.einsum("bm,bhmn->bhn", VALUES[:, 0, 0, :3], VALUES)),
        (lambda v: g.maximum(g.log(g.relu(v)), -2), np.log(VALUES.clip(np.exp(-2)))),
        (lambda v: g.transpose(v, 1, 3), VALUES.swapaxes(1, 3)),
        (lambda v: g.transpose(v[:, :1, :, :1], 1, 2), VALUES[:, :1, :, :1].swapaxes(1, 2)),
        (lambda v: g.stack(v[:, 1], v[:, 0]), VALUES[:, ::-1]),
        (lambda v: g.repeat(v[:, 0], 2, axis=1), VALUES[:, 0].repeat(2, axis=1)),
        (lambda v: g.repeat(v, 3), VALUES.repeat(3, axis=3)),
        (lambda v: g.split(v, [1, 2], axis=2)[1], VALUES[:, :, 1:]),
        (lambda v: g.softmax(v, axis=1), np.exp(VALUES) / np.exp(VALUES).sum(1, keepdims=True)),
        (lambda v: g.minimum(0.5, g.maximum(v, -0.5)), VALUES.clip(-0.5, 0.5)),
        (lambda v: g.leaky_relu(v, 0.25), np.where(VALUES > 0, VALUES, VALUES / 4)),
        (g.l2_normalize, VALUES / np.linalg.norm(VALUES, axis=3, keepdims=True)),
    ],
)
def test_a_function_equals_its_formula(expression, expected):
    np.testing.assert_allclose(computed(expression), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("queries", [1, 2, 3])
def test_attention_ignores_the_padding_as_pytorchs_does(queries):
    def attended(v):
        length = g.maximum(g.minimum(v[:, 0, 0, 0] * 100, 2), 1)
        return g.attention(v[:, 0, :queries], v[:, 1], v[:, 0], heads=2, length=length)

    lengths = np.where(VALUES[:, 0, 0, 0] > 0, 2, 1)
    first, second = torch.from_numpy(VALUES).unflatten(3, (2, 2)).transpose(2, 3).unbind(1)
    mask = torch.from_numpy(np.arange(3) < lengths[:, None, None, None])
    expected = torch.nn.functional.scaled_dot_product_attention(first[:, :, :queries], second, first, mask)
    np.testing.assert_allclose(computed(attended), expected.transpose(1, 2).flatten(2), atol=1e-5)


def shared_twice(first, second):
    layer = g.shared(lambda v, widths: g.mlp(v, widths))
    return layer(*first), layer(*second)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda v: v[0], "change the batch axis"),
        (lambda v: v[::-1], "change the batch axis"),
        (lambda v: v[..., 0, 0, 0, 0], "change the batch axis"),
        (lambda v: v[:, 2], r"\[batch, 2, 3, 4\] can't take .* out of bounds"),
        (lambda v: v[:, v], "it takes whole numbers"),
        (lambda v: [*v], "can't be unpacked"),
        (lambda v: v + v[:, :, :2], r"Add: .*\[batch, 2, 3, 4\] and \[batch, 2, 2, 4\]"),
        (lambda v: v @ v, r"MatrixMultiply: .*\[batch, 2, 3, 4\] and \[batch, 2, 3, 4\]"),
        (lambda v: v + g.reshape(v, 4), "first axes differ"),
        (lambda v: g.softmax(v[:, 0, :, :1], 1, mask=v[:, 0, :, 0]), "would enlarge its input"),
        (lambda v: g.reduce_sum(v, (1, 2)), "axis must be one whole number"),
        (lambda v: v / 0, "divisor is 0"),
        (lambda v: v * float("nan"), "finite number"),
        (lambda v: v**v, "exponent must be a number"),
        (lambda v: g.transpose(v, 0, 1), "no axis 0"),
        (lambda v: g.self_attention(v[:, 0], heads=3), "4 is not a multiple of the 3 heads"),
        (lambda v: g.sequence_mask(v[:, 0, 0], 3), r"each length must be \[batch, 1\]"),
        (lambda v: shared_twice((v, [2]), (v[..., :2], [2])), r"\[4, 2\].* is now .*\[2, 2\]"),
        (lambda v: shared_twice((v, [2]), (v, [2, 2])), "first call had no further InnerProduct"),
        (lambda v: shared_twice((v, [2, 2]), (v, [2])), "this call lacks the InnerProduct"),
        (lambda v: g.output(v, "result"), "'result' is taken"),
        (lambda v: g.output(v, "a b"), "is no name"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(GraphError, match=message):
        computed(mistake)


@pytest.mark.parametrize(
    ("lookup", "expected"),
    [
        (lambda past, item: past(None)[:, 0], [0, 1, 100, 1]),
        (lambda past, item: past(None)[:, 2], [0, 0, 10, 10]),
        (lambda past, item: past("sum") - item, [-1, -9, 11, 111]),
        (lambda past, item: past("sum") + past("mean"), [0, 2, 148, 140]),
    ],
)
def test_lookups_share_a_table_and_begin_with_the_latest_item(lookup, expected):
    def model(x):
        table = g.Table(1)
        item = g.embedding(x.select("item").sparse, table)
        result = lookup(lambda how: g.embedding(x.select("history").sparse, table, combiner=how), item)
        return g.flatten(result) / 100

    declared = declare(model, with_history(dense=0))
    network = make_network(declared, False, Optimizer("sgd"))
    network.state.tables[0].load(TableRows(np.array([3, 4, 5]), None, np.float32([[1], [10], [100]])), 0)
    histories = [[], [3], [4, 3, 5], [5, 4, 3, 3]]
    rows = pa.table({"item": [3, 4, 5, 3], "history": histories, "label": [0] * 4})
    scores = network.scores(as_batch(rows, declared.schema))[:, 0]
    np.testing.assert_allclose(100 * np.log(scores / (1 - scores)), expected, atol=1e-3)


def test_a_shared_function_has_its_weights_once():
    def model(x):
        inner = g.shared(lambda v: g.linear(v, 2))
        tower = g.shared(lambda columns: inner(inner(g.flatten(g.embedding(columns.sparse, 2)))))
        tower(x.select("user"))  # left out of the graph, though it made the weights
        return tower(x.select("item")) @ tower(x.select("history"))

    declared = declare(model, with_history())
    assert (declared.graph.dense_parameter_count, declared.schema.slot_sizes) == (6, [[0, 9]])


@pytest.mark.parametrize("name", ["din", "bst"])
def test_a_score_depends_neither_on_other_rows_nor_on_older_items(name):
    declared, schema = declared_case(name, 0.25)
    network, rows = make_network(declared, False), random_table(schema, 20)
    network.train(as_batch(rows, declared.schema), 0.1)
    together = network.scores(as_batch(rows, declared.schema))
    longer = [[8, *items] if len(items) == 3 else items for items in rows["history"].to_pylist()]
    rows = rows.drop_columns("history").append_column("history", pa.array(longer, rows["history"].type))
    alone = [network.scores(as_batch(rows.slice(row, 1), declared.schema)) for row in range(20)]
    np.testing.assert_allclose(np.vstack(alone), together, atol=1e-6)


def test_prelu_has_one_slope_for_each_column_of_several_rows():
    def model(x):
        return g.reduce_sum(g.flatten(g.prelu(g.reshape(x.dense, 2))))

    assert declare(model, make_schema((), dense=6)).graph.dense_parameter_count == 2


@pytest.mark.parametrize("model", [models.din, models.bst])
def test_a_multi_hot_item_with_one_value_scores_as_a_plain_item(model):
    history = Slot("history", 9, True, 3, ids_of="item")
    scores = []
    for slot, items in ((Slot("item", 9), [3, 4]), (Slot("item", 9, True, 2), [[3], [4]])):
        declared = declare(model, replace(make_schema(dense=0), sparse=((slot, history),)))
        batch = as_batch(
            pa.table({"item": items, "history": [[5, 3], [6]], "label": [0, 1]}), declared.schema
        )
        network = make_network(declared, False, Optimizer("sgd"))
        network.train(batch, 0.1)
        scores.append(network.scores(batch))
    np.testing.assert_allclose(*scores, atol=1e-5)


def test_sequence_models_ask_for_a_sequence():
    with pytest.raises(GraphError, match=r"din: the data has no sequence.*--sequence"):
        declare(models.din, make_schema())


@pytest.mark.parametrize(("name", "arguments"), [("autoint", {}), ("two_towers", {"item": ("c1", "d0")})])
def test_the_short_examples_learn_an_interaction(name, arguments):
    file = ROOT / f"examples/{name}.py"
    assert len(file.read_text().splitlines()) < 20
    schema = make_schema((4, 4))
    declared = declare(runpy.run_path(file)[name], schema, **arguments)
    first, second = np.random.default_rng(0).integers(4, size=(2, 128))
    noise = dict.fromkeys(schema.dense, np.zeros(128))
    batch = as_batch(
        pa.table({"c0": first, "c1": second, "label": first == second, **noise}), declared.schema
    )
    network = make_network(declared, False)
    assert [network.train(batch, 0.01) for _ in range(100)][-1] < 0.1
