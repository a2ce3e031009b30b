# ruff: noqa: F811
"""The gates on log loss and calibration, baselines from a column, and segments by day."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ctrforge import DataError
from ctrforge.metrics import spool
from inference import Predictor, evaluate
from preprocess import preprocess
from tests.support.scored import ranked, shop, spending, two_labels  # noqa: F401


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(spool, "CHUNK_ROWS", 170)
    monkeypatch.setattr("inference.scoring.feeds._PIECE_ROWS", 90)


@pytest.fixture
def rows(shop):
    """The validation rows, with the model's `score` and a `rival`'s."""
    rows = pd.read_csv(shop / "valid.csv")
    rival = 1 / (1 + np.exp(1.5 - np.sin(rows.user)))
    return rows.assign(score=Predictor(shop / "model").score(rows), rival=rival)


@pytest.fixture
def run(cli, shop, tmp_path):
    def run(rows, *flags):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        return cli("evaluate", "--model_dir", shop / "model", "--data", tmp_path / "rows.csv", *flags)

    return run


def test_the_gates_on_log_loss_and_calibration_switch_at_their_limits(run, rows):
    rise = log_loss(rows.clicked, rows.score) - log_loss(rows.clicked, rows.rival)
    error = abs(rows.score.mean() / rows.clicked.mean() - 1)
    for margin, code in ((1e-5, 0), (-1e-5, 3)):
        for gate in (f"--max_logloss_rise={rise + margin}", f"--max_calibration_error={error + margin}"):
            outcome = run(rows, "--baseline_column", "rival", gate, "--json")
            assert (outcome.code, json.loads(outcome.out)["passed"]) == (code, not code)
            assert (gate.partition("=")[0] in outcome.err) == bool(code)


def test_overprediction_passes_the_auc_gate_and_fails_the_calibration_gate(shop, rows):
    rare_clicks = rows[(rows.clicked == 0) | (rows.index % 4 == 0)]
    flags = {"model_dir": shop / "model", "data": rare_clicks}
    assert evaluate(**flags, min_auc=0.6)["passed"]
    assert not evaluate(**flags, min_auc=0.6, max_calibration_error=0.5)["passed"]
    rare_misses = rows[(rows.clicked == 1) | (rows.index % 8 == 0)]
    found = evaluate(model_dir=shop / "model", data=rare_misses, max_calibration_error=0.2)
    assert (found["calibration"] < 0.8, found["passed"]) == (True, False)


def test_a_column_of_scores_gives_all_that_its_model_gives(shop, two_labels, rows, tmp_path):
    column = "<img src=x onerror=alert(1)>"
    rows[column] = Predictor(two_labels / "model").score(rows)[:, 1].astype(float)
    flags = {"model_dir": shop / "model", "slice_by": "stars", "group_by": "user"}
    flags |= {"max_auc_drop": 0.1, "max_logloss_rise": 0.1}
    expected = evaluate(**flags, data=rows, baseline=two_labels / "model")
    assert expected["baseline_auc"] == pytest.approx(roc_auc_score(rows.clicked, rows[column]))
    assert {"baseline_group_auc", "auc_difference_low[stars=1]", "passed"} <= set(expected)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    for data in (rows, tmp_path / "rows.csv"):
        found = evaluate(**flags, data=data, baseline_column=column, report=tmp_path / "report.html")
        assert found == pytest.approx(expected, rel=1e-5)
    page = (tmp_path / "report.html").read_text()
    assert "the scores in &lt;img" in page
    assert "Against the baseline" in page
    assert "<img" not in page


def test_a_dataset_has_the_scores_and_times_that_were_kept(cli, shop, rows, tmp_path):
    rows["ts"] = 1_717_200_000 + 86_400 * (rows.index % 2)
    preprocess(valid=rows, workflow=shop / "data/workflow", keep_columns="rival,ts", output=tmp_path)
    command = ["evaluate", "--model_dir", shop / "model", "--data", tmp_path / "valid", "--baseline_column"]
    found = cli(*command, "rival", "--slice_by", "ts", "--json").json
    second = rows[1::2]
    assert found["baseline_auc[ts=2024-06-02]"] == pytest.approx(roc_auc_score(second.clicked, second.rival))
    cli(*command, "price").refused("'price' is a feature", "Give the raw files")
    cli(*command, "score").refused("no column 'score'", "--keep_columns")


def test_each_label_has_its_own_column_and_gate(cli, two_labels, rows):
    flags = {"model_dir": two_labels / "model", "data": rows, "baseline_column": ["rival", "score"]}
    found = evaluate(**flags)
    assert [found["baseline_logloss/bought"], found["baseline_logloss/clicked"]] == pytest.approx(
        [log_loss(rows.bought, rows.rival), log_loss(rows.clicked, rows.score)], rel=1e-5
    )
    assert not evaluate(**flags, max_logloss_rise=found["logloss"] - found["baseline_logloss"])["passed"]
    command = ["evaluate", "--model_dir", two_labels / "model", "--data", two_labels / "valid.csv"]
    cli(*command, "--baseline_column", "age").refused("one column of scores for each label")


def test_regression_takes_any_scores_and_the_calibration_gate(cli, spending, rows):
    flags = {"model_dir": spending / "model", "baseline_column": "age"}
    found = evaluate(**flags, data=rows, max_calibration_error=0)
    assert found["baseline_rmse"] == pytest.approx(np.sqrt(((rows.age - rows.spent) ** 2).mean()))
    assert not found["passed"]
    for gate, limit in {
        "max_rmse": found["rmse"],
        "max_rmse_rise": found["rmse"] - found["baseline_rmse"],
    }.items():
        passes = [
            evaluate(**flags, data=rows, **{gate: limit + margin})["passed"] for margin in (1e-4, -1e-4)
        ]
        assert passes == [True, False]
    with pytest.raises(DataError, match="mean of 'spent', which is not above 0"):
        evaluate(**flags, data=rows.assign(spent=0), max_calibration_error=0.1)
    command = ["evaluate", "--model_dir", spending / "model", "--data", spending / "valid.csv"]
    cli(*command, "--baseline_column", "age", "--max_logloss_rise", 0).refused("is a regression model")


def test_ranking_takes_any_scores_and_no_calibration_gate(cli, ranked, tmp_path):
    random = np.random.default_rng(0)
    rival = random.normal(size=(30, 20)) * 9
    rows = {"user": np.arange(30).repeat(20), "item": random.integers(60, size=600)}
    rows = pd.DataFrame({**rows, "label": [1, *[0] * 19] * 30, "rival": rival.ravel()})
    found = evaluate(
        model_dir=ranked / "model", data=rows, baseline_column="rival", report=tmp_path / "r.html"
    )
    assert found["baseline_hr@10"] == pytest.approx(((rival[:, 1:] > rival[:, :1]).sum(1) < 10).mean())
    command = ["evaluate", "--model_dir", ranked / "model", "--data", ranked / "lists.txt"]
    cli(*command, "--max_calibration_error", 0.1).refused("is a ranking model")


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "score is missing"), (1.5, "must be a probability"), ("high", "'high' is no score")],
)
def test_a_bad_score_is_named_with_its_row(run, rows, value, message):
    rows["rival"] = [*rows.rival[:400], value, *rows.rival[401:]]
    run(rows, "--baseline_column", "rival", "--batch_size", 50).refused("row 401, column 'rival'", message)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max_logloss_rise", 0.01], "Add --baseline or --baseline_column"),
        (["--baseline_column", "rival", "--baseline", "x"], "Give one of them"),
        (["--baseline_column", "rivl"], "has no column 'rivl'"),
        (["--max_calibration_error=-0.1"], "at least 0"),
        (["--seed", 1], "Add --importance"),
        (["--importance_rows", 100], "Add --importance"),
    ],
)
def test_mistakes_are_named(run, rows, flags, message):
    run(rows, *flags).refused(message)


def moments(count, days):
    seconds = np.random.default_rng(1).integers(days * 86_400, size=count)
    return pd.Series(pd.Timestamp("2024-05-30") + pd.to_timedelta(seconds, "s"))


def unix_seconds(times):
    return (times - pd.Timestamp("1970-01-01")) // pd.Timedelta("1s")


SPELLINGS = {
    "typed": lambda times: times,
    "typed with a zone": lambda times: times.dt.tz_localize("Asia/Tokyo"),
    "dates": lambda times: times.dt.date,
    "text": lambda times: times.dt.strftime("%Y-%m-%dT%H:%M:%S.250-07:00"),
    "seconds": unix_seconds,
    "milliseconds": lambda times: unix_seconds(times) * 1000.0,
    "nanoseconds": lambda times: unix_seconds(times) * 10**9,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_time_column_slices_by_day(shop, rows, tmp_path, spelling):
    times = moments(len(rows), 3)
    rows["eventTime"] = SPELLINGS[spelling](times)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    expected = {}
    for day, subset in rows.groupby(times.dt.date):
        expected[f"auc[eventTime={day}]"] = pytest.approx(roc_auc_score(subset.clicked, subset.score))
    for data in (rows, tmp_path / "rows.csv"):
        found = evaluate(model_dir=shop / "model", data=data, slice_by="eventTime", batch_size=50)
        assert [item for item in found.items() if item[0].startswith("auc[")] == list(expected.items())


def test_early_days_strays_and_missing_times_get_segments(shop, rows, monkeypatch):
    monkeypatch.setattr("inference.evaluation.days.MAX_DAYS", 2)
    rows["shown"] = (
        [None] * 200 + ["2024-02-30 10:00", "soon"] + [f"2024-03-0{1 + n % 6} 10:00" for n in range(498)]
    )
    found = evaluate(model_dir=shop / "model", data=rows, slice_by="shown", batch_size=50)
    assert {key: count for key, count in found.items() if key.startswith("rows[")} == {
        "rows[shown before 2024-03-05]": 332,
        "rows[shown=2024-03-05]": 83,
        "rows[shown=2024-03-06]": 83,
        "rows[shown is other]": 2,
        "rows[shown is missing]": 200,
    }


def test_large_ids_and_small_durations_are_no_times(shop, rows):
    rows = rows.assign(account=1_717_200_000 + rows.index % 2, watch_time=rows.index % 2)
    found = evaluate(model_dir=shop / "model", data=rows, slice_by=["account", "watch_time"])
    assert found["rows[account=1717200001]"] == found["rows[watch_time=1]"] == 350
