"""The correction for --negative_rate, and --calibrate, in every place where a model is saved or read."""

# ruff: noqa: F811 (the `install` fixture is imported)
import runpy
import shutil

import numpy as np
import pytest
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from ctrforge import AfterTrainingError, EngineError, SettingsError
from ctrforge import graph as g
from ctrforge.engines.hugectr import saving
from inference import Predictor, evaluate, export
from preprocess import preprocess
from tests.standins import LATEST, TARGET, install  # noqa: F401
from tests.support.clicks import FEATURES, QUICK, click_log
from tests.support.helpers import ROOT, events, weight_files
from trainer import finishing, train

pytestmark = pytest.mark.slow

TRAIN = click_log(20_000).drop(columns="w")
VALID = click_log(4000, seed=1).drop(columns="w")
HUGECTR = {"engine": "hugectr", "gpus": [[0]]}


def folders(folder):
    return {"train_data": folder / "train", "valid_data": folder / "valid"}


def scores(model_dir):
    return Predictor(model_dir, engine="embedded").score(VALID).astype(float)


def onnx_scores(model_dir, rows):
    export(model_dir=model_dir, output=model_dir.with_suffix(".onnx"))
    example = runpy.run_path(str(ROOT / "examples/score_onnx.py"))["Model"](model_dir.with_suffix(".onnx"))
    return example.score(rows[FEATURES].to_dict("records"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Datasets with a fifth of the negatives and with all, and a model of the first with snapshots."""
    root = tmp_path_factory.mktemp("downsampled")
    for name, rate in [("fifth", 0.2), ("all", 1)]:
        preprocess(train=TRAIN, valid=VALID, output=root / name, label="click", negative_rate=rate)
    train(
        **QUICK, **folders(root / "fifth"), model_dir=root / "model", snapshot_interval=60, eval_interval=30
    )
    return root


def test_the_saved_model_its_snapshots_and_onnx_are_corrected(root):
    found = evaluate(model_dir=root / "model", data=VALID)
    assert found["calibration"] == pytest.approx(1, abs=0.15)
    assert onnx_scores(root / "model", VALID)[:, 0] == pytest.approx(scores(root / "model"), abs=1e-5)
    by_step = {event["step"]: event["logloss"] for event in events(root / "model", "validation")}
    assert found["logloss"] == pytest.approx(
        by_step[events(root / "model", "result")[0]["saved_step"]], abs=1e-6
    )
    snapshot = evaluate(model_dir=root / "model/checkpoints/snapshot-00000060", data=VALID)
    assert snapshot["logloss"] == pytest.approx(by_step[60], abs=1e-6)


def test_a_resumed_run_corrects_once(root, tmp_path, capsys):
    shutil.copytree(root / "model/checkpoints/snapshot-00000060", tmp_path / "checkpoints/snapshot-00000060")
    train(**QUICK, **folders(root / "fifth"), model_dir=tmp_path, snapshot_interval=60, eval_interval=30)
    assert "resuming from" in capsys.readouterr().err
    assert weight_files(tmp_path) == weight_files(root / "model")


@pytest.mark.parametrize("data", ["fifth", "all"])
@pytest.mark.parametrize(
    "model", [{}, {name: QUICK[name] for name in ("hidden", "dim")}], ids=["saved", "named"]
)
def test_a_warm_start_begins_with_the_same_scores_at_any_rate(data, model, root, tmp_path):
    train(**model, **folders(root / data), init_from=root / "model", model_dir=tmp_path, max_iter=1, lr=0)
    assert scores(tmp_path) == pytest.approx(scores(root / "model"), abs=1e-6)


def test_a_model_without_an_output_bias_is_corrected_and_warns_at_another_rate(root, tmp_path, capsys):
    def product(x):
        return g.linear(g.flatten(g.embedding(x.sparse, 2)), 1) * g.linear(x.dense, 1)

    settings = {"model": product, "max_iter": 1, "lr": 0}
    for name in ("fifth", "all"):
        train(**settings, **folders(root / name), model_dir=tmp_path / name)
    assert logit(scores(tmp_path / "fifth")) == pytest.approx(
        logit(scores(tmp_path / "all")) + np.log(0.2), abs=1e-3
    )
    train(**settings, **folders(root / "all"), init_from=tmp_path / "fifth", model_dir=tmp_path / "warm")
    assert "no bias to adjust" in capsys.readouterr().err


def test_hugectr_saves_resumes_and_calibrates_a_corrected_model(root, install, tmp_path, capsys):
    install(TARGET)
    settings = {**QUICK, **HUGECTR, **folders(root / "fifth"), "model_dir": tmp_path, "keep": "last"}
    train(**{**settings, "max_iter": 60}, snapshot_interval=60)
    assert "logloss" not in events(tmp_path, "validation")[0]
    result = train(**settings)
    assert "resuming from" in capsys.readouterr().err
    found = evaluate(model_dir=tmp_path, data=VALID, engine="embedded")
    assert found["logloss"] == pytest.approx(result["logloss"], abs=1e-5)
    assert found["calibration"] == pytest.approx(1, abs=0.2)
    train(**settings, calibrate=True)
    assert evaluate(model_dir=tmp_path, data=VALID, **HUGECTR)["calibration"] == pytest.approx(1, abs=1e-4)


def test_a_model_that_fails_hugectrs_check_of_its_files_is_corrected_too(
    root, install, tmp_path, monkeypatch
):
    def fail(*_):
        raise EngineError("a file is too short.")

    install(TARGET)
    settings = {**QUICK, **HUGECTR, **folders(root / "fifth"), "max_iter": 1, "preflight": False}
    train(**settings, model_dir=tmp_path / "sound")
    monkeypatch.setattr(saving, "check_saved_files", fail)
    with pytest.raises(AfterTrainingError, match="checking its files"):
        train(**settings, model_dir=tmp_path / "doubted")
    assert scores(tmp_path / "doubted") == pytest.approx(scores(tmp_path / "sound"))


@pytest.mark.parametrize(
    ("release", "settings", "message"),
    [
        (TARGET, {"metric": "logloss"}, "no --metric logloss for data with --negative_rate"),
        (TARGET, {"metric": "normalised_entropy"}, "no --metric normalised_entropy"),
        (TARGET, {"group_by": "user"}, "no group AUC"),
        (LATEST, {"calibrate": True}, "--calibrate scores the saved model"),
    ],
)
def test_what_hugectr_cant_do_is_refused(release, settings, message, root, install, tmp_path):
    install(release)
    with pytest.raises(SettingsError, match=message):
        train(**QUICK, **HUGECTR, **folders(root / "fifth"), **settings, model_dir=tmp_path)


def test_downsampled_rows_are_no_measure_of_calibration(root, cli):
    data = root / "fifth/train"
    assert "--negative_rate 0.2" in cli("evaluate", "--model_dir", root / "model", "--data", data).err
    cli("train", "-t", data, "-v", data, "--calibrate", "--dry_run").refused("not downsampled")


def joined(x):
    return g.multi_cross_entropy(g.linear(g.concat(g.flatten(g.embedding(x.sparse, 2)), x.dense), 2))


def apart(x):
    features = g.concat(g.flatten(g.embedding(x.sparse, 2)), x.dense)
    second = g.cross_entropy(g.linear(features, 2), "dear")
    return [g.binary_cross_entropy(g.linear(features, 1), "click"), second]


@pytest.mark.parametrize("model", [joined, apart])
def test_calibrate_fits_each_labels_weighted_logistic_regression(model, tmp_path):
    rows = click_log(4000, seed=1)
    rows["dear"] = (rows.price + np.random.default_rng(0).logistic(size=4000) > 1).astype(int)
    preprocess(train=rows, valid=rows, output=tmp_path, label=["click", "dear"], weight="w")
    settings = {**folders(tmp_path), "model": model, "max_iter": 30, "lr": 0.1, "keep": "last"}
    train(**settings, model_dir=tmp_path / "plain")
    result = train(**settings, model_dir=tmp_path / "calibrated", calibrate=True)
    before, after = scores(tmp_path / "plain"), scores(tmp_path / "calibrated")
    for column, label in enumerate(["click", "dear"]):
        logits = logit(before[:, column : column + 1])
        expected = LogisticRegression(C=1e9, tol=1e-9).fit(logits, rows[label], rows.w)
        assert after[:, column] == pytest.approx(expected.predict_proba(logits)[:, 1], abs=2e-3)
        assert result[f"calibration_scale/{label}"] == pytest.approx(expected.coef_[0, 0], abs=0.01)
    assert np.abs(after - before).max() > 0.02
    assert result["logloss"] == pytest.approx(
        evaluate(model_dir=tmp_path / "calibrated", data=rows)["logloss"]
    )
    assert onnx_scores(tmp_path / "calibrated", rows) == pytest.approx(after, abs=1e-5)


def test_calibrate_never_reverses_the_order(tmp_path, capsys):
    preprocess(train=TRAIN, valid=VALID.assign(click=1 - VALID.click), output=tmp_path, label="click")
    result = train(**QUICK, **folders(tmp_path), model_dir=tmp_path / "model", calibrate=True, keep="last")
    assert "fits only a shift" in capsys.readouterr().err
    assert result["calibration_scale"] == 1
    assert scores(tmp_path / "model").mean() == pytest.approx(1 - VALID.click.mean(), abs=1e-4)


def test_a_failed_calibration_keeps_the_model_and_is_tried_again(root, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise EngineError("no memory.")

    settings = {**QUICK, **folders(root / "fifth"), "model_dir": tmp_path / "model", "eval_interval": 30}
    with monkeypatch.context() as patch:
        patch.setattr(finishing.Finishing, "_measure", fail)
        with pytest.raises(AfterTrainingError, match="not calibrated yet"):
            train(**settings, calibrate=True)
    assert scores(tmp_path / "model") == pytest.approx(scores(root / "model"))
    result = train(**settings, calibrate=True)
    assert "already holds this run's model" in capsys.readouterr().err
    expected = result["calibration_scale"] * logit(scores(root / "model")) + result["calibration_shift"]
    assert logit(scores(tmp_path / "model")) == pytest.approx(expected, abs=1e-4)
    assert scores(tmp_path / "model").mean() == pytest.approx(VALID.click.mean(), rel=1e-4)

    train(
        **folders(root / "fifth"), init_from=tmp_path / "model", model_dir=tmp_path / "warm", max_iter=1, lr=0
    )
    assert scores(tmp_path / "warm") == pytest.approx(scores(root / "model"), abs=1e-6)
