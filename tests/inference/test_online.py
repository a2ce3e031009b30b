"""The network for small batches against the reference path, and `Predictor` on dicts."""

# ruff: noqa: F811 (the fixtures are imported)
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from ctrforge import models
from ctrforge.data.batch import offsets_of
from ctrforge.engines.embedded.cpu.kernels.gemm import gemm
from ctrforge.engines.embedded.forward import forward
from ctrforge.errors import DataError, SettingsError
from ctrforge.graph import concat, lengths, linear
from ctrforge.graph.declare import declare
from ctrforge.graph.layers import routing
from ctrforge.store.key_index import StoredVectors
from ctrforge.store.weights import ModelFiles, Weights
from inference import Predictor, predict
from inference.scoring import kernels, unseen
from inference.scoring.network import Network
from inference.scoring.routing import route
from preprocess.compiled.workflow import Features
from preprocess.execution.transformation import Transformation
from tests.standins import install  # noqa: F401
from tests.support import derived
from tests.support.graphs import CASES, declared_case
from tests.support.helpers import as_batch, make_network, make_schema, random_table, save_network
from tests.support.scored import ranked, shop, spending, train_on  # noqa: F401

MORE = {
    "wide": (lambda x: models.deepfm(x, 17, (150, 131), batch_norm=True), make_schema(lists=(1,))),
    "esmm": (
        lambda x: models.esmm(x, 2, (3,)),
        replace(make_schema(labels=("click", "buy")), known_after={"buy": "click"}),
    ),
    "two lengths": (
        lambda x: linear(concat(x.dense, lengths(x.sparse)), 1),
        make_schema((7, 9), dense=1, lists=(0, 1)),
    ),
}


def features_of(table, schema, shared=()):
    """A dataset's rows as `Features`. All rows have the very same bag in the `shared` slots."""
    bags, ids = [], []
    for slot in schema.slots:
        lists = [value if slot.is_list else [value] for value in table[slot.name].to_pylist()]
        offsets = len(ids) + offsets_of(np.array(list(map(len, lists))))
        bags.append(
            np.stack([offsets[:-1], offsets[1:]], axis=1)[np.arange(len(table)) * (slot.name not in shared)]
        )
        ids += [each for values in lists for each in values]
    dense = np.array([table[name] for name in schema.dense], np.float32).reshape(-1, len(table)).T.copy()
    by_row = np.array(bags, np.int64).reshape(-1, len(table), 2).transpose(1, 0, 2).copy()
    return Features(dense, by_row, np.array(ids, np.int64))


@pytest.mark.parametrize("name", [*CASES, *MORE])
def test_the_network_agrees_with_the_reference_path_with_and_without_a_context(name, tmp_path):
    model, schema = declared_case(name, 0.5) if name in CASES else (declare(*MORE[name]), MORE[name][1])
    trained, table = make_network(model, tuned=False), random_table(schema, 60)
    for _ in range(3):  # on a few rows, so that the others have keys that training never saw
        trained.train(as_batch(table[:6], model.schema), 0.01)
    weights = Weights.read(
        save_network(trained, model.schema, tmp_path).joinpath, ModelFiles("m"), model.graph
    )
    network = Network(model.graph, model.schema, weights, list(map(StoredVectors, weights.tables)), schema)
    for shared in ([], schema.columns[::2], schema.columns[1::2], schema.columns):
        rows = pa.table({n: table[n].take(np.arange(60) * (n not in shared)) for n in table.column_names})
        expected = trained.scores(as_batch(rows, model.schema))
        assert shared or np.ptp(expected) > 1e-3
        for count in (60, 3, 1):
            found = network.score(features_of(rows[:count], schema, shared), has_context=bool(shared))
            assert found.dtype == np.float32
            assert found == pytest.approx(expected[:count], abs=1e-6, rel=1e-6)


@pytest.mark.parametrize(
    ("layer", "shape"), [(routing.Scale(1, 3), (5, 4)), (routing.Reshape(selected_slots=(2, 0)), (5, 3, 2))]
)
def test_layers_that_only_scripts_make(layer, shape):
    values = np.random.default_rng(0).random(shape)
    assert np.array_equal(route(layer, [values])[0], forward(layer, [torch.from_numpy(values)])[0])


def test_shared_columns_are_multiplied_once_and_a_row_does_not_depend_on_its_batch():
    random = np.random.default_rng(0)
    x = np.maximum(random.normal(size=(40, 203)), 0).astype("f4")
    w, bias = random.normal(size=(203, 150)).astype("f4"), random.normal(size=150).astype("f4")
    x[:, ::2] = x[0, ::2]

    def product(x, has_context):
        out = np.empty((len(x), 150), np.float32)
        return kernels.affine(gemm.compiled.address, x, w, bias, False, has_context, out), out

    for has_context, for_each_row in ((False, 203), (True, 101)):
        assert product(x, has_context) == (for_each_row, pytest.approx(x.astype(float) @ w + bias, abs=1e-4))
    assert np.array_equal(product(x, False)[1][:2], product(x[:2], False)[1])


