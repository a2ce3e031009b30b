"""Loss weights, missing labels and ESMM's loss, against their formulae in numpy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit, log_expit

from ctrforge.data.batch import WEIGHTS, Batch
from ctrforge.data.schema import Schema
from ctrforge.graph import (
    binary_cross_entropy,
    concat,
    cross_entropy,
    entire_space_loss,
    joint_logit,
    linear,
    multi_cross_entropy,
    split,
    squared_error,
)
from ctrforge.graph.declare import declare
from ctrforge.optimizer import Optimizer
from tests.support.helpers import make_network

ROWS = 48
SCHEMA = Schema(("click", "buy", "spend"), ("d0", "d1"), ((),)).with_labels(
    ("click", "buy", "spend"), ["spend"]
)


def bce(logit, label):
    return np.nan_to_num(-label * log_expit(logit) - (1 - label) * log_expit(-logit))


def on_product(first, second, label):
    product = expit(first) * expit(second)
    return np.nan_to_num(-label * np.log(product) - (1 - label) * np.log1p(-product))


# Each case has the losses on a model's three outputs, and their sum for each row from the outputs and labels.
CASES = {
    "weighted sum": (
        lambda a, b, c: (
            binary_cross_entropy(a, "click")
            + 0.3 * binary_cross_entropy(b, "buy")
            + squared_error(c, "spend") * 2
        ),
        lambda z, y: bce(z[0], y[0]) + 0.3 * bce(z[1], y[1]) + 2 * np.nan_to_num((z[2] - y[2]) ** 2),
    ),
    "one loss for two labels": (
        lambda a, b, c: 4 * multi_cross_entropy(concat(a, b), ["click", "buy"], weights=[1, 0.25]),
        lambda z, y: 2 * bce(z[0], y[0]) + 0.5 * bce(z[1], y[1]),
    ),
    "two classes": (
        lambda a, b, c: [binary_cross_entropy(a, "click"), 0.5 * cross_entropy(concat(b, c), "buy")],
        lambda z, y: bce(z[0], y[0]) + 0.5 * bce(z[2] - z[1], y[1]),
    ),
    "entire space": (
        lambda a, b, c: 0.7 * entire_space_loss(a, b, "click", "buy"),
        lambda z, y: 0.7 * (bce(z[0], y[0]) + on_product(z[0], z[1], np.where(y[0] == 0, 0, y[1]))),
    ),
    "joint logit": (
        lambda a, b, c: {"click": a, "buy": joint_logit(a, b)},
        lambda z, y: bce(z[0], y[0]) + on_product(z[0], z[1], y[1]),
    ),
}


def rows():
    random = np.random.default_rng(0)
    labels = np.c_[random.random((ROWS, 2)) < 0.5, random.normal(size=ROWS)].astype(np.float32)
    labels[labels[:, 0] == 0, 1] = np.nan
    labels[random.random(labels.shape) < 0.15] = np.nan
    labels[-ROWS // 3 :, 1] = np.nan  # a whole micro-batch lacks this label
    weights = random.exponential(size=ROWS).astype(np.float32)
    return Batch(labels, random.normal(size=(ROWS, 2)).astype(np.float32), (), {WEIGHTS: weights})


def network_for(case, tuned, accumulation=1):
    declared = declare(lambda x: CASES[case][0](*split(linear(x.dense, 3), [1, 1, 1])), SCHEMA)
    batch = rows()
    batch = replace(batch, labels=np.ascontiguousarray(batch.labels[:, : len(declared.schema.labels)]))
    return make_network(declared, tuned, Optimizer("sgd"), accumulation=accumulation), batch


@pytest.mark.parametrize(("tuned", "accumulation"), [(False, 1), (True, 1), (False, 3), (True, 3)])
@pytest.mark.parametrize("case", CASES)
def test_a_step_follows_the_gradient_of_the_formula(case, tuned, accumulation):
    network, batch = network_for(case, tuned, accumulation)
    before = network.state.dense[0].numpy().astype(np.float64)

    def loss(weights):
        outputs = batch.dense @ weights[:6].reshape(2, 3) + weights[6:]
        return np.mean(batch.extras[WEIGHTS] * CASES[case][1](outputs.T, batch.labels.T.astype(np.float64)))

    gradient = [(loss(before + step) - loss(before - step)) / 2e-6 for step in 1e-6 * np.eye(9)]
    assert network.train(batch, 1.0) == pytest.approx(loss(before), rel=1e-5)
    assert before - network.state.dense[0].numpy() == pytest.approx(gradient, abs=2e-6)


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("case", ["entire space", "joint logit"])
@pytest.mark.parametrize(
    ("logits", "labels", "loss", "gradient"),
    [
        # In float32 the product would be 0 here, and 1 in the next case.
        ((-200, -300), (1, 1), 200 + 500, (-2, -1)),
        ((60, 60), (1, 0), 60 - np.log(2), (0.5, 0.5)),
    ],
)
def test_a_loss_on_a_product_stays_exact_at_extreme_logits(case, tuned, logits, labels, loss, gradient):
    network, batch = network_for(case, tuned)
    network.state.dense[0] = torch.tensor([0, 0, 0, 0, 0, 0, *logits, 0])
    factor = 0.7 if case == "entire space" else 1
    batch = Batch(np.tile(np.float32(labels), (ROWS, 1)), 0 * batch.dense, ())
    assert network.train(batch, 1.0) == pytest.approx(factor * loss, rel=1e-5)
    moved = logits - network.state.dense[0, 6:8].numpy()
    assert moved == pytest.approx(factor * np.array(gradient), abs=1e-4)


@pytest.mark.parametrize("tuned", [False, True])
def test_training_accuracy_counts_the_known_binary_labels(tuned):
    network, batch = network_for("weighted sum", tuned)
    labels, weights = batch.labels[:, :2], batch.extras[WEIGHTS][:, None]
    is_right = (network.scores(batch)[:, :2] > 0.5) == labels
    network.train(batch, 0.0)
    assert network.accuracy() == pytest.approx(
        (is_right * weights).sum() / (~np.isnan(labels) * weights).sum()
    )
