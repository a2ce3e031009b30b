"""Count and target encoding."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import TargetEncoder

from ctrforge import DataError
from preprocess import JoinGroupby, TargetEncoding, Workflow, preprocess
from preprocess.readers import partitions
from tests.support.derived import log
from tests.support.tables import rows_of
from trainer import train


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns the only feature of the training rows, and that of the validation rows."""
    monkeypatch.setattr(partitions, "_BLOCK_ROWS", 170)

    def run(table, features, valid=None, **workflow):
        workflow = Workflow(features, label="click", **workflow)
        valid = table if valid is None else valid
        result = preprocess(train=table, valid=valid, workflow=workflow, output=tmp_path, shuffle=False)
        (name,) = result["columns"]
        return [rows_of(tmp_path / part)[name].to_numpy() for part in ("train", "valid")]

    return run


@pytest.mark.parametrize("target", ["binary", "continuous"])
def test_other_rows_get_the_target_encoding_of_scikit_learn(target, run):
    table, valid = log(300), log(300, seed=1)
    if target == "continuous":
        table["click"] = table["price"]
    features = [["user", "site"]] >> TargetEncoding("click", p_smooth=7)
    _, found = run(table, features, valid, regression=target == "continuous")
    keys = [(rows["user"].astype(str) + rows["site"].fillna("")).to_frame() for rows in (table, valid)]
    assert not keys[1][0].isin(keys[0][0]).all()
    expected = TargetEncoder(target_type=target, smooth=7.0).fit(keys[0], table["click"]).transform(keys[1])
    np.testing.assert_allclose(found, expected[:, 0], rtol=1e-6)


def test_a_training_row_gets_the_mean_of_the_other_folds(run):
    table = log(500)
    # With one category, a row's value is the mean label outside its fold, which tells the folds apart.
    marked = table.assign(user=0, click=table["price"])
    folds, _ = run(marked, "user" >> TargetEncoding("click", kfold=4), regression=True)
    assert len(set(folds)) == 4
    found, _ = run(table, "user" >> TargetEncoding("click", kfold=4, p_smooth=3))
    for fold in set(folds):
        own, others = table[folds == fold], table[folds != fold]
        expected = TargetEncoder(smooth=3.0).fit(others[["user"]], others["click"]).transform(own[["user"]])
        np.testing.assert_allclose(found[folds == fold], expected[:, 0], rtol=1e-6)


@pytest.mark.parametrize("time", [None, "time"])
def test_a_row_never_sees_its_own_label(time, run):
    table = log(400)
    features = "item" >> TargetEncoding("click", time=time, periods=8)
    before, _ = run(table, features)
    for row in (0, 399, table["time"].idxmin(), table["time"].idxmax()):
        after, _ = run(table.assign(click=table["click"] ^ (table.index == row)), features)
        assert after[row] == before[row]
        assert (after != before).any()


def test_by_time_a_row_gets_the_mean_of_the_earlier_periods(run):
    table = log(400).assign(time=np.random.default_rng(0).permutation(np.arange(400) % 4))
    found, _ = run(table, "user" >> TargetEncoding("click", p_smooth=2, time="time", periods=4))
    for row in table.itertuples():
        earlier = table["click"][(table["user"] == row.user) & (table["time"] < row.time)]
        prior = table["click"][table["time"] != row.time].mean()
        assert found[row.Index] == pytest.approx((earlier.sum() + 2 * prior) / (len(earlier) + 2))
    with pytest.raises(DataError, match="nearly all rows have the same 'time'"):
        run(table.assign(time=1), "user" >> TargetEncoding("click", time="time"))


def test_counts_are_those_of_pandas(run):
    table, valid = log(200), log(200, seed=1)
    found = run(table, [["user", "site"]] >> JoinGroupby(), valid)
    counts = table.value_counts(["user", "site"], dropna=False).reset_index()
    for rows, values in zip((table, valid), found, strict=True):
        assert values.tolist() == rows.merge(counts, how="left")["count"].fillna(0).tolist()
    own, other = run(table, [["user", "site"]] >> JoinGroupby(leave_one_out=True), valid)
    assert (own.tolist(), other.tolist()) == ((found[0] - 1).tolist(), found[1].tolist())


@pytest.mark.parametrize("rate", [1, 0.5])
def test_reusing_the_workflow_on_its_own_rows_gets_a_warning(rate, run, tmp_path, cli):
    run(log(200), "user" >> TargetEncoding("click"))
    for rows, is_warned in ((200, True), (150, False)):
        log(rows).to_parquet(tmp_path / "log.parquet")
        files = ["--train", tmp_path / "log.parquet", "--negative_rate", rate, "--output", tmp_path / "again"]
        assert ("sees its own label" in cli("preprocess", *files, "--workflow", tmp_path).err) == is_warned


@pytest.mark.slow
def test_an_id_with_random_labels_gains_nothing(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"id": random.integers(0, 10_000, 30_000), "click": random.integers(0, 2, 30_000)})
    workflow = Workflow("id" >> TargetEncoding("click", p_smooth=1), label="click")
    preprocess(train=table, valid_fraction=0.3, workflow=workflow, output=tmp_path)
    assert roc_auc_score(table["click"], table.groupby("id")["click"].transform("mean")) > 0.75
    for part in ("train", "valid"):
        rows = rows_of(tmp_path / part)
        assert roc_auc_score(rows["click"], rows["TE_id_click"]) == pytest.approx(0.5, abs=0.02)
    folders = {"train_data": tmp_path / "train", "valid_data": tmp_path / "valid"}
    result = train(**folders, model_dir=tmp_path / "model", hidden=[8], max_iter=40, lr=0.01)
    assert result["auc"] == pytest.approx(0.5, abs=0.02)
