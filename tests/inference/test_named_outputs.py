"""Raw rows with histories, and named outputs, through `predict`, `Predictor`, ONNX and the server."""

import asyncio
import json
import os
import runpy
import shutil

import numpy as np
import pandas as pd
import pytest

import preprocess as p
from ctrforge import graph as g
from ctrforge import models
from ctrforge.errors import DataError, ModelError, SettingsError
from ctrforge.graph.declare import declare
from ctrforge.graph.layers.elementwise import PReLU_Dice
from ctrforge.graph.tensor import apply
from ctrforge.store.model_version import version_needed
from inference import Predictor, evaluate, export, predict
from inference.scoring.network import Network
from inference.scoring.subgraph import Subgraph
from inference.serving.app import App
from inference.serving.batching import InService
from inference.serving.metrics import Counters, ModelCounters
from inference.serving.settings import ServeSettings
from inference.serving.versions import ServedModel, Versions
from tests.support.graphs import declared_case, with_history
from tests.support.helpers import ROOT, make_schema
from tests.support.scored import ranking_model, train_on

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

USER, ITEM = ["user", "history", "age"], ["item", "price"]
REFERENCE = {"kernels": "reference"}


def rows(count, seed, items=12):
    """Histories of up to 6 items, of which the workflow keeps 4. `age` has no fill for a missing value."""
    random = np.random.default_rng(seed)
    names = [f"i{number}" for number in range(items)]
    return pd.DataFrame(
        {
            "user": random.integers(9, size=count),
            "history": ["|".join(random.choice(names, size)) for size in random.integers(7, size=count)],
            "age": random.integers(18, 70, count),
            "item": random.choice(names, count),
            "price": random.gamma(2, 1, count).round(2),
            "clicked": random.integers(2, size=count),
        }
    )


def towers(x):
    """Both towers read one table and the one dense tensor."""
    table, history = g.Table(4), x.select("history").sparse
    past = g.output(g.embedding(history, table, combiner=None), "past")
    attended = g.self_attention(past, heads=2, length=g.lengths(history))[:, 0] * g.lengths(history)

    def tower(columns, *more):
        return g.linear(g.concat(g.flatten(g.embedding(columns.sparse, table)), columns.dense, *more), 3)

    user = g.output(tower(x.select("user", "age"), attended), "user")
    return user @ g.output(tower(x.select("item", "price", "maker")), "item")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("towers")
    rows(60, 2, items=14).to_csv(folder / "valid.csv", index=False)
    makers = pd.DataFrame({"item": [f"i{number}" for number in range(14)], "maker": list("abcdefg") * 2})
    joined = "item" >> p.JoinExternal(makers, on="item") >> p.Categorify()
    features = ("user" >> p.Categorify()) + joined + ("history" >> p.SequenceOf("item", 4))
    workflow = p.Workflow(features + (["age", "price"] >> p.Normalize()), label="clicked")
    files = {"train": rows(200, 1), "valid": folder / "valid.csv", "workflow": workflow}
    return train_on(folder, files, model=towers, max_iter=4, **REFERENCE)


@pytest.fixture(scope="module")
def valid(folder):
    return pd.read_csv(folder / "valid.csv", keep_default_na=False)


def predicted(folder, data, name="out.parquet", **settings):
    predict(model_dir=folder / "model", data=data, output=folder / name, **settings)
    return pd.read_csv(folder / name) if name.endswith(".csv") else pd.read_parquet(folder / name)


@pytest.fixture(scope="module")
def expected(folder):
    """The engine's scores, and all named outputs."""
    named = predicted(folder, folder / "valid.csv", outputs=["past", "user", "item"])
    scores = predicted(folder, folder / "valid.csv", **REFERENCE).to_numpy()
    return {"score": scores, **{name[7:]: np.stack(named[name]) for name in named}}


def close_to(values):
    return pytest.approx(values, abs=1e-5)


def test_the_towers_vectors_give_the_engines_score_and_a_history_is_latest_first(folder, valid, expected):
    assert np.ptp(expected["score"]) > 0.1
    products = (expected["user"] * expected["item"]).sum(1, keepdims=True)
    assert 1 / (1 + np.exp(-products)) == close_to(expected["score"])
    predictor = Predictor(folder / "model")
    for history, found in zip(valid.history, expected["past"].reshape(-1, 4, 4), strict=True):
        latest = history.split("|")[::-1][:4] if history else []
        assert not found[len(latest) :].any()
        assert not latest or np.array_equal(found[: len(latest)], predictor.embeddings("history", latest))


