"""A model with derived features scores rows that have only the log's own columns."""

import json
import runpy

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from inference import Predictor, evaluate, export, predict
from preprocess import preprocess
from preprocess.workflow.registry import FIRST_OPERATORS, OPERATORS
from tests.support.derived import USERS, every_operator, log
from tests.support.helpers import ROOT
from trainer import train

pytestmark = pytest.mark.slow
VALID = log(200, seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("derived")
    preprocess(train=log(400), valid=VALID, workflow=every_operator(), output=folder, shuffle=False)
    data = {"train_data": folder / "train", "valid_data": folder / "valid"}
    train(**data, model_dir=folder / "model", hidden=[8], dim=2, max_iter=20, lr=0.02, per_gpu_batch_size=64)
    return folder


def scores(folder, data, **settings):
    predict(model_dir=folder / "model", data=data, output=folder / "scores.parquet", **settings)
    return pd.read_parquet(folder / "scores.parquet")


def test_every_way_to_score_agrees(folder, tmp_path):
    used = {type(operator) for chain in every_operator().chains.values() for operator in chain}
    assert used >= set(OPERATORS.values()) - set(FIRST_OPERATORS)
    expected = scores(folder, folder / "valid")["score"].to_numpy()
    assert len(set(expected)) == len(VALID)
    rows = VALID.drop(columns="click")
    assert Predictor(folder / "model").score(rows) == pytest.approx(expected, abs=1e-6)
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.assign(device=rows["device"].map(json.dumps)).to_csv(tmp_path / "rows.csv", index=False)
    export(model_dir=folder / "model", output=tmp_path / "m.onnx")
    example = runpy.run_path(ROOT / "examples/score_onnx.py")
    model = example["Model"](tmp_path / "m.onnx")
    for file in (tmp_path / "rows.parquet", tmp_path / "rows.csv"):
        assert scores(folder, file)["score"].to_numpy() == pytest.approx(expected, abs=1e-6)
        found = model.score(list(example["read_rows"](str(file), model.workflow)))
        assert found[:, 0] == pytest.approx(expected, abs=1e-5)


def test_a_joined_column_or_a_field_can_be_kept_and_sliced_by(folder):
    found = scores(folder, VALID, keep_columns=["user", "city", "device.os"])
    cities = VALID.merge(USERS, how="left")["city"]
    assert found["user"].tolist() == VALID["user"].tolist()
    assert found["city"].fillna("").tolist() == cities.fillna("").tolist()
    assert found["device.os"].tolist() == [record["os"] for record in VALID["device"]]
    result = evaluate(model_dir=folder / "model", data=VALID, slice_by="city")
    in_a = (cities == "a").to_numpy()
    assert result["auc[city=a]"] == pytest.approx(roc_auc_score(VALID["click"][in_a], found["score"][in_a]))


def test_kuairand_reaches_a_model_in_two_commands(shared, cli, tmp_path):
    data = shared / "data/kuairand"
    afterwards = "is_like,is_follow,is_comment,is_forward,is_hate,long_view,play_time_ms,profile_stay_time"
    afterwards += ",comment_stay_time,is_profile_enter"
    joins = [f"{data}/user_features_pure.csv.gz:user_id", f"{data}/video_features_basic_pure.csv.gz:video_id"]
    columns = cli(
        *("preprocess", "--train", data / "log_4_25_to_4_30.csv.gz", "--label", "is_click", "--join", *joins),
        *("--drop", afterwards, "date,hourmin", "--split_by", "time_ms", "--valid_fraction", 0.1),
        *("--time_zone", "Asia/Shanghai", "--target_encoding", "user_id", "video_id", "user_id:tab"),
        *("--output", tmp_path, "--json"),
    ).json["columns"]
    assert {"time_ms_hour", "author_id", "register_days", "TE_user_id_tab_is_click"} <= set(columns)
    folders = ["-t", tmp_path / "train", "-v", tmp_path / "valid", "--model_dir", tmp_path / "model"]
    assert cli("train", *folders, "--hidden", 32, "--dim", 4, "--lr", 0.005, "-i", 40).code == 0
    later = pd.read_csv(data / "log_5_01_to_5_08.csv.gz", nrows=10_000)
    later[["user_id", "video_id", "time_ms", "duration_ms", "is_rand", "tab"]].to_csv(tmp_path / "later.csv")
    found = scores(tmp_path, tmp_path / "later.csv")["score"]
    assert np.isfinite(found).all()
    assert roc_auc_score(later["is_click"], found) > 0.7


def test_importance_is_by_column_and_follows_the_weights(folder, tmp_path):
    result = evaluate(model_dir=folder / "model", data=VALID, importance=True)
    columns = {key.partition("/")[2] for key in result if key.startswith("importance/")}
    assert columns == {"user", "city", "age", "item", "seen", "price", "vec", "device.os", "time", "site"}

    # `a` decides the label where `part` is 0, and `b` elsewhere.
    rows = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (2000, 3)), columns=["a", "b", "part"])
    rows = rows.assign(click=rows["a"].where(rows["part"] == 0, rows["b"]), w=1)
    preprocess(train=rows, valid=rows, label="click", drop="part", weight="w", output=tmp_path)
    data = {"train_data": tmp_path / "train", "valid_data": tmp_path / "valid"}
    train(**data, model_dir=tmp_path / "model", hidden=[4], dim=2, max_iter=30, lr=0.05, dropout=0)
    for weights, decisive, idle in ((rows["part"], "b", "a"), (1 - rows["part"], "a", "b")):
        weighted = rows.assign(w=weights)
        result = evaluate(model_dir=tmp_path / "model", data=weighted, importance=True, importance_rows=900)
        assert result[f"importance/{decisive}"] > 0.15 > 0.05 > abs(result[f"importance/{idle}"])


def test_a_predictor_warns_once_of_rows_without_the_time_of_the_split(tmp_path, capfd):
    table = log(200)[["click", "user", "time"]]
    preprocess(train=table, label="click", split_by="time", valid_fraction=0.2, output=tmp_path)
    data = {"train_data": tmp_path / "train", "valid_data": tmp_path / "valid"}
    train(**data, model_dir=tmp_path / "model", hidden=[8], dim=2, max_iter=2, per_gpu_batch_size=64)
    predictor = Predictor(tmp_path / "model")
    for columns, warnings in ((["user", "time"], 0), (["user"], 1), (["user"], 0)):
        predictor.score(table[columns])
        assert capfd.readouterr().err.count("no values for 'time'") == warnings


def test_the_example_reads_fields_as_ctrforge_does():
    column_value = runpy.run_path(ROOT / "examples/score_onnx.py")["column_value"]
    row = {"text": '{"os": " ios", "geo": {"city": ""}}', "map": [(7, 0.5)]}
    assert [column_value(row, name) for name in ("text.os", "text.geo.city", "map.7")] == ["ios", None, 0.5]
