"""What a model function may return, and the heads of the built-in models."""

from dataclasses import replace

import pytest

from ctrforge import models
from ctrforge.errors import GraphError
from ctrforge.graph import (
    binary_cross_entropy,
    concat,
    cross_entropy,
    dropout,
    exp,
    flatten,
    joint_logit,
    linear,
    log,
    maximum,
    minimum,
    multi_cross_entropy,
    reduce_max,
    reduce_mean,
    reduce_sum,
    reshape,
    sigmoid,
    softmax,
    split,
    squared_error,
    tanh,
)
from ctrforge.graph.declare import declare
from tests.support.helpers import make_schema

SCHEMA = make_schema()
LABELS = ("click", "buy", "spend")
MIXED = SCHEMA.with_labels(LABELS, ["spend"])


def of_two_logits(function):
    return lambda x: function(linear(x.dense, 1), linear(x.dense, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: sigmoid(a),
        lambda a, b: sigmoid(a) * sigmoid(b),
        lambda a, b: (sigmoid(a) + sigmoid(b)) / 2,
        lambda a, b: 1 - (1 - sigmoid(a)) * (1 - sigmoid(b)),
        lambda a, b: (sigmoid(a) * sigmoid(b)) ** 0.5,
        lambda a, b: softmax(concat(a, b))[:, 1],
        lambda a, b: dropout(flatten(reshape(sigmoid(a), 1, 1)), 0.1),
        lambda a, b: reduce_mean(concat(sigmoid(a), sigmoid(b))),
        lambda a, b: reduce_sum(softmax(concat(a, b)) * sigmoid(concat(b, a))),
        lambda a, b: split(concat(a, sigmoid(b)), [1, 1])[1],
        lambda a, b: softmax(concat(a, b)) @ sigmoid(concat(b, a)),
        lambda a, b: minimum(maximum(sigmoid(a), 1e-6), 0.99),
        lambda a, b: reduce_max(sigmoid(concat(a, b))),
        lambda a, b: 1 / (1 + exp(-a)),
        lambda a, b: (tanh(a) + 1) / 2,
        lambda a, b: joint_logit(a, sigmoid(b)),
        lambda a, b: cross_entropy(softmax(concat(a, b))),
        lambda a, b: multi_cross_entropy(concat(a, sigmoid(b)), ["label", "other"]),
    ],
)
def test_a_probability_in_place_of_a_logit_is_refused(function):
    with pytest.raises(GraphError, match=r"takes logits, but got a probability.*joint_logit"):
        declare(of_two_logits(function), SCHEMA)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * sigmoid(b),
        lambda a, b: a + sigmoid(b),
        lambda a, b: linear(sigmoid(a), 1),
        lambda a, b: softmax(concat(a, b)) @ concat(b, a),
        lambda a, b: 5 * tanh(a),
        lambda a, b: minimum(maximum(a, -5), 5),
        lambda a, b: 10 * sigmoid(a) - 5,
        lambda a, b: sigmoid(a) - sigmoid(b),
        lambda a, b: log(sigmoid(a)) - log(1 - sigmoid(a)),
        lambda a, b: split(concat(a, sigmoid(b)), [1, 1])[0],
        lambda a, b: reduce_sum(softmax(concat(a, b)) * concat(a, b)),
    ],
)
def test_a_logit_may_be_made_from_probabilities(function):
    assert len(declare(of_two_logits(function), SCHEMA).graph.losses) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: squared_error(a, "click"), "'click' is binary"),
        (lambda a, b: binary_cross_entropy(a, "spend"), "'spend' is a quantity"),
        (lambda a, b: -1 * binary_cross_entropy(a, "click"), "at least 0, not -1"),
        (lambda a, b: binary_cross_entropy(a, "click") * b, "weight must be a number"),
        (lambda a, b: binary_cross_entropy(a, "click") + b, "only another loss"),
        (lambda a, b: 0 * binary_cross_entropy(a, "click"), "nothing would be learned"),
        (lambda a, b: binary_cross_entropy(a, "click") / 0, "divisor must be a number above 0"),
        (lambda a, b: [a, b], "must return its logit tensor or its losses"),
        (lambda a, b: a, "Return a dict of logits by label"),
    ],
)
def test_a_wrong_loss_is_refused(function, message):
    with pytest.raises(GraphError, match=message):
        declare(of_two_logits(function), MIXED)


