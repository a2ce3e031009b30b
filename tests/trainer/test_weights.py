"""Row weights from a raw log to `evaluate`, and normalised entropy and group AUC as --metric."""

import shutil

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ctrforge import DataError
from inference import Predictor, evaluate, predict
from preprocess import preprocess
from tests.support.clicks import FEATURES, QUICK, click_log
from tests.support.helpers import events, rewrite_column, with_last
from trainer import train

pytestmark = pytest.mark.slow

TRAIN = click_log(6000)
VALID = click_log(3000, seed=1)
VALID.loc[:40, "user"] = "unseen"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weighted")
    session = {"session": lambda rows: (rows.index % 50).astype(str)}
    rows = {"train": TRAIN.assign(**session), "valid": VALID.assign(**session)}
    preprocess(**rows, output=folder, label="click", weight="w", keep_columns="session", shuffle=False)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return {**QUICK, "train_data": folder / "train", "valid_data": folder / "valid"}


@pytest.fixture(scope="module")
def trained(run, folder):
    return train(**run, model_dir=folder / "model", metric="group_auc", group_by="user", eval_interval=20)


def expected_group_auc(rows, column):
    groups = [group for name, group in rows.groupby(column) if name != "unseen"]
    groups = [group for group in groups if group.click[group.w > 0].nunique() == 2]
    aucs = [roc_auc_score(group.click, group.score, sample_weight=group.w) for group in groups]
    return np.average(aucs, weights=[group.w.sum() for group in groups])


def test_training_and_evaluation_agree_with_scikit_learn(trained, folder, tmp_path):
    rows = VALID.assign(score=Predictor(folder / "model").score(VALID[FEATURES]).astype(float))
    expected = {
        "auc": roc_auc_score(rows.click, rows.score, sample_weight=rows.w),
        "logloss": log_loss(rows.click, rows.score, sample_weight=rows.w),
        "group_auc": expected_group_auc(rows, "user"),
    }
    best = max(events(folder / "model", "validation"), key=lambda event: event["group_auc"])
    assert trained["saved_step"] == best["step"]
    options = {"model_dir": folder / "model", "group_by": "user", "slice_by": ["site", "w"]}
    on_dataset = evaluate(**options, data=folder / "valid", report=tmp_path / "report.html")
    for found in (trained, best, on_dataset):
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)

    on_raw = evaluate(**options, data=VALID, baseline=folder / "model")
    site = rows[rows.site == "s3"]
    for found in (on_dataset, on_raw):
        assert found["total_weight"] == rows.w.sum()
        assert found["auc[site=s3]"] == pytest.approx(
            roc_auc_score(site.click, site.score, sample_weight=site.w)
        )
        assert "rows[w=1]" in found
        assert "rows[w=0]" not in found
    assert on_raw["baseline_logloss"] == pytest.approx(expected["logloss"])
    assert "Total weight" in (tmp_path / "report.html").read_text()


def test_the_model_learns_the_weighted_click_rate(trained, folder, tmp_path):
    """Clicks weigh three times as much, so the model overpredicts for rows without the column."""
    assert evaluate(model_dir=folder / "model", data=VALID)["calibration"] == pytest.approx(1, abs=0.15)
    VALID.drop(columns="w").to_csv(tmp_path / "plain.csv", index=False)
    plain = evaluate(model_dir=folder / "model", data=tmp_path / "plain.csv")
    assert plain["calibration"] > 1.6
    assert "total_weight" not in plain


def test_bad_weights_stop_an_evaluation_and_not_a_prediction(trained, folder, tmp_path):
    model = {"model_dir": folder / "model"}
    broken = VALID.assign(w=np.where(VALID.index == 4, -1, VALID.w))
    assert predict(**model, data=broken, output=tmp_path / "scores.csv")["rows"] == 3000
    assert evaluate(**model, data=broken, on_bad_rows="skip")["rows"] == 2999
    for rows, message in [
        (broken, "row 5, column 'w': the weight is -1"),
        (VALID.assign(w=0), "every weight is 0"),
        (VALID.assign(w=VALID.click), "rows with a weight above 0 have label 1"),
    ]:
        with pytest.raises(DataError, match=message):
            evaluate(**model, data=rows)


@pytest.mark.parametrize("part", ["train", "valid"])
def test_bad_weights_in_a_dataset_are_found_before_the_first_step(part, run, folder, tmp_path):
    data = shutil.copytree(folder / part, tmp_path / part)
    for change, message in [
        (with_last(None), "the weight is missing"),
        (lambda w: [0] * len(w), "every weight is 0"),
    ]:
        rewrite_column(data / "part_0.parquet", "w", change)
        with pytest.raises(DataError, match=message):
            train(**{**run, f"{part}_data": data}, model_dir=tmp_path / "model", dry_run=True)


def test_normalised_entropy_picks_the_best_model_and_a_kept_column_groups(run, tmp_path):
    result = train(
        **run, model_dir=tmp_path, metric="normalized_entropy", eval_interval=20, group_by="session"
    )
    best = min(events(tmp_path, "validation"), key=lambda event: event["logloss"])
    assert result["saved_step"] == best["step"]
    rows = VALID.assign(score=Predictor(tmp_path).score(VALID), session=VALID.index % 50)
    constant = log_loss(
        rows.click, np.full(3000, np.average(rows.click, weights=rows.w)), sample_weight=rows.w
    )
    assert result["normalised_entropy"] == pytest.approx(best["logloss"] / constant)
    assert result["group_auc"] == pytest.approx(expected_group_auc(rows, "session"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric", "group_auc"], "Add --group_by"),
        (["--group_by", "device"], "no column 'device'"),
        (["--group_by", "click"], "no value of --group_by has rows of both classes"),
        (["--group_by", "user", "--regression"], "this run is a regression"),
        (["--calibrate", "--regression"], "not to regression"),
        (["--engine", "hugectr"], "HugeCTR has no row weights"),
    ],
)
def test_what_cant_work_is_refused(flags, message, cli, folder):
    cli("train", "-t", folder / "train", "-v", folder / "valid", "--dry_run", *flags).refused(message)
