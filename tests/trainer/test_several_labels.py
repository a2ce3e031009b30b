"""Clicks, purchases that are seen only after a click, and their amounts: from the log to the scores."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

from ctrforge.errors import DataError, SettingsError
from ctrforge.graph import concat, embedding, entire_space_loss, flatten, linear
from ctrforge.store.model import SavedModel
from inference import Predictor, evaluate, export, predict
from preprocess import preprocess
from tests.standins import install  # noqa: F401
from tests.support.funnel import FEATURES, funnel
from tests.support.launching import assert_same_weights
from trainer import train

LABELS = ["click", "buy", "spend"]
TRAIN = funnel(12_000)[0]
VALID, CLICK_RATE, BUY_RATE = funnel(1500, seed=1)
VALID["w"] = np.random.default_rng(0).integers(4, size=len(VALID)).astype(float)
SMALL = {
    "dim": 4,
    "hidden": [8],
    "dropout": 0,
    "batch_size": 512,
    "lr": 0.02,
    "max_iter": 2,
    "eval_interval": 0,
}


def datasets(folder):
    return {"train_data": folder / "train", "valid_data": folder / "valid"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("funnel")
    labels = {"label": LABELS, "regression_labels": "spend", "weight": "w"}
    preprocess(train=TRAIN.assign(w=1.0), valid=VALID, **labels, output=folder, shuffle=False)
    return datasets(folder)


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mmoe")
    settings = {**SMALL, "max_iter": 80, "eval_interval": 40, "metric": "rmse/spend", "group_by": "site"}
    train(
        **data,
        **settings,
        model="mmoe",
        tower=[4],
        tower_dim=2,
        calibrate=True,
        loss_weights={"buy": 2},
        model_dir=folder,
    )
    return folder


@pytest.fixture(scope="module")
def scores(model):
    return pd.DataFrame(Predictor(model).score(VALID[FEATURES]), columns=LABELS)


def expected_metrics(rows, scores):
    metrics = {}
    for label in LABELS:
        known = rows[rows[label].notna()]
        arguments = {"y_true": known[label], "sample_weight": known["w"]}
        own = scores[label][known.index]
        if label == "spend":
            metrics["rmse"] = metrics["rmse/spend"] = root_mean_squared_error(y_pred=own, **arguments)
        else:
            metrics[f"auc/{label}"] = roc_auc_score(y_score=own, **arguments)
            metrics[f"logloss/{label}"] = log_loss(known[label], own, sample_weight=known["w"])
        if label != "click":
            metrics[f"labelled_rows/{label}"] = len(known)
    return {**metrics, "rows": len(rows), "auc": (metrics["auc/click"] + metrics["auc/buy"]) / 2}


def test_each_label_is_measured_by_its_task_on_its_rows(model, data, scores):
    expected = expected_metrics(VALID, scores)
    results = [json.loads((model / "metrics.json").read_text())]
    results += [evaluate(model_dir=model, data=rows, group_by="site") for rows in (VALID, data["valid_data"])]
    by_site = VALID.assign(score=scores["buy"]).dropna(subset="buy").groupby("site")
    aucs = [roc_auc_score(rows["buy"], rows["score"], sample_weight=rows["w"]) for _, rows in by_site]
    expected["group_auc/buy"] = np.average(aucs, weights=by_site["w"].sum())
    for found in results:
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert not {"auc/spend", "rmse/click", "mean_label", "calibration"} & set(found)
    assert expected["rmse"] < 3  # the amounts' deviation is 10, and their noise's is 1


def test_calibration_fits_the_binary_labels_on_their_rows(model):
    found = evaluate(model_dir=model, data=VALID)
    assert [found["calibration/click"], found["calibration/buy"]] == pytest.approx([1, 1], abs=1e-4)
    assert "calibration_scale/spend" not in json.loads((model / "metrics.json").read_text())


def test_segments_gates_and_the_report(model, scores, cli, tmp_path):
    rows = VALID.assign(part=np.where(VALID["click"] == 1, "clicked", "passed"))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    words = ["evaluate", "--model_dir", model, "--data", tmp_path / "rows.csv", "--slice_by", "site", "part"]
    words += ["--baseline", model, "--max_auc_drop", 0, "--max_rmse_rise", 0, "--min_auc", 0.6]
    found = cli(*words, "--json", "--importance", "--report", tmp_path / "report.html").json
    assert found["passed"]
    for name, value in expected_metrics(rows[rows["site"] == "s3"], scores).items():
        assert found[f"{name}[site=s3]"] == pytest.approx(value, rel=1e-4)
    assert found["labelled_rows/buy[part=passed]"] == 0
    assert found["importance/item"] > 0.02
    report = (tmp_path / "report.html").read_text()
    assert f"Measured on the {rows['spend'].count()} of 1,500 rows" in report
    assert report.count('data-metric="auc"') == 2 * report.count('data-metric="rmse"') == 2

    failed = cli(*words, "--max_rmse", 0.5)
    assert (failed.code, failed.err.count("is not passed")) == (3, 1)
    assert "the RMSE of spend" in failed.err
    assert "segment, for spend" in failed.out


def test_rows_that_all_lack_a_label_cant_be_evaluated(model):
    with pytest.raises(DataError, match="'spend': the label is missing in every row"):
        evaluate(model_dir=model, data=VALID.assign(spend=np.nan))


def test_files_and_onnx_score_alike(model, data, scores, tmp_path):
    predict(model_dir=model, data=data["valid_data"], output=tmp_path / "scores.parquet")
    found = pd.read_parquet(tmp_path / "scores.parquet")[[f"score_{label}" for label in LABELS]]
    np.testing.assert_allclose(found, scores, rtol=1e-4)

    export(model_dir=model, output=tmp_path / "m.onnx")
    rows = pd.read_parquet(data["valid_data"] / "part_0.parquet")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    keys = rows[["site", "item"]].to_numpy() + SavedModel.find(model).schema.offsets[0]
    feed = dict(
        zip((each.name for each in session.get_inputs()), (rows[["price"]].to_numpy(), keys), strict=True)
    )
    np.testing.assert_allclose(session.run(None, feed)[0], scores, rtol=1e-4)


@pytest.mark.parametrize(
    ("buy", "warning"),
    [
        (VALID["buy"], ""),
        (VALID["buy"].fillna(0), "its metrics will mislead"),
        (VALID["buy"][:1200], "will be too low"),
    ],
)
def test_gaps_that_do_not_suit_esmms_loss_are_warned_of(buy, warning, tmp_path, capsys):
    def model(x):
        return entire_space_loss(linear(x.dense, 1), linear(x.dense, 1), "click", "buy")

    preprocess(train=VALID.assign(buy=buy), valid=VALID, label=LABELS[:2], drop="spend", output=tmp_path)
    capsys.readouterr()
    train(**datasets(tmp_path), model=model, model_dir=tmp_path / "m", dry_run=True)
    found = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert [warning in line for line in found] == [True] * bool(warning)


@pytest.mark.parametrize("is_zero_unclicked", [False, True])
def test_esmm_recovers_the_planted_conversion_rate(is_zero_unclicked, tmp_path):
    logs = {"train": TRAIN, "valid": VALID}
    logs = {name: log.fillna({"buy": 0}) if is_zero_unclicked else log for name, log in logs.items()}
    preprocess(**logs, label=LABELS[:2], drop="spend", output=tmp_path)
    schedule = {"max_iter": 200, "decay_start": 100, "decay_steps": 100}
    train(**datasets(tmp_path), **SMALL | schedule, model="esmm", model_dir=tmp_path / "m")
    predictor = Predictor(tmp_path / "m")
    click, buy = predictor.score(VALID[FEATURES]).T
    given_click, joint = (
        predictor.output(name, VALID[FEATURES])[:, 0]
        for name in ("conversion_given_click", "click_and_conversion")
    )
    np.testing.assert_allclose(joint, click * given_click, rtol=1e-4)
    np.testing.assert_allclose(buy, joint if is_zero_unclicked else given_click, rtol=1e-4)
    # The best constant is off by 0.19.
    assert np.abs(given_click - BUY_RATE)[VALID["click"] == 0].mean() < 0.035
    assert np.abs(click - CLICK_RATE).mean() < 0.025


def test_a_weight_of_zero_leaves_a_head_untrained_and_a_warm_start_keeps_weights(data, tmp_path):
    def apart(x):
        return {label: linear(concat(flatten(embedding(x.sparse, 1)), x.dense), 1) for label in x.labels}

    settings = {**data, "optimizer": "sgd", "max_iter": 1, "eval_interval": 0, "keep": "last"}
    moved = {}
    for name, lr, weights in [("start", 1e-30, ()), ("plain", 0.1, ()), ("weighed", 0.1, "buy=0,spend=0.25")]:
        train(**settings, model=apart, lr=lr, loss_weights=weights, model_dir=tmp_path / name)
        moved[name] = SavedModel.find(tmp_path / name).weights().dense.reshape(3, -1) - moved.get("start", 0)
    np.testing.assert_allclose(moved["weighed"], moved["plain"] * [[1], [0], [0.25]], atol=1e-6)
    assert np.abs(moved["plain"]).max(1).min() > 1e-3

    train(**settings, init_from=tmp_path / "weighed", loss_weights=["buy=3"], model_dir=tmp_path / "next")
    assert [node.layer.loss_weight for node in SavedModel.find(tmp_path / "next").graph.losses] == [
        1,
        3,
        0.25,
    ]


def test_a_model_may_predict_only_a_label_that_some_rows_lack(data, tmp_path):
    def alone(x):
        return {"spend": linear(x.dense, 1)}

    trained = train(**data, model=alone, max_iter=2, model_dir=tmp_path / "m")
    assert trained["labelled_rows"] == VALID["spend"].count()
    assert evaluate(model_dir=tmp_path / "m", data=VALID)["rmse"] == pytest.approx(trained["rmse"])
    assert train(**data, init_from=tmp_path / "m", max_iter=1, model_dir=tmp_path / "next")["rmse"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_weights": ["0.3"]}, "names no label"),
        ({"loss_weights": ["buy=-1"]}, "at least 0"),
        ({"loss_weights": ["buy=much"]}, "must be a finite number"),
        ({"loss_weights": ["buy=1", "buy=2"]}, "names 'buy' twice"),
        ({"loss_weights": {"bye": 1}}, "no label 'bye'"),
        ({"loss_weights": dict.fromkeys(LABELS, 0)}, "nothing would be learned"),
        ({"metric": "auc/spend"}, "'spend' has no --metric auc"),
        ({"regression_labels": "price"}, "not among the labels"),
    ],
)
def test_wrong_settings_are_refused(settings, message, data):
    with pytest.raises(SettingsError, match=message):
        train(**data, **settings, dry_run=True)


def test_a_run_resumes_exactly(data, tmp_path, capsys):
    settings = {
        **data,
        **SMALL,
        "model": "esmm",
        "loss_weights": "spend=0.1",
        "snapshot_interval": 2,
        "eval_interval": 2,
        "keep": "last",
    }
    train(**settings, model_dir=tmp_path / "resumed")
    for name in ("resumed", "unbroken"):
        train(**settings | {"max_iter": 4}, model_dir=tmp_path / name)
    assert capsys.readouterr().err.count("resuming from") == 1
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken", tolerance=0)


def test_hugectr_trains_mmoe_on_complete_binary_labels_only(install, tmp_path):  # noqa: F811
    for name, log in [("gaps", TRAIN[:256]), ("whole", TRAIN[:256].fillna(0))]:
        preprocess(train=log, valid=log, label=LABELS[:2], drop="spend", output=tmp_path / name)
    whole = {
        **datasets(tmp_path / "whole"),
        "batch_size": 64,
        "max_iter": 3,
        "eval_interval": 0,
        "keep": "last",
    }
    sizes = {"dim": 2, "tower_dim": 2, "hidden": [4], "tower": [4], "dropout": 0, "embedding_dropout": 0}
    train(**whole, **sizes, model="mmoe", loss_weights="buy=0.5", model_dir=tmp_path / "start")
    install()
    for engine in ("hugectr", "embedded"):
        steps = {"engine": engine, "optimizer": "sgd", "lr": 0.5, "shuffle": False}
        device = {"device": "cpu"} if engine == "embedded" else {}
        train(**whole, **steps, **device, init_from=tmp_path / "start", model_dir=tmp_path / engine)
    assert_same_weights(tmp_path / "hugectr", tmp_path / "embedded")
    with pytest.raises(SettingsError, match="HugeCTR has no missing labels, and some rows lack buy"):
        train(**datasets(tmp_path / "gaps"), model="mmoe", engine="hugectr", batch_size=64, dry_run=True)
