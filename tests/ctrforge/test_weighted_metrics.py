"""Metrics of weighted rows, against scikit-learn, copies of the rows and the bootstrap."""

import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

from ctrforge.data.schema import Schema
from ctrforge.metrics import tasks
from ctrforge.metrics.grouped import group_auc
from ctrforge.metrics.platt import fit_scale_and_shift, logits_of

BINARY, REGRESSION = (Schema(("y",), (), (), task=task) for task in ("binary", "regression"))


def scored_rows(task, rows=1500):
    """Labels, two models' scores with ties, and weights that depend on the label and include zeros."""
    random = np.random.default_rng(0)
    labels = random.random(rows) < 0.3 if task is BINARY else random.poisson(2, rows)
    scores = labels[:, None] + random.normal(size=(rows, 1)) + random.normal(0, 0.5, (rows, 2))
    if task is BINARY:
        scores = (1 / (1 + np.exp(1 - scores))).round(2).clip(0.01, 0.99)
    weights = random.exponential(1 + labels) * (random.random(rows) > 0.1)
    return labels.astype(np.float32), scores.astype(np.float32), weights.astype(np.float32)


def assessed(task, labels, scores, weights=None, with_curves=False):
    """The scores and the weights come in chunks of different sizes."""
    chunks = list(zip(np.array_split(labels, 3), np.array_split(scores, 3), strict=True))
    weight_chunks = None if weights is None else np.array_split(weights, 7)
    return tasks.assess(lambda: iter(chunks), task, "y", with_curves, lambda: weight_chunks)


def test_binary_metrics_equal_scikit_learns():
    labels, scores, weights = scored_rows(BINARY)
    y, p, w = (values.astype(float) for values in (labels, scores[:, 0], weights))
    rate = np.average(y, weights=w)
    log_loss = sk.log_loss(y, p, sample_weight=w)
    expected = {
        "auc": sk.roc_auc_score(y, p, sample_weight=w),
        "logloss": log_loss,
        "normalised_entropy": log_loss / sk.log_loss(y, np.full(len(y), rate), sample_weight=w),
        "accuracy": sk.accuracy_score(y, p > 0.5, sample_weight=w),
    }
    measured = tasks.measure([(labels[:, None], scores[:, :1])], BINARY, "rows", weights=[weights])
    assert measured == pytest.approx({"rows": len(y), **expected}, abs=1e-12)
    expected |= {
        "pr_auc": sk.average_precision_score(y, p, sample_weight=w),
        "calibration": np.average(p, weights=w) / rate,
        "baseline_auc": sk.roc_auc_score(y, scores[:, 1], sample_weight=w),
        "baseline_logloss": sk.log_loss(y, scores[:, 1].astype(float), sample_weight=w),
    }
    found = assessed(BINARY, labels, scores, weights).metrics
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-12)


def test_regression_metrics_equal_scikit_learns():
    labels, scores, weights = scored_rows(REGRESSION)
    y, p, w = (values.astype(float) for values in (labels, scores[:, 0], weights))
    expected = {
        "rmse": sk.root_mean_squared_error(y, p, sample_weight=w),
        "rmspe": sk.root_mean_squared_error(y[y > 0] ** 0, p[y > 0] / y[y > 0], sample_weight=w[y > 0]),
    }
    measured = tasks.measure([(labels[:, None], scores[:, :1])], REGRESSION, "rows", weights=[weights])
    assert measured == pytest.approx({"rows": len(y), **expected})
    expected |= {"mae": sk.mean_absolute_error(y, p, sample_weight=w), "calibration": p @ w / (y @ w)}
    found = assessed(REGRESSION, labels, scores, weights).metrics
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_group_auc_is_the_mean_of_scikit_learns_by_the_groups_weights():
    labels, scores, weights = scored_rows(BINARY, 200)
    groups = np.random.default_rng(1).integers(-1, 30, 200)
    masks = [groups == group for group in range(30)]
    masks = [mask for mask in masks if len(set(labels[mask & (weights > 0)])) == 2]
    aucs = [sk.roc_auc_score(labels[m], scores[m, 0], sample_weight=weights[m]) for m in masks]
    expected = np.average(aucs, weights=[weights[mask].sum() for mask in masks])
    found = group_auc([(labels, scores[:, 0], groups)], 200, np.array_split(weights, 3))
    assert found == (pytest.approx(expected), np.sum(masks))


