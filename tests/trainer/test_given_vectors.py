# ruff: noqa: F811
"""Tables that start from given vectors, and frozen tables, checked in the saved files by raw value."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.utils import murmurhash3_32

from ctrforge import CtrforgeError, SettingsError
from ctrforge.graph import Table, concat, embedding, flatten, linear, reduce_sum
from ctrforge.store.model import SavedModel
from inference import Predictor
from preprocess import Categorify, HashBucket, Workflow, preprocess
from tests.standins import TARGET, install  # noqa: F401
from tests.support.helpers import ROOT, weight_files
from trainer import train

# Training has the items 100 to 111. Only the catalogue has 112 and 113, and 100 has no vector.
VECTORS = {item: np.random.default_rng(item).normal(size=3).astype(np.float32) for item in range(101, 114)}


def log(items=range(100, 112), rows=96):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "click": np.arange(rows) % 2,
            "site": random.choice(["a", "b", "c"], rows),
            "item": np.resize(items, rows),
            "history": [random.choice(items, row % 3).tolist() for row in range(rows)],
        }
    )


def as_frame(vectors):
    return pd.DataFrame({"item": list(vectors), "vector": list(vectors.values())})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    as_frame(VECTORS).to_parquet(folder / "items.parquet")
    known = f"{folder}/items.parquet:item"
    preprocess(train=log(), label="click", sequence="history:item", known_values=known, output=folder)
    return folder


def two_tables(vectors, trainable=False):
    def model(x):
        items = embedding(x.drop("site").sparse, Table(3, vectors=vectors, trainable=trainable))
        return linear(concat(flatten(embedding(x.select("site").sparse, 2)), flatten(items)), 1)

    return model


def fit(data, folder, **settings):
    defaults = {"max_iter": 4, "batch_size": 24, "lr": 0.1, "keep": "last", "eval_interval": 100}
    train(train_data=data / "train", valid_data=data / "train", model_dir=folder, **{**defaults, **settings})
    return folder


def saved_vectors(folder, column="item"):
    """A model's vectors by raw value, found through its vocabulary file."""
    model = SavedModel.find(folder)
    features = json.loads((folder / "workflow/workflow.json").read_text())["features"]
    file = next(each for each in features if each["name"] == column)["steps"][-1]["vocabulary"]
    vocabulary = pq.read_table(folder / "workflow" / file).to_pydict()
    for rows, slots, offsets in zip(
        model.weights().tables, model.schema.sparse, model.schema.offsets, strict=True
    ):
        for slot, offset in zip(slots, offsets, strict=True):
            if slot.name == column:
                by_id = dict(zip(rows.keys - offset, rows.vectors, strict=True))
                pairs = zip(vocabulary["value"], vocabulary["id"], strict=True)
                return {int(value): by_id[id] for value, id in pairs if id in by_id}


def unchanged(found, given=VECTORS):
    return {item for item in given if found[item].tobytes() == given[item].tobytes()}


@pytest.fixture(scope="module")
def frozen(data):
    """A model with a frozen table, whose other table is as it started too."""
    return fit(data, data / "frozen", model=two_tables(VECTORS), lr=0)


REGULARIZED = {"embedding_l2": 0.1, "ema_decay": 0.9, "weight_decay": 0.1}


@pytest.mark.parametrize(
    "settings",
    [
        REGULARIZED,
        {"optimizer": "nesterov", "accumulate_batches": 2},
        *({"kernels": "reference", "optimizer": kind} for kind in ("adagrad", "momentum", "sgd")),
        {"kernels": "reference", **REGULARIZED},
        pytest.param({"kernels": "triton", **REGULARIZED, "max_iter": 2}, marks=pytest.mark.slow),
        pytest.param({"gpus": [[0, 1]], "device": "cpu", **REGULARIZED}, marks=pytest.mark.slow),
    ],
    ids=lambda settings: " ".join(map(str, settings.values())),
)
def test_a_frozen_table_keeps_every_bit(data, frozen, settings, tmp_path):
    if settings.get("kernels") == "triton":
        pytest.importorskip("triton")
    found = saved_vectors(fit(data, tmp_path, model=two_tables(VECTORS), **settings))
    assert unchanged(found) == set(VECTORS)
    # The item without a vector has the usual start, whatever trained the rest.
    assert found[100].tobytes() == saved_vectors(frozen)[100].tobytes()
    assert 0 < np.abs(found[100]).max() <= 0.05
    trained, initial = (SavedModel.find(model).weights().tables[1].vectors for model in (tmp_path, frozen))
    assert set(trained.flat).isdisjoint(initial.flat)


def test_hugectr_loads_the_vectors_and_freezes_only_their_table(data, install, tmp_path):
    install(TARGET)
    found = saved_vectors(fit(data, tmp_path, model=two_tables(VECTORS), engine="hugectr", gpus=[[0, 1]]))
    assert unchanged(found) == set(VECTORS)
    model = SavedModel.find(tmp_path)
    assert [table.layer.trainable for table in model.graph.tables] == [False, True]
    assert np.abs(model.weights().tables[1].vectors).max() > 0.1


