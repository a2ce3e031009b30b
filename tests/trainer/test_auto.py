"""`ctrforge auto`, on a log whose true click probabilities are known."""

# ruff: noqa: F811 (the `install` fixture is imported)

import json
import runpy
import shutil
import time

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from ctrforge import DataError, OutputError, SettingsError
from inference import Predictor, evaluate, export
from tests.standins import TARGET, install  # noqa: F401
from tests.support.helpers import ROOT, contents, weight_files
from trainer.auto import auto, blending, features, job, journal, search, trials
from trainer.auto.crosses import Residuals, best_crosses
from trainer.auto.settings import AutoSettings

SAMPLES = ROOT / "tests/data/formats"
pytestmark = pytest.mark.slow


def make_log(rows, seed):
    """Clicks depend on the price, and on the pair of ad and site but on neither of the two alone."""
    random = np.random.default_rng(seed)
    ad, site, price = random.integers(110, size=rows), random.integers(2, size=rows), random.normal(size=rows)
    chance = 1 / (1 + np.exp(1 - price + 1.5 * (-1.0) ** (ad + site)))
    columns = {
        "ad_id": ad,
        "site": site,
        "price, <b>": price.round(3),
        "noise": random.integers(5, size=rows),
    }
    times = pd.date_range("2024-01-01", periods=rows, freq="5min")
    return pd.DataFrame({**columns, "time": times, "click": random.random(rows) < chance}), chance


LOG, _ = make_log(4000, 0)
TEST, CHANCE = make_log(4000, 1)


@pytest.fixture(scope="module", autouse=True)
def short_search():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trials, "_MAX_EPOCHS", 2)
        patch.setattr(search, "_MAX_L2_STEPS", 1)
        patch.setattr(search, "_FIRST_ARGUMENTS", {"dim": 2, "hidden": [8], "dropout": 0.0})
        patch.setattr(
            search, "_ALTERNATIVES", [("dcn", {"dim": 2, "depth": 1, "hidden": [4], "batch_norm": True})]
        )
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory, short_search):
    folder = tmp_path_factory.mktemp("auto")
    LOG.to_csv(folder / "log.csv", index=False)
    result = auto(train=folder / "log.csv", label="click", model_dir=folder / "model")
    (folder / "result.json").write_text(json.dumps(result))
    return folder


def test_it_finds_the_time_and_the_cross_and_a_calibrated_model(folder):
    recipe = yaml.safe_load((folder / "model/auto/preprocess.yaml").read_text())
    assert (recipe["split_by"], recipe["target_encoding"]) == ("time", ["ad_id", "ad_id:site"])
    found = evaluate(model_dir=folder / "model", data=TEST)
    assert (
        found["auc"]
        > roc_auc_score(TEST["click"], CHANCE) - 0.03
        > roc_auc_score(TEST["click"], TEST["price, <b>"])
    )
    assert found["calibration"] == pytest.approx(1, abs=0.1)
    result = json.loads((folder / "result.json").read_text())
    assert result["is_complete"]
    assert (
        result["auc_difference_low"]
        <= result["auc"] - result["baseline_auc"]
        <= result["auc_difference_high"]
    )
    page = (folder / "model/auto/report.html").read_text()
    assert all(text in page for text in ("flattered", "Importance of columns", "price, &lt;b&gt;", "dcn"))
    assert not (folder / "model/auto/work").exists()


def test_the_configs_train_the_winner_again(folder, cli, tmp_path):
    configs = folder / "model/auto"
    assert cli("preprocess", "--config", configs / "preprocess.yaml", "--output", tmp_path).code == 0
    data = ["-t", tmp_path / "train", "-v", tmp_path / "valid", "--model_dir", tmp_path / "model"]
    again = cli("train", "--config", configs / "train.yaml", *data, "--json").json
    steps = json.loads((configs / "search.json").read_text())["steps"]
    best = max(step["metrics"]["auc"] for step in steps.values() if "outcome" in step)
    assert again["auc"] == best


def test_an_interrupted_search_has_a_model_and_resumes_to_the_same_one(folder, tmp_path, monkeypatch):
    settings = {"train": folder / "log.csv", "label": "click", "model_dir": tmp_path}
    trained, real = [], trials.train_with_callbacks

    def train(values, callbacks):
        trained.append(values["model_dir"])
        if len(trained) == 4:
            raise KeyboardInterrupt
        return real(values, callbacks)

    monkeypatch.setattr(trials, "train_with_callbacks", train)
    with pytest.raises(KeyboardInterrupt):
        auto(**settings)
    assert evaluate(model_dir=tmp_path, data=TEST)["auc"] > 0.7
    with pytest.raises(SettingsError, match="unfinished search with other files or flags"):
        auto(**settings, drop="noise")
    result = auto(**settings)
    assert len(trained) == len(set(trained)) + 1 == result["candidates"] + 1
    assert weight_files(tmp_path) == weight_files(folder / "model") != {}
    before = contents(tmp_path)
    assert auto(**settings) == result
    assert contents(tmp_path) == before
    (tmp_path / "manifest.json").unlink()
    monkeypatch.setattr(job._Job, "run", lambda self: {"is_complete": True, "model": "again"})
    assert auto(**settings)["model"] == "again"


