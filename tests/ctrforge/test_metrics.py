import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss, ndcg_score, roc_auc_score, root_mean_squared_error

from ctrforge import DataError
from ctrforge.metrics import ranking, regression
from ctrforge.metrics.binary import measure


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
    places = np.array([sorted(range(len(s)), key=lambda i, s=s: (-s[i], -i)).index(0) for s in lists])
    metrics = ranked(lists, np.sort(random.integers(2000, size=400)), topk)
    assert metrics["groups"] == 200
    assert metrics[f"hr@{topk}"] == pytest.approx((places < topk).mean())
    assert metrics[f"ndcg@{topk}"] == pytest.approx(((places < topk) / np.log2(places + 2)).mean())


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
    metrics = regression.measure([(labels[:7], scores[:7]), (labels[7:], scores[7:])], ["y"], "rows")
    shares = 1 - scores[labels != 0] / labels[labels != 0]
    expected = {"rmse": root_mean_squared_error(labels, scores), "rmspe": np.sqrt(np.mean(shares**2))}
    assert metrics == pytest.approx({"rows": 500, **expected})
    assert "rmspe" not in regression.measure([(0 * labels, scores)], ["y"], "rows")
