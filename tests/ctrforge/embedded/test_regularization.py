"""L2 on embeddings, weight decay and the moving average, against formulae that are not lazy."""

import numpy as np
import pytest
import torch

from ctrforge.engines.embedded.tables.lazy_updates import LazyUpdates
from ctrforge.graph import batch_norm, concat, embedding, flatten, linear
from ctrforge.graph.declare import declare
from ctrforge.optimizer import Optimizer, Schedule
from tests.support.helpers import as_batch, make_network, make_schema, random_table, save_network
from tests.support.oracle import Oracle, literal_update

KEYS = 120
WIDTH = 18  # more than one SIMD vector
SCHEMA = make_schema((KEYS,), dense=2)
both_paths = pytest.mark.parametrize("tuned", [False, True], ids=["reference", "tuned"])


def shallow(x):
    return linear(concat(flatten(embedding(x.sparse, WIDTH)), x.dense), 1)


def random_batch(seed, rows=8):
    return as_batch(random_table(SCHEMA, rows, seed), SCHEMA)


def initial_weights(folder):
    """Returns the dense weights and all rows that a network of `shallow` starts from."""
    network = make_network(declare(shallow, SCHEMA), tuned=False)
    network.state.tables[0].find_or_add(np.arange(KEYS), np.zeros(KEYS, int), 0)
    dense, rows = np.split(Oracle(save_network(network, SCHEMA, folder)).parameters, [WIDTH + 3])
    return dense, rows.reshape(KEYS, WIDTH)


def literal_averages(optimizer, batches, rates, dense, rows):
    """Trains `shallow` in numpy. Returns the dense weights' and the rows' averages, and the keys seen."""
    dense, rows = dense.copy(), rows.copy()
    dense_state, row_state = np.zeros((2, *dense.shape)), np.zeros((2, *rows.shape))
    averages, last_seen = [dense.copy(), rows.copy()], {}
    for step, (batch, (rate, row_rate)) in enumerate(zip(batches, rates, strict=True), 1):
        keys = batch.sparse[0].values
        x = np.column_stack([rows[keys], batch.dense, np.ones(len(keys))])
        error = (1 / (1 + np.exp(-x @ dense)) - batch.labels[:, 0]) / len(keys)
        gradient = np.zeros_like(rows)
        np.add.at(gradient, keys, np.outer(error, dense[:WIDTH]))
        for key in set(keys):
            gradient[key] += optimizer.embedding_l2 * (step - last_seen.get(key, step - 1)) * rows[key]
            last_seen[key] = step
        moved = np.unique(keys) if optimizer.update_type == "local" else np.arange(KEYS)
        part, part_state = rows[moved], row_state[:, moved]
        literal_update(optimizer.kind, part, part_state, gradient[moved], row_rate, step)
        rows[moved], row_state[:, moved] = part, part_state
        dense[:-1] *= 1 - rate * optimizer.weight_decay  # all but the bias
        literal_update(optimizer.kind, dense, dense_state, error @ x, rate, step)
        decay = min(optimizer.ema_decay, (1 + step) / (10 + step))
        averages = [decay * a + (1 - decay) * w for a, w in zip(averages, (dense, rows), strict=True)]
    return averages[0], averages[1], sorted(last_seen)


