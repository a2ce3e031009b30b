"""Ftrl's update rule, against McMahan et al. (2013) worked one weight at a time."""

import math

import numpy as np
import pytest
import torch

from ctrforge.engines.embedded.cpu.kernels.updates import rule_for, update_dense
from ctrforge.engines.embedded.reference.optimizers import optimizer_step
from ctrforge.errors import SettingsError
from ctrforge.optimizer import Optimizer

FTRL = Optimizer("ftrl", beta=0.9, lambda1=0.4, lambda2=0.2)
STEPS = {
    "reference": lambda block, gradient, rate: optimizer_step(
        FTRL, torch.from_numpy(block), torch.from_numpy(gradient), rate
    ),
    "numba": lambda block, gradient, rate: update_dense(rule_for(FTRL, rate), block, gradient),
}


def by_hand(w, gradients, rates):
    z = n = 0.0
    for g, rate in zip(gradients, rates, strict=True):
        before, after = math.sqrt(n + 2**-23), math.sqrt(n + g * g + 2**-23)
        z, n = z + g - w * (after - before) / rate, n + g * g
        w = 0.0 if abs(z) <= 0.4 else (math.copysign(0.4, z) - z) / ((after + 0.9) / rate + 0.2)
    return w, z, n


@pytest.mark.parametrize("path", STEPS)
def test_ftrl_follows_the_formula_and_a_rate_of_zero_changes_nothing(path):
    random = np.random.default_rng(0)
    block = np.zeros((3, 37), np.float32)
    block[0] = random.normal(0, 0.2, 37)
    gradients, rates = random.normal(0, 0.4, (4, 37)).astype(np.float32), [0.1, 0.5, 0.5, 0.3]
    expected = np.array([by_hand(w, g, rates) for w, g in zip(block[0], gradients.T, strict=True)]).T
    for gradient, rate in [*zip(gradients, rates, strict=True), (gradients[0], 0.0)]:
        STEPS[path](block, gradient, rate)
    np.testing.assert_allclose(block, expected, atol=1e-5)
    assert set(np.sign(block[0])) == {-1, 0, 1}


def test_a_negative_penalty_is_refused():
    with pytest.raises(SettingsError, match="lambda1 must be at least 0"):
        Optimizer("ftrl", lambda1=-1)
