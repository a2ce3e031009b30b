import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ctrforge import DataError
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