def test_predict_needs_only_a_towers_columns(folder, valid, expected):
    valid[ITEM].to_csv(folder / "items.csv", index=False)
    found = predicted(folder, folder / "items.csv", "out.csv", outputs="item", keep_columns="item")
    assert list(found) == ["item", "output_item[0]", "output_item[1]", "output_item[2]"]
    assert list(found.pop("item")) == list(valid["item"])
    assert found.to_numpy() == close_to(expected["item"])
    assert np.stack(predicted(folder, valid[USER], outputs="user").output_user) == close_to(expected["user"])
    found = predicted(folder, folder / "data/valid", outputs=["user", "score"], batch_size=7)
    assert np.stack(found.output_user) == close_to(expected["user"])
    assert found[["score"]].to_numpy() == close_to(expected["score"])

    for settings, error, message in [
        ({"outputs": ["item", "user"]}, DataError, "no header names the columns user"),
        ({"outputs": "items"}, SettingsError, "no output 'items'.*Choose from score, past, user"),
        ({"outputs": "item", "engine": "hugectr"}, SettingsError, "--engine has no effect"),
    ]:
        with pytest.raises(error, match=message):
            predicted(folder, folder / "items.csv", **settings)


def test_a_model_of_headerless_pairs_takes_a_file_of_items(tmp_path):
    def two_vectors(x, factors):
        user, item = (
            g.output(g.embedding(x.select(name).sparse, factors), name) for name in ("user", "item")
        )
        return g.flatten(user) @ g.flatten(item)

    ranking_model(tmp_path, model=two_vectors, **REFERENCE)
    expected = Predictor(tmp_path / "model").embeddings("item", [5, 7])
    for text in ("item\n5\n7\n", "title,item\na,5\nb,7\n", "1 5\n1 7\n"):
        (tmp_path / "items.csv").write_text(text)
        found = predicted(tmp_path, tmp_path / "items.csv", "out.csv", outputs="item")
        assert found.to_numpy() == close_to(expected)


def test_predictor(folder, valid, expected):
    predictor = Predictor(folder / "model")
    assert predictor.outputs == ("past", "user", "item")
    assert predictor.score(valid.to_dict("records")) == close_to(expected["score"][:, 0])
    for name, columns in [("user", USER), ("item", ITEM)]:
        for given in (valid[columns], valid[columns].to_dict("records"), valid.to_dict("list")):
            assert predictor.output(name, given) == close_to(expected[name])
    assert predictor.output("item", valid[ITEM][:0]).shape == predictor.output("item", []).shape == (0, 3)
    with pytest.raises(DataError, match="column 'age': the value is missing"):
        predictor.output("user", {"user": 1})

    first = valid.history.str.len().argmax()
    context = {"user": valid.user[first], "age": valid.age[first], "history": valid.history[first].split("|")}
    products = expected["item"] @ expected["user"][first]
    assert predictor.score(valid[ITEM], context) == close_to(1 / (1 + np.exp(-products)))


def test_onnx_has_all_outputs_or_one_tower_with_its_own_inputs(folder, valid, expected, tmp_path):
    example = runpy.run_path(ROOT / "examples/score_onnx.py")["Model"]
    for outputs, given, read in [((), [*USER, *ITEM], 6), (["item"], ITEM, 3), (["user"], USER, 3)]:
        export(model_dir=folder / "model", output=tmp_path / "m.onnx", outputs=outputs)
        model = example(tmp_path / "m.onnx")
        names = [each.name for each in model.session.get_outputs()]
        assert names == list(outputs or expected)
        assert sum(len(each["columns"]) for each in model.export["inputs"]) == read
        records = valid[given].to_dict("records")
        for name, found in zip(names, model.run(records, names), strict=True):
            assert found == close_to(expected[name])

    inputs = {source["name"]: model.make_input(source, records) for source in model.export["inputs"]}
    padded_on_the_left = [sorted(ids, key=lambda each: each >= 0) for ids in inputs["sequence0"]]
    assert model.session.run(None, inputs | {"sequence0": padded_on_the_left})[0] == close_to(
        expected["user"]
    )
    with pytest.raises(SettingsError, match="no output 'usr'"):
        export(model_dir=folder / "model", output=tmp_path / "m.onnx", outputs="usr")


