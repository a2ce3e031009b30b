"""Small models that between them use every layer and every fusion of the CPU backend, at odd shapes.

Each model function takes the dropout rate as `rate`.
"""

from dataclasses import replace
from functools import partial

from ctrforge import graph as g
from ctrforge import models
from ctrforge.data.schema import Slot
from ctrforge.graph import (
    batch_norm,
    binary_cross_entropy,
    concat,
    cross_entropy,
    dropout,
    elu,
    embedding,
    flatten,
    fm_order2,
    fused_mlp,
    interaction,
    layer_norm,
    linear,
    mlp,
    multi_cross_entropy,
    reduce_mean,
    reduce_sum,
    relu,
    repeat,
    reshape,
    sigmoid,
    softmax,
    split,
    squared_error,
    weight_multiply,
)
from ctrforge.graph.declare import declare
from ctrforge.graph.layers import attention, elementwise, routing
from ctrforge.graph.tensor import apply
from ctrforge.models import dcn, dcnv2, deepfm, dlrm, wdl
from tests.support.helpers import make_schema


def two_tables(x, rate):
    """Two tables that share columns, of which one pools by the mean; also a selection of columns."""
    wide = reduce_sum(flatten(embedding(x.sparse, 1)))
    chosen = x.select("c2", "c1", "d2", "d0")
    pooled = flatten(embedding(chosen.sparse, 3, combiner="mean", init="cardinality"))
    return wide + mlp(concat(pooled, chosen.dense), [5, 1], dropout=rate)


def residual(x, rate):
    """Residual blocks, in which one tensor has several readers."""
    hidden = linear(concat(flatten(embedding(x.sparse, 2)), dropout(x.dense, rate)), 5)
    for _ in range(2):
        hidden = hidden + relu(hidden) * dropout(linear(hidden, 5), rate) - hidden * hidden
    return linear(hidden, 1)


def three_axes(x, rate):
    """Layers on tensors with three axes, or with several rows for each example."""
    vectors = embedding(x.sparse, 5)
    left, _, right = split(vectors, [2, 1, 2])
    mixed = dropout(relu(linear(concat(left, right, left, axis=1), 3)), rate)
    stacked = concat(reduce_sum(mixed, axis=1), reshape(weight_multiply(linear(x.dense, 2), 3), 2, 3), axis=1)
    crossed = interaction(linear(x.dense, 6), concat(stacked, stacked))
    by_slot = linear(reshape(vectors, 5), 2)
    return linear(concat(crossed, flatten(by_slot), flatten(fm_order2(by_slot, 1))), 1)


def two_labels(x, rate):
    """Two logits from shared layers, returned in another order than the data's labels."""
    shared = mlp(concat(flatten(embedding(x.sparse, 3)), x.dense), [7], dropout=rate, activate_last=True)
    first, second = split(linear(shared, 2), [1, 1])
    return {"bought": first + linear(shared, 1), "clicked": second}


def normalised(x, rate):
    """LayerNorm, BatchNorm, the rarer activations, fused MLPs and an L2 penalty."""
    vectors = layer_norm(embedding(x.sparse, 3, shard_by="key"), eps=2**-4)
    features = batch_norm(concat(flatten(vectors), x.dense), momentum=0.25, eps=2**-4)
    hidden = elu(linear(dropout(features, rate), 4), 0.5) * sigmoid(
        linear(flatten(reduce_mean(vectors, 1)), 4)
    )
    return binary_cross_entropy(fused_mlp(fused_mlp(hidden, [5, 3], bias=False), [4, 1]), l2=0.125)


def experts(x, rate):
    """A mixture of experts, whose input has more readers than one Slice may serve."""
    features = dropout(concat(flatten(embedding(x.sparse, 2)), x.dense), rate)
    gates = split(softmax(linear(features, 5)), [1] * 5)
    mixed = sum(repeat(gate, 3) * fused_mlp(features, [3], activate_last=True) for gate in gates)
    both = multi_cross_entropy(linear(mixed, 2), ["bought", "clicked"], weights=[0.5, 2], l1=2**-6)
    return [binary_cross_entropy(linear(features, 1), "viewed"), both] if "viewed" in x.labels else both


def two_classes(x, rate):
    """A softmax loss over two logits."""
    return cross_entropy(mlp(concat(flatten(embedding(x.sparse, 2)), x.dense), [4, 2], dropout=rate))


def regression(x, rate):
    """A squared error on the standardised logarithm of the label."""
    value = models.mlp(x, (5, 4), (rate, rate / 2), rate, batch_norm=False, dim=2, widths={"c1": 3})
    loss = squared_error(value)
    return replace(loss, layer=replace(loss.layer, log=True, centre=0.25, spread=0.5))


def weightless(x, rate):
    """A model with a table and no dense weights."""
    return reduce_sum(flatten(dropout(embedding(x.sparse, 1), rate)))


def with_history(dense=1):
    """Returns a schema with a history of up to 3 items, which is not next to its item column."""
    slots = Slot("item", 9), Slot("user", 5), Slot("history", 9, True, 3, ids_of="item")
    return replace(make_schema(dense=dense), sparse=(slots,))


