"""Preprocessing labels of two tasks, and labels that some rows lack."""

import json

import numpy as np
import pandas as pd
import pytest

from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.errors import DataError, SettingsError
from preprocess import TargetEncoding, Workflow, preprocess
from tests.support.funnel import funnel

LOG = funnel(600)[0]
LABELS = ["click", "buy", "spend"]
MIXED = {"label": LABELS, "regression_labels": "spend", "shuffle": False}


def rows_of(folder):
    return pd.read_parquet(folder / "train/part_0.parquet")


def test_labels_keep_their_values_and_gaps(cli, tmp_path):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    words = ["--train", tmp_path / "log.csv", "--output", tmp_path / "out", "--shuffle", "false", "--json"]
    outcome = cli("preprocess", *words, "--label", *LABELS, "--regression_labels", "Spend")
    assert outcome.json["train_rows_without/buy"] == (LOG["click"] == 0).sum()
    assert "is known wherever 'click' is 1" in outcome.err
    assert "warning" not in outcome.err

    data = Dataset.open(tmp_path / "out/train")
    schema = data.schema()
    assert list(map(schema.task_of, LABELS)) == ["binary", "binary", "regression"]
    assert schema.known_after == {"buy": "click", "spend": "buy"}
    assert schema.positive_rates == pytest.approx(LOG[LABELS[:2]].mean().to_dict())
    np.testing.assert_array_equal(next(Reader(data, schema).once(600)).labels, LOG[LABELS].astype(np.float32))
    preprocess(train=LOG, workflow=tmp_path / "out", output=tmp_path / "again")
    assert Dataset.open(tmp_path / "again/train").schema() == schema


def test_complete_binary_labels_keep_the_first_format(tmp_path):
    preprocess(train=LOG.fillna(0), label=LABELS[:2], drop="spend", output=tmp_path)
    assert json.loads((tmp_path / "train/_manifest.json").read_text())["format_version"] == 1


@pytest.mark.parametrize("is_zero_unclicked", [False, True])
def test_a_gap_that_no_label_explains_is_warned_of(is_zero_unclicked, tmp_path, capsys):
    log = LOG.fillna({"buy": 0}) if is_zero_unclicked else LOG.copy()
    log.loc[log.index[log["click"] == 1][:3], "buy"] = np.nan
    preprocess(train=log, label=LABELS[:2], drop="spend", output=tmp_path)
    found = "missing in 3 of 600 train rows." if is_zero_unclicked else "among them 3 in which 'click' is 1."
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert found in warning
    assert bool(Dataset.open(tmp_path / "train").schema().known_after) != is_zero_unclicked


def test_a_row_without_any_label_is_a_bad_row(tmp_path):
    log = LOG.astype({"click": float})
    log.loc[4, LABELS] = np.nan
    with pytest.raises(DataError, match=r"row 5.*so is every other label"):
        preprocess(train=log, **MIXED, output=tmp_path)
    assert preprocess(train=log, **MIXED, output=tmp_path, on_bad_rows="skip")["train_rows"] == 599


@pytest.mark.parametrize(
    ("log", "settings", "message"),
    [
        (LOG, {"label": "buy"}, "the label is missing, but must be 0 or 1"),
        (LOG, {"label": LABELS}, "preprocess with --regression_labels"),
        (LOG, {**MIXED, "regression_labels": "price"}, "'price' is not among the labels"),
        (LOG, {**MIXED, "regression": True}, "Give one of them"),
        (LOG, {**MIXED, "positive": [1]}, "each of the 2 binary labels"),
        (LOG.assign(buy=np.nan), MIXED, "'buy': the label is missing in every training row"),
        (LOG.fillna({"buy": -1}), MIXED, "Leave the unknown labels blank"),
    ],
)
def test_what_cant_work_is_refused(log, settings, message, tmp_path):
    with pytest.raises((SettingsError, DataError), match=message):
        preprocess(train=log, **settings, output=tmp_path / "out")
    assert not (tmp_path / "out/train").exists()


def test_positive_names_a_value_for_each_binary_label(tmp_path):
    log = LOG.assign(buy=LOG["buy"].map({1: "sold", 0: "left"}))
    preprocess(train=log, **MIXED, positive=[1, "sold"], output=tmp_path)
    np.testing.assert_array_equal(rows_of(tmp_path)["buy"], LOG["buy"])


def test_target_encoding_averages_the_rows_that_have_the_label(tmp_path):
    workflow = Workflow(["item"] >> TargetEncoding("buy", p_smooth=5), label=LABELS[:2])
    preprocess(train=LOG, valid=LOG, workflow=workflow, output=tmp_path, shuffle=False)
    known = LOG.groupby("item")["buy"]
    expected = (known.transform("sum") + 5 * LOG["buy"].mean()) / (known.transform("count") + 5)
    found = pd.read_parquet(tmp_path / "valid/part_0.parquet")["TE_item_buy"]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert np.isfinite(rows_of(tmp_path)["TE_item_buy"]).all()


@pytest.mark.parametrize("weight", [None, "w"])
def test_downsampling_weighs_up_the_rows_that_it_samples(weight, tmp_path):
    log = LOG.assign(w=np.arange(600) % 3 + 1.0, row=range(600))
    log.loc[log.index[log["click"] == 0][:20], "buy"] = 1  # bought without a click
    settings = {"weight": weight} if weight else {"drop": "w"}
    preprocess(train=log, **MIXED, **settings, negative_rate=0.25, keep_columns="row", output=tmp_path)
    data, rows = Dataset.open(tmp_path / "train"), rows_of(tmp_path)
    assert (data.weight, data.negative_rate) == (weight or "sampling_weight", 1)

    is_positive = (log["click"] == 1) | (log["buy"] == 1)
    assert set(log.index[is_positive]) < set(rows["row"])
    assert (len(rows) - is_positive.sum()) / (~is_positive).sum() == pytest.approx(0.25, abs=0.06)
    expected = np.where(is_positive, 1, 4) * (log["w"].to_numpy() if weight else 1)
    np.testing.assert_array_equal(rows[data.weight], expected[rows["row"]])


@pytest.mark.parametrize("role", [{"label": ["click", "x"], "regression_labels": "x"}, {"weight": "x"}])
@pytest.mark.parametrize(("value", "ending"), [("#DIV/0!", "like 1234.5."), ("1,234", "--decimal point.")])
def test_a_bad_label_or_weight_is_not_advised_to_become_a_feature(tmp_path, role, value, ending):
    (tmp_path / "log.csv").write_text(f'click,x,item\n0,2,a\n1,"{value}",a\n')
    with pytest.raises(DataError, match="line 3, column 'x'") as caught:
        preprocess(train=tmp_path / "log.csv", output=tmp_path / "out", **{"label": "click", **role})
    assert str(caught.value).endswith(ending)
