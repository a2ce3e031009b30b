"""Study files, the search, and studies on this machine."""

import signal
import subprocess
import time

import numpy as np
import pytest

from ctrforge import SettingsError
from inference import evaluate
from tests.support.cloud import ENTRYPOINT
from tests.support.studies import by_model, listed, ranged, write_study
from vertex import tune
from vertex.tuning.search import next_point
from vertex.tuning.study import Study
from vertex.tuning.trials import Trial


def search(file, count, score=lambda point: 0.5, seed=0):
    study, trials = Study.read(file), []
    while len(trials) < count and (point := next_point(study, trials, seed)):
        trials.append(Trial(str(len(trials)), point, "SUCCEEDED", score(point)))
    return [trial.parameters for trial in trials]


@pytest.mark.parametrize(
    ("parameters", "fields", "message"),
    [
        ([], {}, "parameters must be a list"),
        ([ranged("lr", 0, 1, scaleType="UNIT_LOG_SCALE")], {}, "log scale"),
        ([ranged("lr", 1, 0)], {}, "above its maxValue"),
        ([ranged("lr", "fast", 1)], {}, "lr's minValue must be a finite number"),
        ([ranged("dim", 1, 2.5, "integer")], {}, "whole number"),
        ([ranged("--lr", 0, 1)], {}, "without its dashes"),
        ([ranged("lr", 0, 1, scale="log")], {}, "Did you mean scaleType"),
        ([ranged("lr", 0, 1)], {"algorithm": "GRID_SEARCH"}, "can't cover the range of lr"),
        ([ranged("lr", 0, 1)], {"metrics": [{"metricId": "logloss", "goal": "MAXIMIZE"}]}, "goal MINIMIZE"),
        ([ranged("lr", 0, 1)], {"metrics": [{"metricId": "AUC", "goal": "MINIMIZE"}]}, "goal MAXIMIZE"),
        ([ranged("lr", 0, 1)], {"medianAutomatedStoppingSpec": {}}, "--patience"),
        ([ranged("lr", 0, 1), listed("lr", 1)], {}, "lr is a parameter twice"),
        ([by_model(deepfm=listed("dim", 1)), listed("dim", 1)], {}, "dim is a parameter twice"),
        ([listed("dim", 8, 4)], {}, "ascending"),
        ([listed("keep", "best", scaleType="UNIT_LOG_SCALE")], {}, "no scaleType"),
        ([{"parameterId": "lr"}], {}, "exactly one of"),
    ],
)
def test_a_wrong_study_is_named(parameters, fields, message, tmp_path):
    with pytest.raises(SettingsError, match=f"study.yaml: .*{message}"):
        Study.read(write_study(tmp_path, *parameters, **fields))


def test_gclouds_file_and_the_other_spelling_mean_the_same(tmp_path):
    (tmp_path / "job.yaml").write_text("""
        max_trial_count: 5
        study_spec:
          metrics: [{metric_id: AUC, goal: maximize}]
          parameters:
            - {parameter_id: lr, double_value_spec: {min_value: 1e-4, max_value: 1}}
            - {parameter_id: hidden, categorical_value_spec: {values: [[8, 4], 16]}}
    """)
    theirs = Study.read(str(tmp_path / "job.yaml"))
    ours = Study.read(write_study(tmp_path, ranged("lr", 0.0001, 1), listed("hidden", "8,4", "16")))
    assert (theirs.to_json(), theirs.counts) == (ours.to_json(), {"maxTrialCount": 5})


@pytest.mark.parametrize(("scale", "median"), [("LINEAR", 0.5), ("LOG", 0.01), ("REVERSE_LOG", 0.99)])
@pytest.mark.slow
def test_random_points_follow_their_scale(scale, median, tmp_path):
    file = write_study(
        tmp_path, ranged("x", 1e-4, 1, scaleType=f"UNIT_{scale}_SCALE"), algorithm="RANDOM_SEARCH"
    )
    values = np.array([point["x"] for point in search(file, 60)])
    assert ((values >= 1e-4) & (values <= 1)).all()
    assert 0.3 < (values < median).mean() < 0.7


@pytest.mark.parametrize("algorithm", ["GRID_SEARCH", "RANDOM_SEARCH", "ALGORITHM_UNSPECIFIED"])
def test_a_finite_space_is_tried_once_over(algorithm, tmp_path):
    space = by_model(deepfm=listed("dim", 2, 4), dlrm=ranged("dim", 7, 9, "integer"))
    points = search(write_study(tmp_path, space, listed("seed", 0, 1), algorithm=algorithm), 99)
    pairs = [("deepfm", 2), ("deepfm", 4), ("dlrm", 7), ("dlrm", 8), ("dlrm", 9)]
    assert sorted((p["model"], p["dim"], p["seed"]) for p in points) == [
        (*p, s) for p in pairs for s in (0, 1)
    ]


@pytest.mark.slow
def test_the_default_search_beats_the_random_one_and_repeats_with_its_seed(tmp_path):
    def closeness(point):
        return -abs(np.log10(1.001 - point["x"]) + 2)

    def late_median(algorithm):
        space = ranged("x", 0.001, 1, scaleType="UNIT_REVERSE_LOG_SCALE"), listed("y", 1, 2, 3)
        file = write_study(tmp_path, *space, algorithm=algorithm)
        runs = [search(file, 24, closeness, seed) for seed in range(8)]
        assert runs[0][:10] == search(file, 10, closeness) != runs[1][:10]
        return np.median([closeness(point) for points in runs for point in points[12:]])

    assert late_median("ALGORITHM_UNSPECIFIED") > 0.6 * late_median("RANDOM_SEARCH")