@pytest.mark.parametrize("task", [BINARY, REGRESSION], ids=["binary", "regression"])
def test_the_unit_of_the_weights_changes_nothing(task):
    labels, scores, _ = scored_rows(task)
    weighted = assessed(task, labels, scores, np.full(len(labels), 2e5, np.float32))
    assert weighted.metrics == pytest.approx(assessed(task, labels, scores).metrics)


def aucs_by_pairs(labels, scores, weights):
    """The AUC for each row of `weights`."""
    positives, negatives = weights[:, labels == 1], weights[:, labels == 0]
    wins = (1 + np.sign(scores[labels == 1, None] - scores[labels == 0])) / 2
    return (positives @ wins * negatives).sum(1) / positives.sum(1) / negatives.sum(1)


def rmses(labels, scores, weights):
    return np.sqrt(weights @ (scores - labels) ** 2 / weights.sum(1))


@pytest.mark.parametrize(
    ("task", "name", "metric"),
    [(BINARY, "auc", aucs_by_pairs), (REGRESSION, "rmse", rmses)],
    ids=["auc", "rmse"],
)
def test_intervals_are_as_wide_as_the_bootstraps(task, name, metric):
    labels, scores, weights = scored_rows(task)
    draws = np.random.default_rng(2).multinomial(len(labels), np.full(len(labels), 1 / len(labels)), 2000)
    values = np.stack([metric(labels, scores[:, model], draws * weights) for model in (0, 1)], axis=1)
    found = assessed(task, labels, scores, weights).metrics
    for key, resampled in [(name, values[:, 0]), (f"{name}_difference", values[:, 0] - values[:, 1])]:
        assert found[f"{key}_high"] - found[f"{key}_low"] == pytest.approx(3.92 * resampled.std(), rel=0.05)


def test_the_curves_are_weighted():
    labels, scores, weights = scored_rows(BINARY)
    found = assessed(BINARY, labels, scores, weights, with_curves=True)
    curves = found.curves[0]
    points = np.c_[sk.roc_curve(labels, scores[:, 0], sample_weight=weights, drop_intermediate=False)[:2]]
    assert max(np.abs(points - point).sum(1).min() for point in curves["roc"]) < 1e-5
    mean_scores, rates, sizes = curves["calibration"].T
    assert sizes / weights.sum() == pytest.approx(np.full(10, 0.1), abs=0.03)
    assert [mean_scores @ sizes, rates @ sizes] == pytest.approx([scores[:, 0] @ weights, labels @ weights])
    _, edge, negatives, _ = curves["histogram"][10]
    inside = (scores[:, 0] >= curves["histogram"][10, 0]) & (scores[:, 0] < edge)
    assert negatives == pytest.approx(np.average(inside, weights=weights * (1 - labels)))

    labels, scores, weights = scored_rows(REGRESSION)
    _, means, sizes = assessed(REGRESSION, labels, scores, weights, True).curves[0]["calibration"].T
    assert [means @ sizes, sizes.sum()] == pytest.approx([labels @ weights, weights.sum()])


@pytest.mark.parametrize(("stretch", "offset"), [(1, 0), (3, -25), (0.05, 8)])
def test_platt_scaling_equals_a_logistic_regression(stretch, offset):
    labels, scores, weights = scored_rows(BINARY, 20_000)
    logits = logits_of(scores[:, 0]) * stretch + offset
    weights = weights / weights.mean()
    expected = LogisticRegression(C=1e9, tol=1e-9).fit(logits[:, None], labels, weights)
    scale, shift = fit_scale_and_shift(lambda: [(labels, logits, weights)])
    # The prior on the scale shows only where the logits hardly vary.
    tolerance = 0.15 if stretch < 1 else 1e-3
    assert (scale, shift) == pytest.approx(
        (expected.coef_[0, 0], expected.intercept_[0]), rel=tolerance, abs=1e-3
    )
    assert weights @ (1 / (1 + np.exp(-scale * logits - shift))) == pytest.approx(weights @ labels, rel=1e-5)


@pytest.mark.parametrize("scores", [[0.1, 0.2, 0.3, 0.9], [0.5] * 4, [0.0] * 4, [1.0] * 4])
def test_platt_scaling_stays_finite_for_separable_and_constant_scores(scores):
    labels, logits = np.array([0, 0, 0, 1]), logits_of(np.array(scores, np.float32))
    scale, shift = fit_scale_and_shift(lambda: [(labels, logits, np.ones(4))])
    assert 0 < scale < 3
    assert np.mean(1 / (1 + np.exp(-scale * logits - shift))) == pytest.approx(0.25, abs=1e-4)
