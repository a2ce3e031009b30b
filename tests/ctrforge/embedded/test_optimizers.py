import numpy as np
import pytest
import torch

from ctrforge import SettingsError
from ctrforge.engines.embedded.tables.lazy_updates import LazyUpdates
from ctrforge.graph import embedding, flatten, linear, reduce_sum
from ctrforge.graph.declare import declare
from ctrforge.optimizer import Optimizer, Schedule
from tests.support.helpers import as_batch, make_network, make_schema, random_table, save_network
from tests.support.oracle import Oracle, literal_update


def logistic(x):
    return reduce_sum(flatten(embedding(x.sparse, 1))) + linear(x.dense, 1)


@pytest.mark.parametrize("tuned", [False, True], ids=["reference", "tuned"])
@pytest.mark.parametrize("update_type", ["global", "local"])
@pytest.mark.parametrize("kind", ["adam", "adagrad", "sgd", "momentum", "nesterov"])
@pytest.mark.slow
def test_training_follows_the_literal_formula(kind, update_type, tuned, tmp_path):
    """Most of the 300 keys wait for many steps between two batches."""
    schema, schedule = make_schema((300,), dense=2), Schedule(0.02, 20, 100, 250, 2.0, 0.002)
    declared = declare(logistic, schema)
    network = make_network(declared, tuned, Optimizer(kind, update_type))
    network.state.tables[0].find_or_add(np.arange(300), np.zeros(300, int), 0)
    start = Oracle(save_network(network, schema, tmp_path)).parameters
    w, state = start.copy(), np.zeros((2, len(start)))

    for step in range(1, 401):
        batch = as_batch(random_table(schema, 8, seed=step), schema)
        network.train(batch, schedule.rate(step))

        x, rows = batch.dense.astype(np.float64), 3 + batch.sparse[0].values
        error = (1 / (1 + np.exp(-(x @ w[:2] + w[2] + w[rows]))) - batch.labels[:, 0]) / 8
        gradient = np.bincount(rows, error, len(w))
        gradient[:3] = [*(error @ x), error.sum()]
        moved = np.unique([0, 1, 2, *rows]) if update_type == "local" else np.arange(len(w))
        part, part_state = w[moved], state[:, moved]
        literal_update(kind, part, part_state, gradient[moved], schedule.rate(step), step)
        w[moved], state[:, moved] = part, part_state

    ours = Oracle(save_network(network, schema, tmp_path)).parameters
    np.testing.assert_allclose(ours - start, w - start, rtol=1e-3, atol=3e-6)


@pytest.mark.parametrize(("beta2", "bound"), [(0.999, 0.001), (0.99, 0.0014), (0.95, 0.04)])
def test_lazy_adam_is_close_to_the_literal_movement(beta2, bound):
    """Gradients from far below epsilon to far above it, waits of 1 to 1,500 steps, and a changing rate."""
    random, steps, cases = np.random.default_rng(0), 1500, 4000
    optimizer, schedule = Optimizer(beta2=beta2), Schedule(0.01, 100, 600, 800, 2.0, 1e-4)
    last = np.concatenate([random.integers(1, steps, cases // 2), steps - random.integers(1, 60, cases // 2)])
    gradient = 10 ** random.uniform(-9, 0, cases)
    start = np.stack([np.zeros(cases), 0.1 * gradient, (1 - beta2) * gradient**2])

    lazy_updates, literal = LazyUpdates(optimizer), start.copy()
    for step in range(1, steps + 1):
        lazy_updates.record(step, optimizer.step_size(schedule.rate(step), step))
        waiting = literal[:, last < step]
        literal_update("adam", waiting[0], waiting[1:], 0, schedule.rate(step), step, b2=beta2)
        literal[:, last < step] = waiting

    blocks = torch.from_numpy(start.T[:, :, None].copy())
    lazy_updates.catch_up(blocks, last, steps)
    np.testing.assert_allclose(blocks[:, 0, 0], literal[0], rtol=bound)
    np.testing.assert_allclose(blocks[:, 1:, 0].T, literal[1:], rtol=1e-9)


def test_schedule_by_hand():
    schedule = Schedule(lr=1.0, warmup_steps=4, decay_start=10, decay_steps=10, decay_power=2.0, end_lr=0.1)
    steps = [1, 4, 5, 10, 11, 15, 18, 20, 99]
    assert [schedule.rate(step) for step in steps] == pytest.approx(
        [0.25, 1, 1, 1, 0.81, 0.25, 0.1, 0.1, 0.1]
    )
    assert Schedule(lr=0.5).rate(10**9) == 0.5


def test_a_scaled_schedule_keeps_its_shape():
    schedule = Schedule(lr=0.5, warmup_steps=4, decay_start=10, decay_steps=10, end_lr=0.1)
    scaled = schedule.scaled_to(1.5)
    assert [scaled.rate(step) for step in range(25)] == pytest.approx(
        [3 * schedule.rate(n) for n in range(25)]
    )


def test_betas_under_which_absent_rows_never_stop_are_refused():
    with pytest.raises(SettingsError, match="square root"):
        Optimizer(beta1=0.99, beta2=0.9)
