"""The full evaluation's metrics against scikit-learn, and its intervals against a bootstrap."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata
from sklearn import metrics as sk

from ctrforge.metrics import binary, ranking, regression
from ctrforge.metrics.grouped import group_auc
from ctrforge.metrics.spool import CHUNK_ROWS, Spool


def reader(labels, scores, cuts=(1, 2, 700, 701)):
    chunks = list(zip(np.split(labels, cuts), np.split(scores, cuts), strict=True))
    return lambda: iter(chunks)


def two_models(rows, levels=10**6, seed=0):
    """They share most of their noise, as two runs of one model do."""
    random = np.random.default_rng(seed)
    signal = random.standard_normal((rows, 1))
    labels = (random.random(rows) < 1 / (1 + np.exp(1 - signal[:, 0]))).astype(np.float32)
    scores = 1 / (1 + np.exp(1 - signal - random.standard_normal((rows, 2)) * [0.3, 0.6]))
    return labels, (np.round(scores * levels) / levels).astype(np.float32)


def assert_near_bootstrap(metrics, name, statistic, count):
    """`statistic` gives both models' values for some rows. A bound may be off by a tenth of the width."""
    random = np.random.default_rng(1)
    draws = np.array([statistic(random.integers(count, size=count)) for _ in range(1000)])
    for key, values in ((name, draws[:, 0]), (f"{name}_difference", draws[:, 0] - draws[:, 1])):
        low, high = np.quantile(values, [0.025, 0.975])
        found = metrics[f"{key}_low"], metrics[f"{key}_high"]
        assert found == pytest.approx((low, high), abs=(high - low) / 10)
        assert found[1] - found[0] == pytest.approx(2 * 1.96 * values.std(), rel=0.07)


@pytest.mark.parametrize("levels", [1, 5, 10**6])
def test_binary_metrics_equal_scikit_learns(levels):
    labels, both = two_models(3000, levels)
    scores, found = both[:, 0], binary.assess(reader(labels, both), with_curves=True)
    expected = {
        "auc": sk.roc_auc_score(labels, scores),
        "baseline_auc": sk.roc_auc_score(labels, both[:, 1]),
        "logloss": sk.log_loss(labels, scores),
        "baseline_logloss": sk.log_loss(labels, both[:, 1]),
        "pr_auc": sk.average_precision_score(labels, scores),
        "accuracy": sk.accuracy_score(labels, scores > 0.5),
        "normalised_entropy": sk.log_loss(labels, scores) / sk.log_loss(labels, np.full(3000, labels.mean())),
        "calibration": scores.mean() / labels.mean(),
    }
    assert {name: found.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-6)

    curves = found.curves[0]
    roc = set(zip(*sk.roc_curve(labels, scores, drop_intermediate=False)[:2], strict=True))
    assert set(map(tuple, curves["roc"])) <= roc
    assert sk.auc(*curves["roc"].T) == pytest.approx(expected["auc"], abs=1e-3)
    precision, recall, _ = sk.precision_recall_curve(labels, scores)
    assert set(map(tuple, curves["precision_recall"])) <= set(zip(recall, precision, strict=True))
    means, rates, counts = curves["calibration"].T
    assert (means @ counts, rates @ counts) == pytest.approx((scores.sum(), labels.sum()), rel=1e-5)
    assert levels < 10 or counts == pytest.approx([300] * 10, abs=30)
    edges = np.r_[curves["histogram"][:, 0], 2].astype(np.float32)
    assert curves["histogram"][:, 3] * labels.sum() == pytest.approx(
        np.histogram(scores[labels > 0], edges)[0]
    )


@pytest.mark.parametrize("levels", [5, 10**6])
def test_delongs_intervals_agree_with_a_bootstrap(levels):
    labels, scores = two_models(1500, levels)

    def aucs(rows):
        clicked = labels[rows] > 0
        return (rankdata(scores[rows], axis=0)[clicked].mean(0) - (clicked.sum() + 1) / 2) / (~clicked).sum()

    assert_near_bootstrap(binary.assess(reader(labels, scores)).metrics, "auc", aucs, 1500)


