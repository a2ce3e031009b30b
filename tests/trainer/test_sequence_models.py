"""Training models that read a history, from the raw log on."""

import numpy as np
import pyarrow as pa
import pytest

from preprocess import preprocess
from tests.support.helpers import events, weight_files
from trainer import train

SMALL = {"model": "din", "dim": 8, "attention_hidden": [8], "hidden": [8], "batch_size": 64}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A log in which an item is clicked if the history has it. Neither column tells anything alone."""
    random = np.random.default_rng(0)
    drawn = random.permuted(np.tile(np.arange(60), (3000, 1)), axis=1)
    clicks = random.integers(2, size=3000)
    items = np.where(clicks, drawn[np.arange(3000), random.integers(4, size=3000)], drawn[:, 4])
    log = pa.table({"click": clicks, "item": items, "history": drawn[:, :4].tolist()})
    folder = tmp_path_factory.mktemp("histories")
    made = preprocess(
        train=log[:2500], valid=log[2500:], label="click", sequence="history:item", output=folder
    )
    return {"train_data": made["train"], "valid_data": made["valid"]}


@pytest.mark.slow
def test_the_default_patience_outlasts_a_slow_start(data, tmp_path):
    slow = {**data, **SMALL, "lr": 0.001}
    impatient = train(**slow, patience=4, model_dir=tmp_path / "impatient")
    patient = train(**slow, target=0.75, model_dir=tmp_path / "patient")
    assert impatient["auc"] < 0.6
    assert patient["auc"] >= 0.75


@pytest.mark.slow
def test_a_run_resumes_exactly_and_starts_another(data, tmp_path):
    settings = {**data, **SMALL, "dropout": 0.25, "keep": "last", "eval_interval": 5}
    whole = train(**settings, max_iter=20, model_dir=tmp_path / "whole")
    for steps in (10, 20):
        train(**settings, max_iter=steps, snapshot_interval=10, model_dir=tmp_path / "resumed")
    assert events(tmp_path / "resumed", "start")[-1]["step"] == 10
    resumed = weight_files(tmp_path / "resumed")
    assert weight_files(tmp_path / "whole").items() <= resumed.items()
    train(**settings, init_from=tmp_path / "whole", max_iter=1, model_dir=tmp_path / "warm")
    assert events(tmp_path / "warm", "validation")[0]["auc"] == pytest.approx(whole["auc"])
