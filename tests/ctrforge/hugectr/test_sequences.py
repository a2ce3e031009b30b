"""Sequences, shared tables and named outputs on the HugeCTR engine, and the rewriting that they need."""

# ruff: noqa: F811 (the `install` fixture is imported)
import runpy
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge import EngineError, GraphError, models
from ctrforge import graph as g
from ctrforge.data.schema import Slot
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.hugectr import checks, sources
from ctrforge.engines.hugectr.rewriting import pruned
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.graph.layers import attention, elementwise, routing
from ctrforge.graph.tensor import apply
from ctrforge.store.model import SavedModel
from tests.ctrforge.hugectr.test_engine import scores, train_on_both
from tests.standins import LATEST, install  # noqa: F401
from tests.support.graphs import with_history
from tests.support.helpers import make_dataset, random_table, weight_files
from tests.support.launching import assert_same_weights
from trainer import train

SCHEMA = with_history()


@pytest.fixture(scope="module")
def rows():
    return random_table(SCHEMA, 80)


@pytest.fixture
def settings(rows, tmp_path):
    data = make_dataset(tmp_path / "data", rows, SCHEMA).source
    return {"train_data": data, "valid_data": data, "batch_size": 40, "max_iter": 4, "keep": "last"}


def on_hugectr(settings, folder, **more):
    return train(**settings | more, model_dir=folder, engine="hugectr", gpus=[[0]])


def past_of(x, width=4):
    return g.embedding(x.select("history").sparse, width, combiner=None)


def logit(*tensors):
    return g.linear(g.concat(*map(g.flatten, tensors)), 1)


def test_the_copy_has_a_list_for_each_position_and_the_lengths(tmp_path):
    columns = {"item": [5, 6, 7], "user": [1, 2, 3], "history": [[3, 4, 8], [], [6]], "d0": [0.5] * 3}
    data = make_dataset(tmp_path / "data", pa.table({**columns, "label": [0, 1, 0]}), SCHEMA)
    schema = declare(lambda x: logit(past_of(x), x.dense, g.lengths(x.sparse)), SCHEMA).schema
    copy = pq.read_table(sources.stage(data, schema, tmp_path / "copy").with_name("part_0.parquet"))
    positions = [[[8], [], [6]], [[4], [], []], [[3], [], []]]
    lengths = [[1, 1, 1], [1, 1, 1], [3, 0, 1]]
    assert list(copy.to_pydict().values()) == [*positions, [0.5] * 3, *lengths, [0, 1, 0]]


@pytest.mark.parametrize("model", [models.din, models.bst])
def test_the_defaults_meet_no_objection(model):
    slots = Slot("item", 900), Slot("user", 50), Slot("history", 900, True, 50, ids_of="item")
    graph = declare(model, replace(SCHEMA, sparse=(slots,))).graph
    checks.check_graph(graph)
    warned = {node.layer.type for node in graph.nodes if node.layer.hugectr_caveat(*graph.input_shapes(node))}
    assert warned <= {"ElementwiseMultiply"}


def two_concats(x):
    past = past_of(x)
    return logit(g.concat(past, g.linear(past, 2)), g.concat(past, past, axis=1))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (two_concats, "a later one's sizes"),
        (lambda x: logit(g.dropout(past_of(x), 0.5)), "Dropout takes the first two sizes"),
        (lambda x: logit(g.self_attention(past_of(x))), "needs two 4D or 3D input tensors"),
    ],
)
def test_hugectr_fails_on_these_unless_they_are_rewritten(
    model, message, install, settings, tmp_path, monkeypatch
):
    calls = install()
    on_hugectr(settings, tmp_path / "m", model=model)
    monkeypatch.setattr("ctrforge.engines.hugectr.engine.rewritten", lambda graph, _: pruned(graph))
    with pytest.raises((calls.Aborted, EngineError), match=message):
        on_hugectr(settings, tmp_path / "other", model=model)


def sample_layers(x):
    """The layers of HugeCTR's DIN and BST samples, with attention in the steps of release 23.08."""
    vectors = g.embedding(x.select("history", "item").sparse, 4, combiner=None)
    past, item = apply(routing.FusedReshapeConcat(), vectors, g.linear(vectors, 2))
    (rows,) = apply(routing.FusedReshapeConcatGeneral(), vectors)
    items = g.reshape(g.repeat(g.reshape(item, 1, 6), 3, axis=1), 6)
    (active,) = apply(elementwise.PReLU_Dice(0.2), g.linear(items - past, 2))
    products, values = apply(attention.MultiHeadAttention(2, True), vectors, vectors, g.linear(vectors, 4))
    (weights,) = apply(elementwise.Softmax(1.0), products)
    return logit(active, rows, *apply(attention.MultiHeadAttention(2), weights, values))


