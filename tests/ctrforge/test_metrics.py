"""The metrics of validation during training against scikit-learn, and their definitions."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss, ndcg_score, roc_auc_score, root_mean_squared_error

from ctrforge import DataError, SettingsError
from ctrforge.data.schema import Schema
from ctrforge.metrics import ranking, tasks
from ctrforge.metrics.binary import measure
from ctrforge.metrics.definitions import METRICS
from ctrforge.metrics.moments import Moments
from ctrforge.metrics.monitor import Monitor


@pytest.mark.parametrize("levels", [1, 2, 7, 10**6])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_scikit_learns(levels, seed):
    random = np.random.default_rng(seed)
    scores = (np.round(random.random((3001, 1)) * (levels - 1)) / max(levels - 1, 1)).astype(np.float32)
    labels = (random.random((3001, 1)) < 0.1 + 0.6 * scores).astype(np.float32)
    cuts = np.sort(random.integers(3001, size=6))
    metrics = measure(zip(np.split(labels, cuts), np.split(scores, cuts), strict=True), ["y"], "rows")
    assert metrics["rows"] == 3001
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
    assert metrics["accuracy"] == accuracy_score(labels, scores > 0.5)
    assert metrics["logloss"] == pytest.approx(log_loss(labels, scores), rel=1e-5)


def test_several_labels_give_the_mean_and_each():
    labels, scores = np.array([[0, 1], [1, 0], [1, 1]]), np.array([[0.1, 0.5], [0.8, 0.5], [0.9, 0.2]])
    metrics = measure([(labels, scores)], ["a", "b"], "rows")
    assert (metrics["auc/a"], metrics["auc/b"], metrics["auc"]) == (1.0, 0.25, 0.625)


def test_one_class_is_refused():
    with pytest.raises(DataError, match="rows, column 'y': all 2 evaluated rows have label 1"):
        measure([(np.ones((2, 1)), np.full((2, 1), 0.5))], ["y"], "rows")


def test_a_score_that_is_not_a_number_is_refused():
    with pytest.raises(DataError, match="row 2 is not a number"):
        measure([(np.array([[0], [1]]), np.array([[0.5], [np.nan]]))], ["y"], "rows")


def lists_of(random, count, levels):
    lengths = random.integers(2, 30, count)
    return [random.integers(levels, size=length).astype(np.float32) / levels for length in lengths]


def ranked(lists, cuts, topk, all_rows=None):
    labels = np.concatenate([np.arange(len(scores)) == 0 for scores in lists]).astype(np.float32)[:, None]
    parts = (np.split(column, cuts) for column in (labels, np.concatenate(lists)[:, None]))
    return ranking.measure(zip(*parts, strict=True), "y", "rows", topk, all_rows)


@pytest.mark.parametrize("topk", [1, 5])
@pytest.mark.parametrize("levels", [1, 4, 2**20])
def test_ranking_metrics_equal_a_sort_that_puts_the_item_last_among_equals(levels, topk):
    random = np.random.default_rng(levels)
    lists = lists_of(random, 200, levels)
    ranks = np.array([sorted(range(len(s)), key=lambda i, s=s: (-s[i], -i)).index(0) for s in lists])
    metrics = ranked(lists, np.sort(random.integers(2000, size=400)), topk)
    assert metrics["groups"] == 200
    assert metrics[f"hr@{topk}"] == pytest.approx((ranks < topk).mean())
    assert metrics[f"ndcg@{topk}"] == pytest.approx(((ranks < topk) / np.log2(ranks + 2)).mean())


def test_ndcg_equals_scikit_learns_without_ties():
    scores = np.random.default_rng(0).random((50, 20), np.float32)
    expected = ndcg_score(np.eye(20)[[0] * 50], scores, k=7)
    assert ranked(list(scores), [333], 7)["ndcg@7"] == pytest.approx(expected)


def test_a_list_that_a_cap_has_cut_does_not_count():
    lists = [np.array([0.1, 0.9], np.float32), np.array([0.9, 0.1], np.float32)]
    assert ranked(lists, [], 1, all_rows=4)["hr@1"] == 0.5
    assert ranked(lists, [], 1, all_rows=5)["hr@1"] == 0


def test_regression_metrics_equal_their_formulae():
    random = np.random.default_rng(0)
    labels, scores = random.integers(-3, 9, (500, 1)).astype(np.float32), random.normal(3, 2, (500, 1))
    schema = Schema(("y",), (), (), task="regression")
    metrics = tasks.measure([(labels[:7], scores[:7]), (labels[7:], scores[7:])], schema, "rows")
    shares = 1 - scores[labels != 0] / labels[labels != 0]
    expected = {"rmse": root_mean_squared_error(labels, scores), "rmspe": np.sqrt(np.mean(shares**2))}
    assert metrics == pytest.approx({"rows": 500, **expected})
    assert "rmspe" not in tasks.measure([(0 * labels, scores)], schema, "rows")


@pytest.mark.parametrize("task", ["binary", "regression", "ranking"])
def test_training_and_evaluation_compute_the_declared_metrics_and_agree(task):
    schema = Schema(("y",), (), (), task=task, topk=3)
    labels = (np.arange(200) % 10 == 0).astype(np.float32)
    scores = np.random.default_rng(0).random((200, 1), np.float32)
    measured = tasks.measure([(labels[:, None], scores)], schema, "rows")
    assessed = tasks.assess(lambda: iter([(labels, scores)]), schema, "y").metrics
    names = tasks.metric_names(schema)
    assert set(measured) - {"rows", "groups"} == set(names)
    assert [assessed[name] for name in names] == [measured[name] for name in names]
    assert [Monitor.named(name, "--metric").metric for name in names] == names
    declared = {metric.name for metric in METRICS if task in metric.tasks} - {"group_auc"}
    assert declared <= {key.partition("@")[0] for key in assessed}


@pytest.mark.parametrize(
    ("text", "key", "shown", "is_minimised"),
    [
        ("AUC", "auc", "AUC", False),
        ("Log_Loss/a_B@2", "logloss/a_B@2", "log loss/a_B@2", True),
        ("HR@10", "hr@10", "HR@10", False),
        ("rmspe", "rmspe", "RMSPE", True),
    ],
)
def test_a_metrics_name_is_read_in_any_spelling(text, key, shown, is_minimised):
    monitor = Monitor.named(text, "--metric")
    assert (monitor.metric, str(monitor), monitor.is_minimised) == (key, shown, is_minimised)


@pytest.mark.parametrize("text", ["f1", "hr", "hr@0", "hr@5/y", "auc@5", "auc/", "mae"])
def test_a_metric_that_training_lacks_is_refused(text):
    choices = "auc, group_auc, logloss, normalised_entropy, accuracy, hr@K, ndcg@K, rmse or rmspe"
    with pytest.raises(SettingsError, match=f"must be {choices}"):
        Monitor.named(text, "--metric")


def test_merged_moments_equal_numpys_despite_a_large_offset():
    values = np.random.default_rng(0).normal(1e9, [1, 3], (500, 2))
    single, joint = Moments(), Moments()
    for part in np.split(values, [0, 1, 300]):
        single.add(Moments.of(np.r_[part[:, 0], np.nan]))
        joint.add(Moments.of_columns(part))
    assert (single.count, single.mean) == (500, pytest.approx(values[:, 0].mean(), abs=1e-5))
    assert single.std == pytest.approx(values[:, 0].std(ddof=1))
    assert joint.covariance_of_means == pytest.approx(np.cov(values.T) / 500)
