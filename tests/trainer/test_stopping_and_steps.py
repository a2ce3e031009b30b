"""What picks the best model, ends a run and shapes its steps."""

import json

import numba
import numpy as np
import pytest
import torch

from ctrforge import SettingsError
from ctrforge.optimizer import Optimizer
from tests.support.graphs import declared_case
from tests.support.helpers import as_batch, events, make_network, random_table, save_network
from tests.support.oracle import Oracle
from trainer import train


@pytest.mark.parametrize("tuned", [False, True], ids=["reference", "tuned"])
@pytest.mark.parametrize("name", ["deepfm, multi-hot", "three axes", "experts", "regression", "weightless"])
def test_accumulating_batches_equals_one_large_batch(name, tuned, tmp_path):
    declared, schema = declared_case(name, 0.25)
    found = []
    for parts in (1, 4):
        network = make_network(declared, tuned, Optimizer("nesterov"), accumulation=parts)
        losses = [
            network.train(as_batch(random_table(schema, 36, n), declared.schema), 0.02) for n in range(9)
        ]
        found.append([*losses, *Oracle(save_network(network, declared.schema, tmp_path)).parameters])
    np.testing.assert_allclose(*found, atol=2e-6)


def test_accumulate_batches_equals_one_large_batch_from_the_flag(small, tmp_path):
    whole = train(**small, model_dir=tmp_path / "a")
    parts = train(**{**small, "per_gpu_batch_size": 32}, accumulate_batches=4, model_dir=tmp_path / "b")
    assert (parts["logloss"], parts["epochs"]) == pytest.approx((whole["logloss"], whole["epochs"]), rel=1e-4)


@pytest.mark.parametrize(("metric", "choose"), [("AUC", max), ("log_loss", min), ("accuracy", max)])
def test_the_metric_picks_the_model_and_goes_to_tuning(metric, choose, small, tmp_path, monkeypatch):
    monkeypatch.setenv("CLOUD_ML_HP_METRIC_FILE", str(tmp_path / "reports"))
    result = train(**{**small, "max_iter": 120}, metric=metric, eval_interval=10, model_dir=tmp_path / "m")
    name = metric.lower().replace("_", "")
    best = choose(events(tmp_path / "m", "validation"), key=lambda event: event[name])
    assert result["saved_step"] == result["best_step"] == best["step"]
    assert result[name] == pytest.approx(best[name])
    assert (result["best_epoch"], result["time_to_best"]) == pytest.approx(
        (best["epoch"], best["seconds"]), abs=0.5
    )
    assert (
        float(json.loads((tmp_path / "reports").read_text().splitlines()[-1])[name.upper()]) == result[name]
    )


def test_a_target_ends_the_run_and_early_steps_are_not_evaluated(small, tmp_path):
    settings = {**small, "eval_interval": 5, "metric": "logloss"}
    missed = train(**settings, target=0.01, eval_start_epoch=0.3, model_dir=tmp_path / "a")
    history = events(tmp_path / "a", "validation")
    assert [event["step"] for event in history] == [10, 15, 20, 25, 30]
    assert missed["time_to_target"] is None
    first = next(event for event in history if event["logloss"] <= history[1]["logloss"])
    reached = train(**settings, target=history[1]["logloss"], eval_start=7, model_dir=tmp_path / "b")
    assert reached["steps"] == first["step"]
    assert 0 < reached["time_to_target"] < reached["seconds"]


def test_the_optimizers_flags_reach_the_model(small, tmp_path):
    train(**small, beta1=0.5, beta2=0.75, epsilon=0.125, model_dir=tmp_path)
    stored = json.loads((tmp_path / "deepfm.json").read_text())["layers"][1]["optimizer"]
    assert stored["adam_hparam"] == {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.125}


def test_the_evaluation_batch_and_the_threads_are_settable(small, tmp_path):
    before = torch.get_num_threads()
    other = 1 if before > 1 else min(2, numba.config.NUMBA_NUM_THREADS)
    train(**small, eval_batch_size=50, max_eval_batches=3, threads=other, model_dir=tmp_path)
    assert events(tmp_path, "validation")[0]["rows"] == 150
    assert events(tmp_path, "start")[0]["hardware"]["threads"] == other
    assert torch.get_num_threads() == numba.get_num_threads() == before


@pytest.mark.slow
def test_compiling_makes_one_graph_and_changes_nothing(small, tmp_path, monkeypatch):
    graphs, real = [], torch.compile
    monkeypatch.setattr("ctrforge.engines.embedded.engine.check_compiler", lambda *arguments, **named: None)

    def backend(graph, inputs):  # the real one needs a minute and a C++ compiler
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend=backend, **options)
    )
    compiled = train(**small, compile=True, model_dir=tmp_path / "a")
    assert len(graphs) == 1
    assert compiled["logloss"] == pytest.approx(
        train(**small, kernels="reference", model_dir=tmp_path / "b")["logloss"]
    )


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"metric": "f1"}, "--metric must be auc"),
        ({"metric": "hr@10"}, "no --metric hr@10"),
        ({"metric": "hr@10", "topk": 5}, "disagree"),
        ({"metric": "auc/label"}, "needs several labels"),
        ({"target": 76}, "AUC can never be 76"),
        ({"optimizer": "sgd", "beta1": 0.5}, "--beta1 applies to --optimizer adam"),
        ({"beta2": 1}, "beta2 must be"),
        ({"throughput_warmup": 30}, "covers all 30 steps"),
        ({"profile_steps": 3}, "--profile only"),
        *(
            ({"engine": "hugectr", name: value}, f"--{name}")
            for name, value in {
                "accumulate_batches": 2,
                "compile": True,
                "profile": True,
                "metric": "accuracy",
                "threads": 1,
            }.items()
        ),
    ],
)
def test_conflicting_stopping_and_step_settings_are_refused(more, message, small):
    with pytest.raises(SettingsError, match=message):
        train(**small, **more, dry_run=True)