@pytest.mark.slow
def test_the_samples_layers_train_alike_on_both_engines(install, settings, tmp_path):
    install()
    train_on_both(tmp_path, {**settings, "model": sample_layers, "optimizer": "sgd", "lr": 0.5}, 1, 2)
    assert_same_weights(tmp_path / "theirs", tmp_path / "ours")
    install(LATEST)
    with pytest.raises(GraphError, match=r"MultiHeadAttention .* ended with release 23\.08"):
        on_hugectr(settings, tmp_path / "later", model=sample_layers)


@pytest.mark.slow
def test_mmoe_trains_alike_on_both_engines(install, settings, tmp_path):
    schema = SCHEMA.with_labels(["clicked", "bought"])
    data = make_dataset(tmp_path / "two", random_table(schema, 80), schema).source
    sizes = {"model": "mmoe", "dim": 2, "experts": 3, "hidden": [4], "tower": [3], "dropout": 0}
    sizes["embedding_dropout"] = 0  # each engine draws its own masks
    install()
    train_on_both(tmp_path, {**settings, **sizes, "train_data": data, "valid_data": data, "lr": 0.01}, 1, 2)
    assert_same_weights(tmp_path / "theirs", tmp_path / "ours")


def test_named_outputs_are_kept_and_tables_of_rows_are_scored(install, settings, rows, tmp_path):
    def model(x):
        user = g.output(g.linear(g.flatten(past_of(x)), 3), "user")
        g.output(g.l2_normalize(user), "unit")  # HugeCTR lacks these layers, but no loss needs them
        return logit(user, g.lengths(x.select("item").sparse), g.lengths(x.select("history").sparse))

    install()
    on_hugectr(settings, tmp_path / "m", model=model)
    saved = SavedModel.find(tmp_path / "m")
    assert list(saved.graph.outputs) == ["user", "unit"]
    scorer = choose_engine(EngineSettings(engine="hugectr"), "score").load(saved)
    found = np.concatenate([part for _, part in scorer.score_tables([rows], "rows", 32)])
    expected = scores(tmp_path / "m", settings["valid_data"], engine="embedded")
    np.testing.assert_allclose(found, expected, atol=1e-6)


def shared_weights(x):
    tower = g.shared(lambda v: g.linear(v, 2))
    return logit(tower(past_of(x)), tower(g.embedding(x.sparse, 4)))


def unread_weights(x):
    past = past_of(x)
    g.output(g.linear(past, 2), "spare")
    return logit(past)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (shared_weights, r"InnerProduct \(fc2\): it shares the weights of fc1"),
        (unread_weights, "no loss depends on fc1"),
        (lambda x: logit(g.tanh(past_of(x))), r"Tanh \(tanh1\): it has no such layer"),
        (
            lambda x: logit(g.sequence_mask(logit(past_of(x)), 3)),
            "SequenceMask .* in place of their gradient",
        ),
        (lambda x: logit(g.attention(g.embedding(x.sparse, 4)[:, :1], *[past_of(x)] * 2)), "as many queries"),
        (lambda x: logit(g.self_attention(g.linear(past_of(x), 1025))), "Attention .* at most 1024"),
    ],
)
def test_what_hugectr_lacks_is_refused_before_any_call(model, message, install, settings, tmp_path):
    calls = install()
    with pytest.raises(GraphError, match=f"{message}.*--engine embedded"):
        on_hugectr(settings, tmp_path / "m", model=model)
    assert calls == []


@pytest.mark.parametrize("model", ["din", "bst"])
@pytest.mark.slow
def test_a_resumed_run_and_a_dry_runs_script_give_the_same_weights(model, install, settings, tmp_path):
    settings |= {"model": model, "dim": 4, "hidden": [3], "optimizer": "adagrad", "snapshot_interval": 2}
    calls = install()
    result = on_hugectr(settings, tmp_path / "whole")
    assert calls.of("DataReaderParams")[0]["slot_size_array"] in ([0, 0, 0, 9, 5], [5, 0, 0, 0, 9])
    on_hugectr(settings, tmp_path / "resumed", max_iter=3)
    calls = install()
    on_hugectr(settings, tmp_path / "resumed")
    assert sum(call["max_iter"] for call in calls.of("fit")) == 2
    assert_same_weights(tmp_path / "resumed", tmp_path / "whole")

    (tmp_path / "script.py").write_text(on_hugectr(settings, tmp_path / "dry", dry_run=True)["script"])
    assert runpy.run_path(str(tmp_path / "script.py"))["auc"] == pytest.approx(result["auc"])
    ours, scripts = weight_files(tmp_path / "whole"), weight_files(tmp_path / "dry")
    for name in (f"{model}_dense_0.model", f"{model}0_sparse_0.model/emb_vector"):
        assert scripts[name] == ours[name]