def test_a_time_limit_ends_the_search_and_a_later_run_continues_it(folder, tmp_path, monkeypatch):
    clock, real = [0.0], trials.train_with_callbacks

    def train(values, callbacks):
        clock[0] += 30
        return real(values, callbacks)

    fake = type("Time", (), {"monotonic": staticmethod(lambda: clock[0])})
    for module in (job, search, trials):
        assert module.time is time
        monkeypatch.setattr(module, "time", fake)
    monkeypatch.setattr(trials, "train_with_callbacks", train)
    settings = {"train": folder / "log.csv", "label": "click", "model_dir": tmp_path}
    result = auto(**settings, time_limit=60)
    assert (result["candidates"], result["is_complete"]) == (2, False)
    assert "out of time" in (tmp_path / "auto/report.html").read_text()
    assert auto(**settings)["is_complete"]
    assert weight_files(tmp_path) == weight_files(folder / "model")


def test_a_blend_is_one_model_that_gives_the_weighted_logits_of_its_members(folder, tmp_path, monkeypatch):
    members = []

    def choose(leader, scored, labels, weights):
        chosen = list({trial.candidate.model: trial for trial, _ in scored}.values())
        members.extend(shutil.copytree(trial.folder, tmp_path / trial.candidate.model) for trial in chosen)
        return blending.Blend(chosen, [0.5, 0.3, 0.4], -0.2, 0.0)

    monkeypatch.setattr(job, "choose_blend", choose)
    monkeypatch.setattr(search, "_MAX_L2_STEPS", 0)
    monkeypatch.setattr(job, "encoded_features", lambda *_: None)
    result = auto(train=LOG, label="click", negative_rate=0.5, model_dir=tmp_path / "model")
    assert result["model"] == "logistic + deepfm + dcn"
    rows = TEST[:200]
    scores = np.stack([Predictor(member).score(rows) for member in members]).astype(float)
    expected = 1 / (1 + np.exp(0.2 - np.array([0.5, 0.3, 0.4]) @ np.log(scores / (1 - scores))))
    assert Predictor(tmp_path / "model").score(rows) == pytest.approx(expected, abs=1e-5)
    export(model_dir=tmp_path / "model", output=tmp_path / "m.onnx")
    exported = runpy.run_path(ROOT / "examples/score_onnx.py")["Model"](tmp_path / "m.onnx")
    assert exported.score(rows.to_dict("records"))[:, 0] == pytest.approx(expected, abs=1e-5)
    assert "--train PATH" in (tmp_path / "model/auto/preprocess.yaml").read_text()


def test_a_blend_takes_the_models_that_help_with_the_weights_of_scikit_learn():
    random = np.random.default_rng(0)
    parts = random.normal(size=(3, 20_000))
    labels = (random.random(20_000) < 1 / (1 + np.exp(1 - parts[0] - parts[1] / 2))).astype(float)
    weights = random.integers(1, 4, 20_000)
    scored = [
        (trials.Trial(None, str(n), "", {}, 0), 1 / (1 + np.exp(-part))) for n, part in enumerate(parts)
    ]
    blend = blending.choose_blend(scored[0][0], scored, labels, weights)
    assert [member.folder for member in blend.members] == ["0", "1"]
    theirs = LogisticRegression(C=1e6).fit(parts[:2].T, labels, weights)
    assert [*blend.weights, blend.shift] == pytest.approx([*theirs.coef_[0], *theirs.intercept_], abs=0.005)
    assert blend.logloss == pytest.approx(
        log_loss(labels, theirs.predict_proba(parts[:2].T), sample_weight=weights), abs=1e-5
    )


def test_noise_gives_no_cross():
    random = np.random.default_rng(0)
    sizes = dict(zip("abcdef", [3, 10, 50, 200, 900, 5000], strict=True))

    def noise():
        ids = {name: random.integers(size, size=20_000) for name, size in sizes.items()}
        return Residuals(ids, random.integers(2, size=20_000) - 0.5, np.full(20_000, 0.25))

    assert best_crosses(noise(), noise(), list(sizes), 8) == []


