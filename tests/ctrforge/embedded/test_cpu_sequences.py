"""The CPU backend's kernels for sequences, attention and activations, at sizes that fill several vectors."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ctrforge import graph as g
from ctrforge import models
from ctrforge.data.schema import Slot
from ctrforge.engines.embedded.cpu.buffers import Buffer
from ctrforge.engines.embedded.cpu.pointwise import Pointwise
from ctrforge.engines.embedded.cpu.program import Program
from ctrforge.engines.embedded.cpu.threads import ThreadTuner
from ctrforge.engines.embedded.forward import forward
from ctrforge.graph.declare import declare
from ctrforge.graph.layers import attention, elementwise, embedded_only
from ctrforge.graph.tensor import apply
from ctrforge.optimizer import Optimizer
from tests.support.helpers import as_batch, make_network, make_schema, random_table

SLOTS = Slot("item", 40), Slot("user", 5), Slot("history", 40, True, 18, ids_of="item")
HISTORY = replace(make_schema(dense=1), sparse=(SLOTS,))


def attention_forms(x):
    """Both releases' forms on one input, and attention of a tensor to itself without projections."""
    vectors = g.embedding(x.select("item", "history").sparse, 36, combiner=None) * 20
    length = g.lengths(x.select("history").sparse) + 1
    masks = apply(attention.SequenceMask(19, 19), length * 0 + 19, length)
    query, key = g.linear(vectors, 36), g.linear(vectors, 36)
    scores, values = apply(attention.MultiHeadAttention(2, transpose_b=True), query, key, vectors)
    (weights,) = apply(elementwise.Softmax(0.5), scores, *masks)
    (chained,) = apply(attention.MultiHeadAttention(2), weights, values)
    plain = g.attention(vectors[:, 2:11], vectors, vectors, heads=4)
    whole = g.attention(query[:, :1], key, vectors, heads=3, length=length)
    return g.linear(g.flatten(g.reduce_mean(g.concat(chained, plain, whole, axis=1), 1)), 1)


def random_matrices(x, seed):
    """Any of these layers on any earlier tensor, so that many read transposed or overlapping views."""
    random = np.random.default_rng(seed)
    tensors = [g.embedding(x.select("history").sparse, 17, combiner=None) * 10]

    def axis():
        return int(random.integers(1, 3))

    layers = [
        g.transpose,
        lambda a: a[:, int(random.integers(a.shape[0])) :],
        lambda a: a @ g.transpose(a) / a.shape[-1],
        lambda a: g.transpose(g.linear(a, int(random.choice([1, 9, 20])))) @ a / a.shape[0],
        lambda a: a @ g.transpose(a[:, :1]),
        lambda a: g.softmax(a, axis=axis()),
        lambda a: g.layer_norm(a, eps=0.1),
        lambda a: a * g.reduce_mean(a, axis()) * g.tanh(a),
        lambda a: a - g.reduce_max(a, axis()) + g.parameter(*a.shape),
    ]
    for _ in range(8):
        tensors.append(layers[random.integers(len(layers))](tensors[random.integers(len(tensors))]))
    return g.linear(g.concat(*map(g.flatten, tensors)), 1)


MODELS = {
    "din": (models.din, HISTORY, {"dim": 20}),
    "din, wide": (models.din, HISTORY, {"dim": 40, "attention_hidden": (150, 9)}),
    "bst": (models.bst, HISTORY, {"dim": 24, "heads": 3, "dropout": 0.2}),
    "mmoe": (models.mmoe, make_schema(labels=("clicked", "bought")), {}),
    "attention": (attention_forms, HISTORY, {}),
    **{f"random {seed}": (random_matrices, HISTORY, {"seed": seed}) for seed in range(8)},
}


def trained(name, tuned, rows=70):
    """Returns the dense weights after two steps, followed by the scores of other rows."""
    function, schema, settings = MODELS[name]
    declared = declare(function, schema, **settings)
    network = make_network(declared, tuned, Optimizer("sgd"))
    *batches, unseen = (as_batch(random_table(schema, rows, seed), declared.schema) for seed in range(3))
    for batch in batches:
        network.train(batch, 0.05)
    return np.r_[network.state.dense[0].numpy(), network.scores(unseen).ravel()]


@pytest.mark.parametrize("name", MODELS)
def test_kernels_alone_equal_the_reference_path(name, fresh_memory_is_nan, monkeypatch):
    monkeypatch.delattr(Program, "add_python_call")
    np.testing.assert_allclose(trained(name, True), trained(name, False), atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", ["din", "bst"])
def test_the_number_of_threads_changes_no_bit(name, monkeypatch):
    monkeypatch.setattr(ThreadTuner, "record", lambda tuner, seconds: None)
    results = set()
    for threads in (1, 3, 16):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.add(trained(name, True, 150).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    "layer",
    [
        *(elementwise.ReLU(), elementwise.Sigmoid(), elementwise.ELU(0.5), embedded_only.ScaleShift(-2, 0)),
        *(embedded_only.Tanh(), embedded_only.GELU(), embedded_only.Softplus(), embedded_only.Exp()),
        *(embedded_only.Log(), *map(embedded_only.Power, (2, -1, 0, 1, 3, -0.5))),
    ],
    ids=repr,
)
def test_activations_and_their_slopes_equal_float64_at_any_size(layer):
    sizes = np.r_[np.geomspace(1e-12, 88, 700), 90, 1e3, 1e9]
    x = torch.tensor(np.r_[0, sizes, -sizes, np.nan], dtype=torch.float32)
    source, output = Buffer.new(1, len(x), True), Buffer.new(1, len(x), True)
    source.value[:], output.gradient[:] = x, 1
    program, operation = Program(1, 1, training=True), Pointwise(layer, source, output)
    operation.forward(program)
    operation.backward(program)
    program.finish()
    program.run()

    exact = x.double().requires_grad_()
    (expected,) = forward(layer, [exact])
    (slopes,) = torch.autograd.grad(expected.sum(), exact)
    # In GELU's tail, the exponential magnifies the rounding of its argument.
    tolerance = 1e-8 if isinstance(layer, embedded_only.GELU) else 1e-37
    np.testing.assert_allclose(output.value[0], expected.detach().float(), rtol=2e-6, atol=tolerance)
    np.testing.assert_allclose(source.gradient[0, :-1], slopes[:-1].float(), rtol=2e-6, atol=5e-7)
