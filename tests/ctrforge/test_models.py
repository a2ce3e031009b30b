"""Built-in models against the formulae of their papers."""

import itertools

import numpy as np
import pytest
import torch

from ctrforge import GraphError, models
from ctrforge.graph.declare import declare
from tests.support.helpers import as_batch, make_network, make_schema, random_table

DIM = 3


def randomised(model, schema, **arguments):
    """Returns a batch's logits, its embeddings and its dense columns, and each layer's weights."""
    declared = declare(model, schema, **arguments)
    network = make_network(declared, tuned=False)
    batch = as_batch(random_table(schema, 20), declared.schema)
    network.train(batch, 0.0)  # gives each key a row
    state, random = network.state, torch.Generator().manual_seed(0)
    state.dense[0].uniform_(-0.7, 0.7, generator=random)
    vectors = []
    for table, keys in zip(state.tables, batch.sparse, strict=True):
        table.blocks[:, 0].uniform_(-0.7, 0.7, generator=random)
        vectors.append(
            table.blocks[table.index.find(keys.values), 0].numpy().reshape(20, keys.slot_count, -1)
        )
    layers = {name: [w.numpy() for w in weights] for name, weights in state.by_layer(state.dense[0]).items()}
    scores = network.scores(batch)[:, 0].astype(np.float64)
    return (
        np.log(scores / (1 - scores)),
        vectors,
        batch.dense,
        [weights for weights in layers.values() if weights],
    )


@pytest.mark.parametrize(("sizes", "dense"), [((7, 5), 2), ((7, 5), 0), ((), 2)])
def test_logistic_regression_has_a_bias_whatever_the_columns(sizes, dense):
    logits, vectors, x, [(w, bias)] = randomised(models.logistic, make_schema(sizes, dense))
    expected = bias + sum(table.sum((1, 2)) for table in vectors) + (x @ w[:, 0] if dense else 0)
    np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_a_factorization_machine_adds_the_dot_product_of_each_pair():
    logits, [rows], x, [(dense_factors,), (w, bias)] = randomised(models.fm, make_schema(), dim=DIM)
    fields = np.concatenate([rows[..., :DIM], x[:, :, None] * dense_factors], axis=1).transpose(1, 0, 2)
    pairs = sum((a * b).sum(1) for a, b in itertools.combinations(fields, 2))
    np.testing.assert_allclose(logits, bias + rows[..., DIM].sum(1) + x @ w[:, 0] + pairs, atol=1e-5)


def test_finalmlp_joins_a_gated_and_a_plain_stream_head_by_head():
    shape = {"dim": DIM, "hidden1": [4], "hidden2": [6], "heads": 2, "context1": ["c1"], "gate_hidden": []}
    logits, [rows, context], _, layers = randomised(models.finalmlp, make_schema(dense=0), **shape)
    gate, one, two, *heads, output = (lambda x, w=w, b=b: x @ w + b for w, b in layers)
    fields = rows.reshape(20, -1)
    first = np.maximum(one(fields / (1 + np.exp(-gate(context[:, 0])))), 0)
    second = np.maximum(two(fields), 0)
    parts = zip(heads, np.split(first, 2, axis=1), np.split(second, 2, axis=1), strict=True)
    bilinear = sum((head(a) * b).sum(1) for head, a, b in parts)
    np.testing.assert_allclose(logits, output(first)[:, 0] + bilinear, atol=1e-4)


@pytest.mark.parametrize("arguments", [{"heads": 3}, {"heads": 0}, {"hidden2": ()}], ids=str)
def test_finalmlp_refuses_heads_that_dont_fit(arguments):
    with pytest.raises(GraphError, match="multiple of `heads`"):
        declare(models.finalmlp, make_schema(), **arguments)


@pytest.mark.parametrize("model", [models.deepfm, models.dcn, models.dcnv2, models.finalmlp])
def test_batch_norm_comes_before_each_relu(model):
    types = [node.layer.type for node in declare(model, make_schema(), batch_norm=True).graph.nodes]
    assert {before for before, after in itertools.pairwise(types) if after == "ReLU"} == {"BatchNorm"}
    assert types.count("BatchNorm") == types.count("ReLU")
