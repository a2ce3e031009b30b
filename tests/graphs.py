"""Graphs that between them use every layer, and every rewrite of the tuned path, at odd shapes."""

from functools import partial

from ctrforge.graph import (
    concat,
    dropout,
    embedding,
    flatten,
    fm_order2,
    interaction,
    linear,
    mlp,
    reduce_sum,
    relu,
    reshape,
    split,
    weight_multiply,
)
from ctrforge.graph.declare import declare
from ctrforge.models import deepfm, dlrm
from tests.helpers import make_schema


def two_tables(x, rate):
    wide = reduce_sum(flatten(embedding(x.sparse, 1)))
    chosen = x.select("c2", "c1", "d2", "d0")
    pooled = flatten(embedding(chosen.sparse, 3, combiner="mean", init="cardinality"))
    return wide + mlp(concat(pooled, chosen.dense), [5, 1], dropout=rate)


def residual(x, rate):
    hidden = linear(concat(flatten(embedding(x.sparse, 2)), dropout(x.dense, rate)), 5)
    for _ in range(2):
        hidden = hidden + relu(hidden) * dropout(linear(hidden, 5), rate) - hidden * hidden
    return linear(hidden, 1)


def three_axes(x, rate):
    vectors = embedding(x.sparse, 5)
    left, _, right = split(vectors, [2, 1, 2])
    mixed = dropout(relu(linear(concat(left, right, left, axis=1), 3)), rate)
    stacked = concat(reduce_sum(mixed, axis=1), reshape(weight_multiply(linear(x.dense, 2), 3), 2, 3), axis=1)
    crossed = interaction(linear(x.dense, 6), concat(stacked, stacked))
    by_slot = linear(reshape(vectors, 5), 2)
    return linear(concat(crossed, flatten(by_slot), flatten(fm_order2(by_slot, 1))), 1)


def two_labels(x, rate):
    shared = mlp(concat(flatten(embedding(x.sparse, 3)), x.dense), [7], dropout=rate, activate_last=True)
    first, second = split(linear(shared, 2), [1, 1])
    return {"bought": first + linear(shared, 1), "clicked": second}


def weightless(x, rate):
    return reduce_sum(flatten(dropout(embedding(x.sparse, 1), rate)))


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
    "weightless": (weightless, make_schema()),
}


def declared_case(name, rate):
    """The declaration, and the schema of the data that it was declared on."""
    function, schema = CASES[name]
    return declare(function, schema, rate=rate), schema