@pytest.fixture
def flags(data):
    return ["-t", data / "train", "-v", data / "valid", "--hidden", 8, "--dim", 2, "-b", 128]


@pytest.mark.parametrize(
    ("parameter", "more", "message"),
    [
        (ranged("lr", 0.1, 1), ["--lr", 1], "tunes lr, which the flags fix"),
        (listed("per-gpu-batch-size", 64), [], "tunes per_gpu_batch_size"),
        (listed("dropout", 0.1), ["--dropout_rate", 0.2], "tunes dropout"),
        (listed("dropout", 0.1), ["--model_args", '{"dropout": 0.2}'], "tunes dropout"),
        (ranged("learning_rate", 0.1, 1), [], "there is no flag --learning_rate"),
        (ranged("seed", 0, 9), [], "seed takes whole numbers"),
        (ranged("dropout", 0, 1.5), [], "--dropout=1.5 would fail"),
        (listed("optimizer", "adam", "adamw"), [], "--optimizer=adamw would fail"),
        (ranged("lr", -1, 1), [], "at least 0"),
        (listed("lr", 0.1), ["--model_dir", "m"], "leave --model_dir out"),
        (listed("lr", 0.1), ["-t", "absent"], "absent does not exist"),
    ],
)
def test_mistakes_cost_no_trial(parameter, more, message, cli, flags, tmp_path):
    cli(
        "tune", "--study", write_study(tmp_path, parameter), "--output", tmp_path / "out", "--", *flags, *more
    ).refused(message)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_study_outlives_a_failed_trial_and_a_kill_and_keeps_the_best_model(cli, data, flags, tmp_path):
    out, flags = tmp_path / "out", [*flags, "-i", 1500, "--optimizer", "sgd"]
    file = write_study(tmp_path, listed("lr", 0.001, 0.1, 1e6), algorithm="GRID_SEARCH")
    command = ["tune", "--study", file, "--output", out, "--json", "--", *flags]

    with subprocess.Popen([ENTRYPOINT, *map(str, command)], stderr=subprocess.DEVNULL) as study:
        while not (log := out / "1/trial.log").exists() or "validation AUC" not in log.read_text():
            assert study.poll() is None
            time.sleep(0.02)
        study.send_signal(signal.SIGKILL)
    for _ in range(600):  # the trial, left alone, takes a checkpoint and ends
        if "stopped by SIGTERM" in log.read_text() and not list(out.glob("1/model/.incoming-*")):
            break
        time.sleep(0.05)

    result = cli(*command).json
    assert "resuming from" in log.read_text()
    trials = {trial["parameters"]["lr"]: trial for trial in result["trials"]}
    assert (trials[1e6]["state"], trials[1e6]["auc"]) == ("INFEASIBLE", None)
    assert "diverged" in trials[1e6]["reason"]
    assert result["auc"] == trials[0.1]["auc"] > trials[0.001]["auc"]
    assert (result["parameters"], result["model_dir"]) == ({"lr": 0.1}, str(out / "best"))
    assert evaluate(model_dir=out / "best", data=data / "valid")["auc"] == pytest.approx(result["auc"])

    assert cli(*command).json == result
    assert [line.split()[1] for line in cli(*command[:5], *command[6:]).out.splitlines()[1:4]] == [
        *("succeeded", "succeeded", "infeasible")
    ]
    assert cli(*command, "-b", 128.0).json == result
    cli(*command, "--dim", 3).refused("differs in the trainer's flags, the model")
    cli(*command, "--seed", 1).refused("differs in the trainer's flags")


@pytest.mark.slow
def test_parallel_trials_minimise_a_loss_and_write_to_a_bucket(bucket, narrow_data, flags, tmp_path):
    valid = narrow_data / "valid"
    flags = [*flags, "-t", narrow_data / "train", "-v", valid, "--lr", 0.01]
    file = write_study(
        tmp_path, listed("max_iter", 1, 40), metrics=[{"metricId": "logloss", "goal": "MINIMIZE"}]
    )
    result = tune(study=file, output=bucket / "study", parallel_trial_count=2, flags=flags)
    assert (result["parameters"], result["model_dir"]) == ({"max_iter": 40}, bucket / "study/best")
    assert evaluate(model_dir=result["model_dir"], data=valid)["logloss"] == pytest.approx(result["logloss"])
    assert {"study.json", "1/trial.log", "2/model/manifest.json"} <= set(bucket.names("study/"))


@pytest.mark.slow
def test_enough_failures_end_a_study(cli, flags, tmp_path):
    (tmp_path / "mine.py").write_text("def broken(x, hidden, dim): raise ValueError('not today')")
    command = ["tune", "--study", write_study(tmp_path, ranged("lr", 0.1, 1)), "--output", tmp_path / "out"]
    outcome = cli(
        *command, "--max_failed_trial_count", 2, "--", *flags, "--model", tmp_path / "mine.py:broken"
    )
    outcome.refused("2 of 2 trials failed", "not today", "trial.log", code=1)