def two_towers(x, rate):
    """One table that is summed, averaged and unpooled; shared weights; named outputs; cross-attention."""
    table, history = g.Table(4), x.select("history").sparse
    item, past = embedding(x.select("item").sparse, table), embedding(history, table, combiner=None)
    pooled = embedding(history, table) + embedding(x.select("history", "user").sparse, table, combiner="mean")
    attended = g.attention(item, past, past, heads=2, length=g.lengths(history))
    mask = g.sequence_mask(g.lengths(history), 3)
    weighted = softmax(past @ g.parameter(4), mask=mask) @ past
    tower = g.shared(lambda v: mlp(v, [5, 3], dropout=rate))
    user = g.output(tower(pooled[:, 0] + pooled[:, -1] + weighted + attended[:, 0]), "user")
    g.output(past, "past")
    return user @ g.output(tower(flatten(item)), "item") + linear(x.dense, 1)


def arithmetic(x, rate):
    """Numbers, broadcasting, indexing, four axes and the activations that HugeCTR lacks."""
    v = dropout(embedding(x.sparse, 4), rate) * 8 + g.parameter(3, 1) - x.dense[:, :1]
    mixed = g.tanh(v) @ g.transpose(g.gelu(v)) / 2 + g.prelu(v[..., [0, 0, 3]]) * g.stop_gradient(v[:, 1, :3])
    halves = reshape(g.silu(v), 3, 2, 2)
    squares = reduce_sum(softmax(halves @ halves, axis=1), axis=2)
    positive = g.log(1 + g.exp(-v)) / (g.softplus(v) + 1) ** 1.5
    limited = g.minimum(g.reduce_max(v, 1), 0.1) + g.maximum(*split(g.l2_normalize(v), [1, 2], axis=1))
    return linear(concat(*map(flatten, [mixed, squares, positive[:, ::-2], 1 - limited])), 1)


def script_layers(x, rate):
    """The layers that only HugeCTR's scripts have, but for PReLU_Dice, whose gradient is not exact."""
    vectors = dropout(embedding(x.sparse, 2), rate), embedding(x.sparse, 4)
    past, last = apply(routing.FusedReshapeConcat(), *vectors)
    (rows,) = apply(routing.FusedReshapeConcatGeneral(), *vectors)
    heads = reshape(linear(rows, 6), 2, 3, 3)
    (scores,) = apply(attention.MultiHeadAttention(transpose_b=True), heads, heads)
    masks = apply(attention.SequenceMask(3, 3), *[g.lengths(x.select("c0").sparse) * 0.5 + 3] * 2)
    (weights,) = apply(elementwise.Softmax(0.5), scores, *masks)
    return linear(concat(flatten(past), last, flatten(weights)), 1)


def small_deepfm(x, rate, dim=3):
    return deepfm(x, dim=dim, hidden=(7, 5), dropout=rate)


def small_dlrm(x, rate):
    return dlrm(x, dim=3, bottom=(5,), top=(7,), dropout=rate)


CASES = {
    "deepfm": (small_deepfm, make_schema()),
    "deepfm, multi-hot": (small_deepfm, make_schema(lists=(0, 1))),
    "deepfm, no dense": (small_deepfm, make_schema(dense=0)),
    "deepfm, no sparse": (small_deepfm, make_schema(sizes=())),
    "deepfm, one column of width one": (partial(small_deepfm, dim=1), make_schema((9,), dense=0)),
    "dlrm": (small_dlrm, make_schema()),
    "dlrm, no dense": (small_dlrm, make_schema(dense=0, lists=(2,))),
    "dlrm, no sparse": (small_dlrm, make_schema(sizes=())),
    "dlrm, one column": (small_dlrm, make_schema((9,), dense=0)),
    "two tables": (two_tables, make_schema(dense=3, lists=(1,))),
    "residual": (residual, make_schema()),
    "three axes": (three_axes, make_schema()),
    "two labels": (two_labels, make_schema(labels=("clicked", "unused", "bought"))),
    "dcn": (lambda x, rate: dcn(x, 2, 3, (5,), rate), make_schema()),
    "dcnv2": (lambda x, rate: dcnv2(x, 2, 2, 3, (5,), rate), make_schema(dense=0)),
    "wdl": (lambda x, rate: wdl(x, 2, (5,), rate), make_schema(lists=(0,))),
    "wdl, own wide columns": (lambda x, rate: wdl(x, 2, (5,), rate, ["c0"]), make_schema()),
    "normalised": (normalised, make_schema()),
    "experts": (experts, make_schema(labels=("viewed", "clicked", "bought"))),
    "experts, one loss": (experts, make_schema(labels=("clicked", "bought"))),
    "two classes": (two_classes, make_schema()),
    "regression": (regression, replace(make_schema(lists=(0,)), task="regression")),
    "neumf": (lambda x, rate: models.neumf(x, 3, (4, 5), rate), make_schema((7, 50), dense=0)),
    "dlrm, own widths": (lambda x, rate: dlrm(x, 3, (5,), (7,), rate, widths={"c1": 2}), make_schema()),
    "logistic, no dense": (lambda x, rate: models.logistic(x), make_schema(dense=0)),
    "finalmlp": (
        lambda x, rate: models.finalmlp(x, 2, (4,), (6,), 2, rate, context1=["c0", "d1"], gate_hidden=(3,)),
        make_schema(),
    ),
    "din": (lambda x, rate: models.din(x, 3, (5,), (4,), rate), with_history()),
    "bst": (lambda x, rate: models.bst(x, 4, 2, 1, (3,), rate), with_history(dense=0)),
    "deepfm, history": (small_deepfm, with_history()),
    "two towers": (two_towers, with_history()),
    "arithmetic": (arithmetic, make_schema()),
    "script layers": (script_layers, make_schema()),
    "weightless": (weightless, make_schema()),
}


def declared_case(name, rate):
    """Returns the declaration of a model in `CASES`, and the schema that it was declared on."""
    function, schema = CASES[name]
    return declare(function, schema, rate=rate), schema