def test_a_sum_of_losses_can_be_divided():
    def mean(a, b):
        return (binary_cross_entropy(a, "click") + 3 * squared_error(b, "spend")) / 2

    losses = declare(of_two_logits(mean), MIXED).graph.losses
    assert [list(loss.layer.label_weights) for loss in losses] == [[0.5], [1.5]]


def test_a_model_of_some_labels_has_only_their_task():
    for label, task in (("buy", "binary"), ("spend", "regression")):
        schema = declare(lambda x, label=label: {label: linear(x.dense, 1)}, MIXED).schema
        assert (schema.labels, schema.task, schema.regression_labels) == ((label,), task, ())


def columns_for(name):
    if name in ("gmf", "neumf"):
        return make_schema((7, 9), dense=0)
    if name in ("din", "bst"):
        schema = make_schema((7, 7), lists=[1])
        item, history = schema.slots
        return replace(schema, sparse=((item, replace(history, ids_of=item.name)),))
    return SCHEMA


@pytest.mark.parametrize("name", sorted(set(models.__all__) - {"esmm"}))
def test_every_model_has_a_head_for_each_label(name):
    model, schema = getattr(models, name), columns_for(name)
    mixed = declare(model, schema.with_labels(LABELS, ["spend"]))
    assert mixed.schema.labels == LABELS
    assert [node.layer.type for node in mixed.graph.losses] == [
        *["BinaryCrossEntropyLoss"] * 2,
        "SquaredErrorLoss",
    ]
    assert len(set(mixed.graph.logits)) == 3

    one, two = (declare(model, schema.with_labels(LABELS[:count])).graph for count in (1, 2))
    assert [node.layer.type for node in two.losses] == ["MultiCrossEntropyLoss"]  # which HugeCTR trains
    assert one.dense_parameter_count < two.dense_parameter_count


def test_a_built_in_model_can_serve_as_one_labels_tower():
    def separate(x):
        return [binary_cross_entropy(models.dcn(x), "click"), {"buy": models.dcn(x)}]

    graph = declare(separate, SCHEMA.with_labels(LABELS[:2])).graph
    assert graph.dense_parameter_count == 2 * declare(models.dcn, SCHEMA).graph.dense_parameter_count


def test_mmoe_has_only_layers_that_hugectr_trains_correctly():
    graph = declare(models.mmoe, SCHEMA.with_labels(LABELS[:2])).graph
    assert not [node for node in graph.nodes if node.layer.hugectr_objection(*graph.input_shapes(node))]
    assert {
        node.layer.type for node in graph.nodes if node.layer.hugectr_caveat(*graph.input_shapes(node))
    } == {"Softmax"}


def test_esmm_finds_its_two_labels():
    schema = replace(MIXED.with_labels(("buy", "spend", "click")), known_after={"buy": "click"})
    declared = declare(models.esmm, schema)
    assert declared.schema.labels == ("spend", "click", "buy")
    assert declared.graph.losses[1].layer.type == "EntireSpaceLoss"
    with pytest.raises(GraphError, match="conversion is 'spend', but the binary labels are"):
        declare(models.esmm, schema, conversion="spend")
    with pytest.raises(GraphError, match="two different binary labels"):
        declare(models.esmm, SCHEMA)


@pytest.mark.parametrize("quantities", [[], ["spend"]])
def test_mmoe_weighs_rare_labels_up(quantities):
    schema = SCHEMA.with_labels(("click", "buy", "spend", "share"), quantities)
    # The entropies are 1 bit, half a bit, and next to none.
    schema = replace(schema, positive_rates={"click": 0.5, "buy": 0.11, "share": 1e-5})
    for balance, expected in [(True, [1, 2, 1, 10]), (False, [1, 1, 1, 1])]:
        losses = declare(models.mmoe, schema, balance=balance).graph.losses
        assert [weight for node in losses for weight in node.layer.label_weights] == expected