def test_a_candidate_that_cant_catch_up_is_eliminated():
    def outcome(curve):
        pruning = trials._Pruning(trials.Monitor(), 0.8, np.inf)
        progress = trials.Progress()
        for auc in curve:
            pruning.after_evaluation(progress, {"auc": auc})
        return pruning.outcome

    assert outcome([0.70, 0.71, 0.715, 0.72, 0.722]) == "eliminated"
    assert outcome([0.60, 0.63, 0.66, 0.69, 0.72]) == outcome([0.799] * 5) == "finished"


def test_large_data_is_searched_on_a_sample_and_the_winner_trained_on_all(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "SEARCH_ROWS", 1700)
    monkeypatch.setattr(search, "_MAX_L2_STEPS", 0)
    runs, real = [], trials.train_with_callbacks
    monkeypatch.setattr(trials, "train_with_callbacks", lambda *given: runs.append(given[0]) or real(*given))
    auto(train=LOG.assign(w=1 + LOG["site"]), label="click", weight="w", model_dir=tmp_path)
    full = [run for run in runs if run["train_data"].endswith("train")]
    assert full
    assert full == runs[-len(full) :] != runs
    for run in full:
        sampled = next(each for each in runs if each["model"] == run["model"])
        assert run["embedding_l2"] == pytest.approx(sampled["embedding_l2"] / 2, rel=0.05)


def test_a_quantity_is_predicted_too(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_MAX_L2_STEPS", 0)
    rows = LOG.assign(click=100 + 10 * LOG["price, <b>"] + 5 * LOG["site"])
    assert (
        auto(train=rows, label="click", regression=True, model_dir=tmp_path)["rmse"]
        < 0.3 * rows["click"].std()
    )


def test_on_hugectr_it_tries_only_what_hugectr_trains(install, tmp_path, monkeypatch):
    install(TARGET)
    monkeypatch.setattr(search, "_MAX_L2_STEPS", 0)
    monkeypatch.setattr(search, "_ALTERNATIVES", [])
    result = auto(train=LOG[:1500], label="click", engine="hugectr", model_dir=tmp_path)
    config = yaml.safe_load((tmp_path / "auto/train.yaml").read_text())
    assert (result["candidates"], config["engine"], "ema_decay" in config) == (4, "hugectr", False)
    assert evaluate(model_dir=tmp_path, data=TEST, engine="embedded")["auc"] > 0.65


def test_the_users_files_and_wrong_flags_are_refused(cli, tmp_path):
    (tmp_path / "auto").mkdir()
    (tmp_path / "auto/report.html").write_text("mine")
    with pytest.raises(OutputError, match="files that ctrforge did not write"):
        auto(train=LOG, label="click", model_dir=tmp_path)
    assert contents(tmp_path) == {"auto/report.html": b"mine"}
    command = ["auto", "--train", "log.csv", "--model_dir", tmp_path / "m"]
    cli(*command, "--label", "a,b").refused("one label")
    cli(*command, "--label", "a", "--output", "x").refused("--output")
    cli(*command, "--label", "a").refused("log.csv does not exist")
    assert not (tmp_path / "m").exists()


def test_a_changed_row_or_workflow_file_is_another_search(tmp_path):
    def identity(**settings):
        return journal._identity(AutoSettings.from_values({"model_dir": "m", **settings}))

    changed = LOG.copy()
    changed.loc[1, "click"] = not changed.loc[1, "click"]
    first, same, other = (identity(train=rows, label="click") for rows in (LOG, LOG.copy(), changed))
    assert first == same != other
    identities = set()
    for text in ("flow = 1", "flow = 2"):
        (tmp_path / "flow.py").write_text(text)
        identities.add(identity(train=LOG, workflow=f"{tmp_path}/flow.py:flow"))
    assert len(identities) == 2


def test_a_split_with_one_class_is_explained(tmp_path):
    rows = LOG[:200].assign(click=[1, *[0] * 199])
    with pytest.raises(
        DataError, match=r"the label is 1 in \d of \d+ training rows, and in \d of \d+ validation"
    ):
        auto(train=rows, label="click", model_dir=tmp_path)


def test_a_stored_search_opens(tmp_path):
    stored = shutil.copytree(SAMPLES / "search-v1", tmp_path / "model")
    before = contents(stored)
    recorded = json.loads((stored / "auto/search.json").read_text())
    assert recorded["format_version"] == journal.SEARCH_FORMAT.version
    rows = pd.read_csv(SAMPLES / "raw.csv")
    found = auto(train=rows, valid=rows, label="clicked", model_dir=stored)
    assert (found["auc"], contents(stored)) == (evaluate(model_dir=stored, data=rows)["auc"], before)