@pytest.mark.parametrize(
    ("engine", "row"),
    [("embedded", "12 bytes for each key seen, without"), ("hugectr", "36 bytes for each key seen, with ")],
)
def test_the_summary_counts_a_frozen_tables_state_only_on_hugectr(data, engine, row, tmp_path, capsys):
    fit(data, tmp_path, model=two_tables(VECTORS), engine=engine, dry_run=True)
    summary = capsys.readouterr().err
    assert row in summary
    assert "24 bytes for each key seen, with " in summary


def test_a_trainable_table_moves_only_the_vectors_that_training_sees(data, tmp_path):
    found = saved_vectors(fit(data, tmp_path, model=two_tables(VECTORS, trainable=True), lr=0.001))
    assert unchanged(found) == {112, 113}
    assert all(np.allclose(found[item], vector, atol=0.01) for item, vector in VECTORS.items())


def test_an_item_that_training_never_saw_scores_with_its_vector(data, tmp_path):
    def dot_product(x):
        table = Table(3, vectors=data / "items.parquet", trainable=False)
        item, history = (flatten(embedding(x.select(name).sparse, table)) for name in ("item", "history"))
        return linear(reduce_sum(item * history), 1)

    fit(data, tmp_path, model=dot_product)
    weight, bias = SavedModel.find(tmp_path).weights().dense
    logit = weight * VECTORS[112] @ (VECTORS[113] + VECTORS[101]) + bias
    (score,) = Predictor(tmp_path).score([{"item": 112, "history": [113, 101], "site": "a"}])
    assert score == pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-6)


def test_a_run_resumes_exactly_unless_the_vectors_have_changed(data, tmp_path):
    file = tmp_path / "items.parquet"
    shutil.copy(data / "items.parquet", file)
    settings = {"model": two_tables(file), "snapshot_interval": 2, **REGULARIZED}
    fit(data, tmp_path / "unbroken", **settings)
    for name in ("resumed", "changed"):
        fit(data, tmp_path / name, **settings, max_iter=2)
    assert weight_files(fit(data, tmp_path / "resumed", **settings)) == weight_files(tmp_path / "unbroken")
    as_frame({**VECTORS, 105: VECTORS[106]}).to_parquet(file)
    with pytest.raises(SettingsError, match="the given vectors"):
        fit(data, tmp_path / "changed", **settings)


def test_a_warm_start_keeps_a_table_frozen_and_gives_new_items_their_vectors(data, frozen, tmp_path, capsys):
    preprocess(train=log([101, 120]), workflow=data, extend=True, output=tmp_path)
    found = saved_vectors(fit(tmp_path, tmp_path / "alone", init_from=frozen))
    assert unchanged(found) == set(VECTORS)
    assert "new ids get random vectors and never learn: 1 of 18 ids" in capsys.readouterr().err
    preprocess(train=log().assign(site="new"), workflow=data, extend=True, output=tmp_path / "sites")
    fit(tmp_path / "sites", tmp_path / "none", init_from=frozen, dry_run=True)
    assert "random vectors" not in capsys.readouterr().err

    newer = {**VECTORS, 101: VECTORS[102], 120: VECTORS[103]}
    found = saved_vectors(fit(tmp_path, tmp_path / "frozen", init_from=frozen, model=two_tables(newer)))
    assert unchanged(found, newer) == set(newer)
    found = saved_vectors(
        fit(tmp_path, tmp_path / "free", init_from=frozen, model=two_tables(newer, True), lr=0)
    )
    assert unchanged(found, newer) == set(newer) - {101}  # a trainable table keeps what it had


def test_a_stored_frozen_table_stays_frozen(tmp_path):
    sample = ROOT / "tests/data/formats/v3-sequences"
    model = SavedModel.find(fit(sample, tmp_path, init_from=sample / "frozen", kernels="reference"))
    (rows,) = [
        rows
        for rows, table in zip(model.weights().tables, model.graph.tables, strict=True)
        if not table.layer.trainable
    ]
    assert {(0.5, -0.25), (-1, 0.75)} <= set(map(tuple, rows.vectors.tolist()))


