"""The flags for regularization and for the embeddings' own rate and initial values."""

import json

import numpy as np
import pytest

from ctrforge import SettingsError
from ctrforge import graph as g
from ctrforge.store.model import SavedModel
from inference import evaluate
from tests.support.helpers import events
from tests.support.launching import as_flags
from trainer import train

FLAGS = {
    "embedding_l2": 0.01,
    "weight_decay": 0.5,
    "ema_decay": 0.9,
    "embedding_init": 0.0,
    "embedding_lr": 0.5,
}


@pytest.fixture
def brief(small):
    return {**small, "max_iter": 3, "preflight": False}


def weights_after(settings, folder, **changes):
    train(**{**settings, **changes}, model_dir=folder, restart=True)
    return SavedModel.find(folder).weights()


@pytest.mark.slow
def test_the_embeddings_have_their_own_initial_values_and_rate(brief, tmp_path):
    """With SGD, one step moves each weight in proportion to its rate, which the warm-up halves here."""
    settings = {**brief, "optimizer": "sgd", "max_iter": 1, "warmup_steps": 2, "embedding_init": 0.002}
    start = weights_after(settings, tmp_path, lr=0)
    assert 0.00199 < np.abs(start.tables[0].vectors).max() <= 0.002
    shared = weights_after(settings, tmp_path, lr=1)
    own = weights_after(settings, tmp_path, lr=1, embedding_lr=3)
    assert own.dense.tobytes() == shared.dense.tobytes()
    first, with_shared, with_own = (weights.tables[0].vectors for weights in (start, shared, own))
    np.testing.assert_allclose(with_own - first, 3 * (with_shared - first), rtol=1e-4, atol=1e-8)


@pytest.mark.slow
def test_validation_snapshots_and_the_saved_model_all_use_the_average(small, tmp_path):
    settings = {**small, "max_iter": 10, "eval_interval": 10, "batch_norm": True}
    plain = train(**settings, model_dir=tmp_path / "plain")
    folder = tmp_path / "averaged"
    train(**settings, model_dir=folder, ema_decay=0.9, snapshot_interval=10)
    (validation,) = events(folder, "validation")
    assert validation["logloss"] != pytest.approx(plain["logloss"], abs=1e-4)
    for model in (folder, folder / "checkpoints/snapshot-00000010"):
        found = evaluate(model_dir=model, data=small["valid_data"])
        assert found["logloss"] == pytest.approx(validation["logloss"], abs=1e-6)


def test_a_warm_start_begins_its_average_at_the_old_weights(brief, model, tmp_path):
    old = SavedModel.find(model).weights()
    new = weights_after(brief, tmp_path, init_from=model, lr=0, ema_decay=0.9)
    assert new.dense.tobytes() == old.dense.tobytes()
    assert new.tables[0].vectors.tobytes() == old.tables[0].vectors.tobytes()


@pytest.mark.slow
def test_a_checkpoint_is_refused_if_a_flag_was_added_or_dropped(brief, tmp_path):
    for folder, then, now, version in [("added", {}, FLAGS, 1), ("dropped", FLAGS, {}, 2)]:
        train(**brief, **then, model_dir=tmp_path / folder, snapshot_interval=2)
        record = tmp_path / folder / "checkpoints/snapshot-00000002/checkpoint.json"
        assert json.loads(record.read_text())["format_version"] == version
        with pytest.raises(SettingsError, match="is from another run") as refusal:
            train(**brief, **now, model_dir=tmp_path / folder)
        for name in FLAGS:
            assert f"--{name} ({then.get(name)} then, {now.get(name)} now)" in str(refusal.value)


@pytest.mark.parametrize("name", FLAGS)
def test_hugectr_refuses_each_flag_by_name(name, cli, small, tmp_path):
    flags = as_flags({key: small[key] for key in ("train_data", "valid_data")} | {name: FLAGS[name]})
    outcome = cli("train", *flags, "--model_dir", tmp_path, "--engine=hugectr", "--gpus=[[0]]", "--dry_run")
    outcome.refused(f"HugeCTR has no --{name}", "--engine embedded")


def without_embeddings(x):
    return g.linear(x.dense, 1)


def without_matrices(x):
    return g.reduce_sum(g.flatten(g.embedding(x.sparse, 1)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ema_decay": 1}, "ema_decay must be at least 0 and below 1"),
        ({"embedding_l2": -1}, "--embedding_l2 must be at least 0"),
        ({"weight_decay": 10, "lr": 0.1}, "would erase the weights"),
        ({"model": without_embeddings, "embedding_init": 0}, "--embedding_init applies to embeddings"),
        ({"model": without_matrices, "weight_decay": 0.1}, "--weight_decay applies to"),
    ],
)
def test_a_senseless_value_is_refused(settings, message, data, tmp_path):
    with pytest.raises(SettingsError, match=message):
        train(train_data=data / "train", valid_data=data / "valid", model_dir=tmp_path, **settings)
