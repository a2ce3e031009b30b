"""`ctrforge pipeline`, on this machine."""

import datetime
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import yaml

from ctrforge import DataError, OutputError, SettingsError
from ctrforge.data import generate
from ctrforge.store.model import SavedModel
from inference import Predictor, evaluate
from tests.support.helpers import ROOT, weight_files
from tests.support.nightly import SMALL_MODEL, write_day
from tests.support.serving import serving, wait_for
from vertex import run_pipeline
from vertex.pipeline import local
from vertex.pipeline.dates import with_date

SPEC = {
    "preprocess": {
        "train": "train-{date}.csv",
        "valid": "valid-{date}.csv",
        "label": "click",
        "categorical": "ad",
    },
    "train": SMALL_MODEL,
    "evaluate": {"min_auc": 0.7, "max_auc_drop": 0.05},
}


def write_spec(**changes):
    content = {name: value for name, value in (SPEC | changes).items() if value is not None}
    with open("spec.yaml", "w") as stream:
        yaml.safe_dump(content, stream)


@pytest.fixture(autouse=True)
def days(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day in range(1, 6):
        write_day(tmp_path, day, shuffled=day == 2)
    write_spec()


def run(day, **settings):
    return run_pipeline(spec="spec.yaml", output="out", date=f"2026-05-{day:02}", **settings)


def in_service():
    return os.readlink("out/current").split("/")[1]


@pytest.mark.slow
def test_a_server_follows_the_models_that_pass_and_a_rollback(cli, tmp_path):
    flags = "pipeline", "--spec", "spec.yaml", "--output", "out", "--json", "--date"
    first = cli(*flags, "2026-05-01").json
    assert first["passed"]
    assert "baseline_auc" not in first
    rows = pd.read_csv("valid-2026-05-03.csv")[:20].to_dict("records")
    with serving("--model_dir", "out/current", "--watch", "--watch_interval", 0.02, "--workers", 1) as server:

        def serves(day):
            expected = pytest.approx(
                list(Predictor(f"out/runs/2026-05-{day:02}/model").score(rows)), abs=1e-6
            )
            return wait_for(lambda: server.predict(rows) == expected)

        stopped = cli(*flags, "2026-05-02")
        result = json.loads(stopped.out)
        assert (stopped.code, result["passed"], in_service()) == (3, False, "2026-05-01")
        assert "--min_auc is 0.7" in (tmp_path / result["report"]).read_text()
        assert serves(1)
        third = cli(*flags, "2026-05-03").json
        assert (
            third["baseline_auc"]
            == evaluate(model_dir=first["in_service"], data="valid-2026-05-03.csv")["auc"]
        )
        assert serves(3)
        assert cli("pipeline", "--output", "out", "--rollback").code == 0
        assert serves(1)
    refused = cli("pipeline", "--output", "out", "--rollback")
    assert (refused.code, "it was the first" in refused.err, in_service()) == (2, True, "2026-05-01")


def test_a_warm_start_extends_the_workflow_in_service_unless_the_design_has_changed(capsys):
    write_spec(warm_start=True)
    first, third = (Predictor(run(day)["in_service"]) for day in (1, 3))
    assert third.vocabulary("ad")[:22] == first.vocabulary("ad")
    assert len(third.vocabulary("ad")) == 26
    assert "starting from out/runs/2026-05-01/model" in capsys.readouterr().err
    write_spec(warm_start=True, train=SMALL_MODEL | {"dim": 3})
    assert run(4)["passed"]
    assert "starting from scratch" in capsys.readouterr().err


def test_a_warm_start_that_learns_nothing_is_not_put_in_service(capsys):
    preprocess = SPEC["preprocess"] | {"valid": "valid-2026-05-01.csv"}
    write_spec(warm_start=True, preprocess=preprocess)
    assert (run(1)["passed"], run(2)["passed"], in_service()) == (True, False, "2026-05-01")
    assert "training has not improved on" in capsys.readouterr().err
    write_spec(warm_start=True, preprocess=preprocess | {"train": "train-{date-1..date}.csv"})
    run(3, dry_run=True)
    assert "trains again on files that the model has seen" in capsys.readouterr().err


def test_a_changed_file_ends_a_warm_start_and_the_resuming_of_a_run(tmp_path, monkeypatch):
    model = tmp_path / "mine.py"
    model.write_text("dim = 2")
    write_spec(train={"model": "mine.py:build"})
    design = local.Spec.read("spec.yaml").design
    model.write_text("dim = 3")
    assert local.Spec.read("spec.yaml").design != design

    manifest = tmp_path / "fitted/workflow/workflow.json"
    manifest.parent.mkdir(parents=True)
    manifest.write_text("{}")
    write_spec(preprocess=SPEC["preprocess"] | {"workflow": "fitted"})
    design = local.Spec.read("spec.yaml").design
    manifest.write_text('{"features": []}')
    assert local.Spec.read("spec.yaml").design != design

    write_spec()
    monkeypatch.setattr(local, "_complete", lambda *_: None)  # leaves each run unfinished
    assert run(1)["run"] == run(1)["run"] == "out/runs/2026-05-01"
    shutil.copy("train-2026-05-03.csv", "train-2026-05-01.csv")
    assert run(1)["run"] == "out/runs/2026-05-01-2"


def test_missing_rows_for_the_gates_are_found_before_training():
    write_spec(evaluate={"data": "absent.csv", "min_auc": 0.7})
    with pytest.raises(DataError, match="absent.csv"):
        run(1)
    assert not os.path.exists("out")


def test_a_column_that_is_gone_stops_only_the_gates_that_compare(capsys):
    run(1)
    for file in ("train-2026-05-03.csv", "valid-2026-05-03.csv"):
        pd.read_csv(file).drop(columns="price").to_csv(file, index=False)
    with pytest.raises(DataError, match="price"):
        run(3)
    write_spec(evaluate={"min_auc": 0.6})
    assert (run(3)["passed"], in_service()) == (True, "2026-05-03")
    assert "are not compared" in capsys.readouterr().err


def test_pruning_spares_the_model_in_service_its_predecessor_and_other_folders(tmp_path):
    write_spec(keep_runs=1)
    (tmp_path / "out/runs/2026-05-01").mkdir(parents=True)
    (tmp_path / "out/runs/2026-05-01/notes.txt").write_text("mine")
    for day in (1, 3, 4, 2, 2):
        run(day)
    assert sorted(os.listdir("out/runs")) == ["2026-05-01", "2026-05-02-2", "2026-05-03", "2026-05-04"]
    shutil.move("out", "moved")
    assert run_pipeline(output="moved", rollback=True)["in_service"] == "moved/runs/2026-05-03/model"
    with pytest.raises(SettingsError, match="has been pruned"):
        run_pipeline(output="moved", rollback=True)


def test_a_rollback_during_a_run_changes_its_baseline(monkeypatch):
    run(1), run(3)
    real, baselines = local.Run.record_evaluation, []

    def record(self, metrics):
        baselines.append(self.replaced)
        if len(baselines) == 1:
            run_pipeline(output="out", rollback=True)
        real(self, metrics)

    monkeypatch.setattr(local.Run, "record_evaluation", record)
    run(4)
    assert (baselines, in_service()) == (["runs/2026-05-03/model", "runs/2026-05-01/model"], "2026-05-04")


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["tune", "auto"])
def test_a_study_or_a_search_can_make_the_model(trainer, tmp_path):
    if trainer == "tune":
        parameter = {"parameterId": "dropout", "doubleValueSpec": {"minValue": 0, "maxValue": 0.2}}
        study = {"metrics": [{"metricId": "AUC", "goal": "MAXIMIZE"}], "parameters": [parameter]}
        (tmp_path / "study.json").write_text(json.dumps(study))
        write_spec(tune={"study": "study.json", "max_trial_count": 1})
    else:
        write_spec(train=None, auto={"time_limit": 1})
    assert run(1)["auc"] == evaluate(model_dir="out/current", data="valid-2026-05-01.csv")["auc"] > 0.7