WIDE = pd.DataFrame.from_dict(VECTORS, orient="index")
TEXTS = as_frame({item: str(vector.tolist()) for item, vector in VECTORS.items()})
WRITERS = {
    "wide.csv": lambda file: WIDE.rename_axis("item").reset_index().assign(title="x").to_csv(file),
    "index.csv": WIDE.to_csv,
    "index.parquet": WIDE.rename(columns=str).iloc[::-1].sample(frac=1, random_state=0).to_parquet,
    "german.csv": lambda file: WIDE.to_csv(file, sep=";", decimal=",", index_label="ITEM"),
    "glove.txt": lambda file: WIDE.to_csv(file, sep=" ", header=False),
    "lists.csv": lambda file: TEXTS.rename(columns={"item": "id"}).to_csv(file, index=False),
    "lists.jsonl": lambda file: TEXTS.assign(vector=TEXTS["vector"].map(json.loads)).to_json(
        file, orient="records", lines=True, double_precision=15
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_vectors_are_read_however_they_were_saved(data, name, tmp_path):
    WRITERS[name](tmp_path / name)
    found = saved_vectors(fit(data, tmp_path / "model", model=two_tables(tmp_path / name), max_iter=1))
    assert unchanged(found) == set(VECTORS)


def test_values_that_share_a_hash_get_the_mean_of_their_vectors(tmp_path, capsys):
    features = ("item" >> HashBucket(4)) + ("site" >> Categorify())
    preprocess(train=log(), workflow=Workflow(features, label="click"), output=tmp_path)
    rows = SavedModel.find(fit(tmp_path, tmp_path / "model", model=two_tables(VECTORS))).weights().tables[0]
    buckets = [murmurhash3_32(str(item), positive=True) % 4 for item in VECTORS]
    assert rows.vectors[np.argsort(rows.keys)] == pytest.approx(
        WIDE.groupby(buckets).mean().to_numpy(), abs=1e-6
    )
    assert "vectors for 4 of the 4 ids of item" in capsys.readouterr().err


def test_one_table_takes_vectors_for_several_columns(data, tmp_path, capsys):
    def model(x):
        vectors = {"history": VECTORS, "site": {"a": [1, 2, 3], "z": [0, 0, 1]}}
        return linear(flatten(embedding(x.sparse, Table(3, vectors=vectors, trainable=False))), 1)

    assert unchanged(saved_vectors(fit(data, tmp_path, model=model))) == set(VECTORS)
    assert [1, 2, 3] in SavedModel.find(tmp_path).weights().tables[0].vectors.tolist()
    report = capsys.readouterr().err
    assert "13 of the 14 ids of item (92.9%)" in report
    assert "1 of the 3 ids of site (33.3%); 1 of its values have no id" in report


@pytest.mark.parametrize("model", ["din", "bst"])
def test_the_built_in_models_take_vectors_from_the_command_line(data, model, cli, tmp_path):
    flags = ["--train_data", data / "train", "--valid_data", data / "train", "--model_dir", tmp_path]
    flags += ["--model", model, "--dim", 3, "--hidden", 2, "--max_iter", 2, "--kernels", "reference"]
    flags += ["--heads", 1] if model == "bst" else []
    cli("train", *flags, "--freeze_vectors").refused("--vectors")
    cli("train", *flags, "--vectors", f"{data}/items.parquet:site").refused("'site'", "item")
    assert cli("train", *flags, "--vectors", data / "items.parquet", "--freeze_vectors").code == 0
    assert unchanged(saved_vectors(tmp_path)) == set(VECTORS)
    assert sorted(table.layer.trainable for table in SavedModel.find(tmp_path).graph.tables) == [False, True]


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ({101: [1, 2]}, "vectors of 2 numbers .* width is 3. Set its `dim` to 2"),
        ({101: [1, 2, 3], 102: [1, 2]}, "row 2, column 'vector': the vector has 2 numbers"),
        ({101: [1, np.nan, 3]}, "row 1, column 'vector': a number is missing"),
        ({101: ["a", "b", "c"]}, "the vector of 101 is no list of numbers"),
        ({"i101": [1, 2, 3]}, r"such as \['i101'\], has an id in 'item', whose values include \['1"),
        ({101: [1, 2, 3], "101": [1, 2, 4]}, "different vectors for '101'"),
        ({}, "is empty"),
        ({"itme": VECTORS}, "no column 'itme'. Did you mean"),
        (np.zeros((14, 3)), "can't be a ndarray"),
        (TEXTS.rename(columns={"item": "id"}).assign(year=2000), "unclear which column"),
        (log()[["item", "site"]], "has no vectors"),
        (pd.DataFrame({"vector": ["[1, 2, 3]"]}), "has only the column 'vector'"),
        (pd.DataFrame({"item": [None], "vector": ["[1, 2, 3]"]}), "both a value in 'item' and a vector"),
        (pd.DataFrame({"item": [101], "a": [1], "b": ["0.5-"], "c": [3]}), "2 of .* 3 .* no numbers in b"),
        ({101: [1, np.inf, 3]}, r"the value is infinite\. Correct it\.$"),
        ("absent.csv", "absent.csv"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_unusable_vectors_are_refused(data, vectors, message, tmp_path):
    with pytest.raises(CtrforgeError, match=message):
        fit(data, tmp_path, model=two_tables(vectors))


def test_vectors_for_a_table_of_several_columns_must_name_one(data, tmp_path):
    with pytest.raises(SettingsError, match="doesn't say which of .*site"):
        fit(
            data, tmp_path, model=lambda x: linear(flatten(embedding(x.sparse, Table(3, vectors=VECTORS))), 1)
        )