def test_the_server(folder, valid, expected, tmp_path):
    served = ServedModel.load(shutil.copytree(folder / "model", tmp_path / "model"))
    app = App(ServeSettings(model_dir=str(tmp_path / "model")), Counters(1))
    app.model = InService(served, ModelCounters(served, 1))

    async def call(path, body=None):
        sent = []

        async def receive():
            return {"type": "http.request", "body": json.dumps(body).encode()}

        async def send(message):
            sent.append(message)

        await app({"method": "POST" if body else "GET", "path": path, "headers": []}, receive, send)
        return sent[1]["body"]

    def together(*calls):
        async def gathered():
            return await asyncio.gather(*(call(*each) for each in calls))

        return asyncio.run(gathered())

    def of_rows(columns, **parameters):
        return "/predict", {"instances": valid[columns][:9].to_dict("records"), "parameters": parameters}

    def of_tensors(columns, *outputs):
        inputs = [
            {"name": n, "shape": [9], "datatype": "BYTES", "data": valid[n][:9].tolist()} for n in columns
        ]
        return "/v2/models/model/infer", {"inputs": inputs, "outputs": list(outputs)}

    calls = (
        of_rows(USER + ITEM),
        of_rows(ITEM, outputs=["item"]),
        of_rows(USER + ITEM, outputs=["user", "score"]),
    )
    scores, items, both = (json.loads(reply)["predictions"] for reply in together(*calls))
    assert scores == close_to(expected["score"][:9, 0]) == [row["score"] for row in both]
    assert np.array([row["item"] for row in items]) == close_to(expected["item"][:9])
    assert np.array([row["user"] for row in both]) == close_to(expected["user"][:9])
    assert b'ctrforge_score_count{label="clicked"} 18.0' in together(["/metrics"])[0]

    binary = {"name": "item", "parameters": {"binary_data": True}}
    everything, item, metadata = together(
        of_tensors(USER + ITEM), of_tensors(ITEM, binary), ["/v2/models/model"]
    )
    found = {
        each["name"]: np.reshape(each["data"], each["shape"]) for each in json.loads(everything)["outputs"]
    }
    assert found == {name: close_to(values[:9]) for name, values in expected.items()}
    assert np.frombuffer(item[-9 * 3 * 4 :], "<f4") == close_to(expected["item"][:9].ravel())
    assert [each["shape"][1] for each in json.loads(metadata)["outputs"]] == [1, 16, 3, 3]

    for wrong, message in [
        (of_rows(ITEM, outputs=["usr"]), "no output 'usr'"),
        (of_rows(ITEM, outputs="item"), "must be an array of names"),
        (of_rows(ITEM, outputs=[]), "no output is asked for"),
        (of_rows(ITEM, outputs=["user"]), "'age'"),
        (of_tensors(ITEM, {"name": "usr"}), "no output 'usr'"),
    ]:
        assert message in json.loads(together(wrong)[0])["error"]


def test_a_new_model_that_lacks_an_output_in_service_is_not_taken(folder, tmp_path, capsys):
    shutil.copytree(folder / "model", tmp_path / "model")
    versions = Versions(ServeSettings(model_dir=str(tmp_path / "model")), tmp_path)
    versions.first()
    shutil.rmtree(tmp_path / "model")
    shutil.copytree(ROOT / "tests/data/formats/v1/model", tmp_path / "model")
    assert versions.newer() is None
    assert "lacks the current model's output 'past' of 16 values" in capsys.readouterr().err


def test_a_history_is_one_column_to_importance_and_the_report(folder, tmp_path):
    settings = {"importance": True, "report": tmp_path / "report.html", **REFERENCE}
    found = evaluate(model_dir=folder / "model", data=folder / "valid.csv", **settings)
    assert {name[11:] for name in found if name.startswith("importance/")} == {*USER, *ITEM, "maker"}
    assert found["importance/history"] != 0
    assert "output user" in (tmp_path / "report.html").read_text()


def test_an_output_depends_on_the_columns_that_reach_it():
    model, _ = declared_case("two towers", 0.5)
    found = {name: Subgraph.of(model.graph, model.schema, [name]).columns for name in model.graph.outputs}
    assert found == {"item": {"item"}, "past": {"history"}, "user": {"user", "history", "item"}}


def test_dice_is_refused_for_requests():
    model = declare(lambda x: g.linear(apply(PReLU_Dice(), x.dense)[0], 1), make_schema())
    with pytest.raises(ModelError, match="'dice1' is a PReLU_Dice"):
        Network(model.graph, model.schema, None, [], model.schema)


@pytest.mark.parametrize(
    ("model", "schema", "version"),
    [
        (models.deepfm, make_schema(lists=(1,)), 1),
        (models.deepfm, with_history(), 2),
        (lambda x: g.linear(g.tanh(x.dense), 1), make_schema(), 2),
        (lambda x: g.linear(g.output(x.dense, "copy"), 1), make_schema(), 2),
        (lambda x: g.linear(g.lengths(x.sparse), 1), make_schema(), 2),
        (lambda x: (tower := g.shared(lambda v: g.linear(v, 1)))(x.dense) + tower(x.dense), make_schema(), 2),
    ],
)
def test_only_a_model_with_a_later_feature_has_version_2(model, schema, version):
    declared = declare(model, schema)
    assert version_needed(declared.graph, declared.schema) == version