def scores_by_file(model, rows, folder):
    predict(model_dir=model, data=rows, output=folder / "scores.parquet")
    return pd.read_parquet(folder / "scores.parquet")["score"].to_numpy()


@pytest.fixture(scope="module")
def with_every_operator(tmp_path_factory):
    files = {"train": derived.log(600), "valid": derived.log(100, 1), "workflow": derived.every_operator()}
    return train_on(tmp_path_factory.mktemp("derived"), files, dim=3, hidden=[6]) / "model"


def test_every_form_of_rows_gets_the_scores_of_predict(with_every_operator, tmp_path):
    frame = derived.log(1500, 2)
    expected = pytest.approx(scores_by_file(with_every_operator, frame, tmp_path), abs=1e-6)
    predictor = Predictor(with_every_operator, batch_size=400)
    dicts = frame.to_dict("records")
    for rows in (
        frame,
        dicts,
        tuple(dicts),
        frame.to_dict("list"),
        dict(frame),
        {n: frame[n].to_numpy() for n in frame},
    ):
        assert predictor.score(rows) == expected
    assert np.concatenate([predictor.score(frame[:700]), predictor.score(pa.table(frame[700:]))]) == expected
    first = pytest.approx(predictor.score(frame[:1]), abs=1e-6)
    for row in (dicts[0], frame.iloc[0], {**dicts[0], "seen": dicts[0]["seen"].split("|"), 5: [1, 2, 3]}):
        assert predictor.score(row) == first
    assert predictor.score([]).shape == predictor.score({"user": []}).shape == (0,)

    context = {name: dicts[0][name] for name in ("user", "time", "device", "seen")}
    shared = pytest.approx(predictor.score([row | context for row in dicts[:50]]), abs=1e-6)
    others = frame[:50].drop(columns=list(context))
    for rows in (others, others.to_dict("records"), others.to_dict("list")):
        assert predictor.score(rows, context) == shared


def test_regression_and_ranking(spending, ranked, tmp_path):
    rows = pd.read_csv(spending / "valid.csv")
    expected = scores_by_file(spending / "model", rows, tmp_path)
    assert Predictor(spending / "model").score(rows.to_dict("records")) == pytest.approx(expected, rel=2e-6)
    items = pd.DataFrame({"user": 3, "item": range(70)})
    found = Predictor(ranked / "model").score({"item": range(70)}, context={"user": 3})
    assert found == pytest.approx(scores_by_file(ranked / "model", items, tmp_path), abs=1e-6)


def test_hugectr_scores_dicts_if_it_is_asked_for(shop, install, tmp_path):
    rows = pd.read_csv(shop / "valid.csv")[:40]
    expected = scores_by_file(shop / "model", rows, tmp_path)
    install()
    predictor = Predictor(shop / "model", engine="hugectr")
    assert predictor.score(rows.to_dict("records")) == pytest.approx(expected, abs=1e-5)
    assert "_online" not in vars(predictor)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            ([{"age": 1}, {"age": "old"}],),
            DataError,
            "the given rows, row 2, column 'age': 'old' is not a number",
        ),
        (([{}], {"age": "old"}), DataError, "the context, field 'age'"),
        (([{"age": 1}, [1]],), DataError, "row 2 is list"),
        (({"age": [1, 2], "user": [1]},), DataError, "'age' has a list of 2 values, and 'user' has 1"),
        (({"age": [1, 2], "user": 1},), DataError, "'user' has one value.*`context`"),
        (({"age": 1, "stars": 3e38},), DataError, "row 1: its score is not a number"),
        (("rows.csv",), SettingsError, "For files, use predict"),
        (([], []), SettingsError, "context must be a dict"),
    ],
)
def test_a_mistake_is_named(shop, arguments, error, message):
    with pytest.raises(error, match=message):
        Predictor(shop / "model").score(*arguments)


def test_drift_is_counted_across_calls_and_warned_of_once(shop, capsys, monkeypatch):
    monkeypatch.setattr(unseen, "_ROWS_TO_JUDGE", 200)
    predictor = Predictor(shop / "model")
    capsys.readouterr()
    for user in [*[1] * 1800, *["new"] * 199]:
        predictor.score({"user": user, "age": 30})
    assert not capsys.readouterr().err
    for _ in range(1001):
        predictor.score({"user": "new", "age": 30})
    assert capsys.readouterr().err.count("unseen values than validation had, in user (100%") == 1
    assert predictor.unseen_shares["user"] == 0.4


def test_threads_do_not_wait_for_one_anothers_preprocessing(shop, monkeypatch):
    predictor = Predictor(shop / "model")
    rows = pd.concat([pd.read_csv(shop / "valid.csv")] * 2)
    expected = predictor.score(rows)
    both_inside = threading.Barrier(2)

    def meeting(*arguments, real=Transformation.transform):
        both_inside.wait(60)
        return real(*arguments)

    monkeypatch.setattr(Transformation, "transform", meeting)
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(found, expected) for found in pool.map(predictor.score, [rows, rows]))
        singles = np.concatenate(list(pool.map(predictor.score, rows.to_dict("records"))))
    assert singles == pytest.approx(expected, abs=1e-6)