def kill_twenty_times():
    """Runs in a process of its own, whose forks start at once because all is imported and compiled."""
    run(1)
    shutil.copytree("out", "unbroken", symlinks=True)
    started = time.monotonic()
    run_pipeline(spec="spec.yaml", output="unbroken", date="2026-05-03")
    seconds, generator = time.monotonic() - started, random.Random(0)
    shutil.copytree("out", "before", symlinks=True)
    models = weight_files(Path("before/current")), weight_files(Path("unbroken/current"))
    kills = 0
    while kills < 20:
        shutil.rmtree("out")
        shutil.copytree("before", "out", symlinks=True)
        process = multiprocessing.get_context("fork").Process(target=run, args=[3])
        process.start()
        process.join(generator.uniform(0, 1.3 * seconds))
        process.kill()
        process.join()
        kills += process.exitcode != 0
        SavedModel.find(Path("out/current")).folder.verified_files()
        assert weight_files(Path("out/current")) in models
        if not json.loads(
            next(iter(Path("out").glob("runs/*03/run.json")), Path("unfinished.json")).read_text()
        )["is_finished"]:
            assert run(3)["passed"]
        assert (in_service(), weight_files(Path("out/current"))) == ("2026-05-03", models[1])
        assert run_pipeline(output="out", rollback=True)["in_service"] == "out/runs/2026-05-01/model"