ALL = {"embedding_l2": 0.003, "weight_decay": 0.1, "ema_decay": 0.85}
OPTIMIZERS = {
    **{kind: Optimizer(kind, **ALL) for kind in ("adam", "adagrad", "sgd", "momentum", "nesterov")},
    "local adam": Optimizer("adam", "local", **ALL),
    "only l2": Optimizer(embedding_l2=0.003),
    "an average that forgets faster than momentum": Optimizer("momentum", ema_decay=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_saved_weights_and_scores_follow_the_literal_formulae(name, tmp_path):
    """Most keys wait for many steps between two batches, and the run passes the average's warm-up."""
    optimizer, schedule = OPTIMIZERS[name], Schedule(0.02, 10, 40, 40, 2.0, 0.005)
    batches = [random_batch(seed) for seed in range(70)]
    rates = [(schedule.rate(step), schedule.rate(step) / 2) for step in range(1, 71)]
    first_dense, first_rows = initial_weights(tmp_path / "start")
    dense, rows, seen = literal_averages(optimizer, batches, rates, first_dense, first_rows)
    start, expected = np.append(first_dense, first_rows[seen]), np.append(dense, rows[seen])
    table = random_table(SCHEMA, 100, seed=999)
    for tuned in (False, True):
        network = make_network(declare(shallow, SCHEMA), tuned, optimizer)
        for batch, (rate, row_rate) in zip(batches, rates, strict=True):
            network.train(batch, rate, [row_rate])
        saved = Oracle(save_network(network, SCHEMA, tmp_path))
        np.testing.assert_allclose(saved.parameters - start, expected - start, rtol=1e-3, atol=2e-6)
        scores = network.scores(as_batch(table, SCHEMA))
        np.testing.assert_allclose(scores, saved.run(table, SCHEMA)[0], atol=1e-6)


@pytest.mark.parametrize("decay", [0.5, 0.9, 0.999])
def test_the_lazy_average_is_close_to_the_literal_one_after_any_wait(decay):
    """Gradients from far below epsilon to far above it, waits of 1 to 1,200 steps, and a changing rate."""
    random, steps, cases = np.random.default_rng(0), 1200, 600
    optimizer, schedule = Optimizer(ema_decay=decay), Schedule(0.01, 100, 600, 800, 2.0, 1e-4)
    last = np.concatenate([random.integers(1, steps, cases // 2), steps - random.integers(1, 60, cases // 2)])
    gradient = 10 ** random.uniform(-9, 0, cases)
    start = np.stack([np.zeros(cases), 0.1 * gradient, 0.001 * gradient**2, random.normal(0, 0.01, cases)])

    lazy_updates, literal = LazyUpdates(optimizer), start.copy()
    for step in range(1, steps + 1):
        lazy_updates.record(step, optimizer.step_size(schedule.rate(step), step))
        waiting = literal[:, last < step]
        literal_update("adam", waiting[0], waiting[1:3], 0, schedule.rate(step), step)
        waiting[3] += (1 - min(decay, (1 + step) / (10 + step))) * (waiting[0] - waiting[3])
        literal[:, last < step] = waiting

    blocks = torch.from_numpy(start.T[:, :, None].copy())
    lazy_updates.catch_up(blocks, last, steps)
    errors = (blocks[:, 0, 0] + blocks[:, 3, 0]).numpy() - literal[3]
    assert (np.abs(errors) <= 0.001 * np.abs(literal[0]) + 1e-11).all()


def normalised(x):
    return linear(batch_norm(concat(flatten(embedding(x.sparse, 2)), x.dense)), 1)


@both_paths
def test_the_average_covers_batch_norm_and_leaves_training_alone(tuned, tmp_path):
    plain, averaged = (
        make_network(declare(normalised, SCHEMA), tuned, Optimizer(ema_decay=decay)) for decay in (0, 0.3)
    )
    (statistics,) = plain.state.statistics.values()
    expected = statistics.numpy().copy()
    for step in range(1, 7):
        assert averaged.train(random_batch(step), 0.1) == plain.train(random_batch(step), 0.1)
        averaged.scores(random_batch(0))
        expected += (1 - min(0.3, (1 + step) / (10 + step))) * (statistics.numpy() - expected)
    saved = Oracle(save_network(averaged, SCHEMA, tmp_path))
    np.testing.assert_allclose([saved.statistics[0][name] for name in ("mean", "var")], expected, atol=1e-6)
    table = random_table(SCHEMA, 50)
    np.testing.assert_allclose(
        averaged.scores(as_batch(table, SCHEMA)), saved.run(table, SCHEMA)[0], atol=1e-6
    )


@both_paths
@pytest.mark.parametrize(("kind", "left"), [("sgd", 0), ("momentum", 0.9)])
def test_l2_never_carries_a_row_past_zero(kind, left, tuned):
    """Momentum makes a tenth of its move at once. With dense weights of 0, L2 is the only gradient."""
    network = make_network(declare(shallow, SCHEMA), tuned, Optimizer(kind, embedding_l2=100))
    network.state.dense.zero_()
    table, batch = network.state.tables[0], random_batch(0)
    keys = np.unique(batch.sparse[0].values)
    rows = table.find_or_add(keys, np.zeros_like(keys), 0)
    before = table.blocks[rows, 0]
    network.train(batch, 0.5)
    np.testing.assert_allclose(table.blocks[rows, 0], left * before, atol=1e-7)


@pytest.mark.slow
def test_weight_decay_leaves_no_denormal_weights():
    network = make_network(declare(shallow, SCHEMA), True, Optimizer("sgd", weight_decay=0.28, ema_decay=0.1))
    batch = random_batch(0)
    batch.dense[:] = 0  # so the weights of these columns only decay, to about 1e-37
    for _ in range(256):
        network.train(batch, 1.0)
    for state in (network.state, network.state.average):
        assert torch.equal(state.dense[0, WIDTH : WIDTH + 2], torch.zeros(2))