def test_what_the_rows_cant_tell_is_absent():
    def names(labels, scores):
        return set(binary.assess(reader(np.array(labels), np.array(scores, np.float32)[:, None], ())).metrics)

    assert names([0, 0], [0.1, 0.2]) == {"logloss", "accuracy", "mean_score", "mean_label"}
    assert {"auc", "auc_low"} & names([0, 0, 1], [0.1, 0.3, 0.2]) == {"auc"}
    assert {"auc", "auc_low"} & names([0, 0, 1, 1], [0.1, 0.2, 0.3, 0.4]) == {"auc"}
    assert "auc_low" in names([0, 0, 1, 1], [0.1, 0.3, 0.2, 0.4])


def test_regression_metrics_and_intervals():
    random = np.random.default_rng(0)
    labels = random.gamma(2, 1e4, 1500).astype(np.float32)
    scores = (
        labels[:, None] + random.normal(0, 3e3, (1500, 1)) + random.normal(0, [1e3, 2e3], (1500, 2))
    ).astype("f4")
    found = regression.assess(reader(labels, scores), with_curves=True)
    assert found.metrics["rmse"] == pytest.approx(sk.root_mean_squared_error(labels, scores[:, 0]))
    assert found.metrics["mae"] == pytest.approx(sk.mean_absolute_error(labels, scores[:, 0]))
    errors = scores - labels[:, None]
    assert found.metrics["baseline_rmspe"] == pytest.approx(np.sqrt(np.mean((errors[:, 1] / labels) ** 2)))
    assert_near_bootstrap(found.metrics, "rmse", lambda rows: np.sqrt((errors[rows] ** 2).mean(0)), 1500)
    lowest = np.argsort(scores[:, 0])[:150]
    assert found.curves[0]["calibration"][0] == pytest.approx(
        [scores[lowest, 0].mean(), labels[lowest].mean(), 150]
    )


def test_ranking_metrics_and_intervals():
    random = np.random.default_rng(0)
    lists = (random.random((600, 20, 1)) + 0.2 * random.random((600, 20, 2))).round(1).astype(np.float32) / 2
    lists[:, 0] += np.float32(0.25)
    ahead = (lists[:, 1:] >= lists[:, :1]).sum(1)
    # The first three rows belong to no item.
    labels = np.r_[np.zeros(3), np.tile(np.arange(20) == 0, 600)].astype(np.float32)
    scores = np.r_[np.ones((3, 2), np.float32), lists.reshape(-1, 2)]
    found = ranking.assess(reader(labels, scores), with_curves=True, topk=5)
    assert found.metrics["baseline_hr@5"] == pytest.approx((ahead[:, 1] < 5).mean())
    assert found.curves[0]["hit_rate"][2] == pytest.approx([3, (ahead[:, 0] < 3).mean()])
    in_training = ranking.measure([(labels[:, None], scores[:, :1])], "y", "rows", 5)
    assert {name: {"rows": 12003, **found.metrics}[name] for name in in_training} == pytest.approx(
        in_training
    )
    gains = (ahead < 5) / np.log2(ahead + 2)
    assert_near_bootstrap(found.metrics, "ndcg@5", lambda rows: gains[rows].mean(0), 600)


@pytest.mark.parametrize("levels", [3, 10**6])
def test_group_auc_is_scikit_learns_weighted_by_rows(levels):
    labels, scores = two_models(300, levels)
    groups = np.random.default_rng(0).integers(-2, 50, 300)
    frame = pd.DataFrame({"y": labels, "score": scores[:, 0], "group": groups})
    mixed = [rows for group, rows in frame.groupby("group") if group >= 0 and rows.y.nunique() == 2]
    expected = np.average(
        [sk.roc_auc_score(rows.y, rows.score) for rows in mixed], weights=list(map(len, mixed))
    )
    chunks = zip(*(np.split(values, [100]) for values in (labels, scores[:, 0], groups)), strict=True)
    assert group_auc(chunks, 300) == pytest.approx((expected, sum(map(len, mixed))))


def test_a_spool_gives_its_rows_back_again_and_again():
    spool, values = Spool(np.float32, 2), np.arange(2 * CHUNK_ROWS + 10, dtype=np.float32).reshape(-1, 2)
    for part in np.split(values, [3, 70]):
        spool.add(part)
    for _ in range(2):
        assert np.array_equal(np.concatenate(list(spool)), values)
    spool.close()