@pytest.mark.slow
def test_killed_at_twenty_random_moments_it_leaves_a_whole_model_and_then_finishes(tmp_path):
    write_spec(warm_start=True, train=SMALL_MODEL | {"snapshot_interval": 10, "threads": 1})
    (tmp_path / "unfinished.json").write_text('{"is_finished": false}')
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import {__name__} as t; t.kill_twenty_times()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "resuming out/runs/2026-05-03" in result.stderr


@pytest.mark.slow
def test_the_example_runs(cli, tmp_path):
    (tmp_path / "logs").mkdir()
    for day in range(1, 5):
        generate(rows=8000, seed=day, output=f"logs/2026-05-{day:02}.tsv")
    outcome = cli(
        "pipeline",
        "--spec",
        ROOT / "examples/pipeline.yaml",
        "--output",
        "out",
        "--date",
        "2026-05-05",
        "--json",
    )
    assert (outcome.code, outcome.json["passed"], in_service()) == (0, True, "2026-05-05")
    assert "read 24,000 rows from 3 files" in outcome.err


def test_a_stored_run_is_a_baseline_and_is_rolled_back_to(tmp_path):
    samples = ROOT / "tests/data/formats"
    shutil.copytree(samples / "v1/model", "out/runs/2026-05-01/model")
    shutil.copy(samples / "run-v1.json", "out/runs/2026-05-01/run.json")
    os.symlink("runs/2026-05-01/model", "out/current")
    raw = str(samples / "raw.csv")
    write_spec(
        preprocess={"train": raw, "valid": raw, "label": "clicked"}, evaluate={"max_auc_drop": 1}, keep_runs=1
    )
    assert run(2)["baseline_auc"] == json.loads((samples / "v1/model/metrics.json").read_text())["auc"]
    assert run_pipeline(output="out", rollback=True)["in_service"] == "out/runs/2026-05-01/model"
    assert local.Run.read("out", "2026-05-01").is_finished


def test_dates():
    given = {
        "a": ["x/{date-2..date}/{date-2..date:%d}", "{date+1:%Y%m%d} {other}"],
        "b": "{date-30..date:%m}",
        "c": 1,
    }
    days = ["x/2024-02-28/28", "x/2024-02-29/29", "x/2024-03-01/01"]
    assert with_date(given, datetime.date(2024, 3, 1)) == {
        "a": [*days, "20240302 {other}"],
        "b": ["01", "02", "03"],
        "c": 1,
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evalute": {}}, "no section 'evalute'. Did you mean evaluate"),
        ({"train": [1]}, "`train` must be a mapping"),
        ({"train": {"model_dir": "m"}}, "the pipeline supplies `model_dir` in `train`"),
        (
            {"train": {"learning_rate": 1}},
            "spec.yaml, in `train`: there is no setting 'learning_rate'. Did you mean lr",
        ),
        ({"evaluate": {"min_auc": 70}}, "in `evaluate`: --min_auc is in AUC's units"),
        ({"auto": {}}, "`auto` takes the place of `train`"),
        ({"preprocess": {"train": "a", "label": "y"}}, "no rows for validation"),
        ({"preprocess": {"train": "a", "label": "y", "valid_fraction": 0.1}}, "`evaluate` needs raw rows"),
        (
            {"preprocess": {"train": "{date - 1}", "valid": "a", "label": "y"}},
            "the date in '{date - 1}' can't be read",
        ),
        (
            {"preprocess": {"train": "{date..date-1}", "valid": "a", "label": "y"}},
            "from the earlier day to the later",
        ),
        ({"preprocess": SPEC["preprocess"] | {"regression": True}}, "--min_auc is about AUC"),
        ({"time_zone": "Paris"}, "no time zone 'Paris'"),
    ],
)
def test_a_mistake_in_any_section_is_found_before_the_first_step(changes, message):
    write_spec(**changes)
    with pytest.raises(SettingsError, match=message):
        run(1)
    assert not os.path.exists("out")


def test_a_current_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "out/current").mkdir(parents=True)
    with pytest.raises(OutputError, match="is not a pipeline's link"):
        run(1)
    assert run(1, dry_run=True)["preprocess"]["train"] == "train-2026-05-01.csv"
