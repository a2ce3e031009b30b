"""How the CPU backend shares its work among many threads, and how it chooses their number."""

from collections import Counter

import numpy as np
import pytest
import torch

from ctrforge.data.batch import offsets_of
from ctrforge.engines.embedded.cpu import threads
from ctrforge.engines.embedded.cpu.blocking import WeightGradient, cut_into_blocks
from ctrforge.engines.embedded.cpu.distinct_keys import DistinctKeys
from ctrforge.engines.embedded.cpu.kernels.gemm import MIN_SPARSE_COLUMNS
from ctrforge.engines.embedded.cpu.threads import ThreadTuner
from ctrforge.graph.declare import declare
from ctrforge.models import deepfm
from tests.support.helpers import (
    as_batch,
    make_network,
    make_schema,
    random_table,
    save_network,
    weight_files,
)


@pytest.mark.parametrize("count", [1, 3, 16])
def test_distinct_keys_and_their_bags_equal_numpys(count):
    random, distinct = np.random.default_rng(count), DistinctKeys(20_000)
    pool = np.r_[0, -1, np.iinfo(np.int64).min, np.arange(1, 50) << 40, random.integers(1 << 62, size=3000)]
    for bag_count in (9000, 2, 0, 500):
        lengths = random.integers(4, size=bag_count)
        keys = pool[(len(pool) * random.random(lengths.sum()) ** 4).astype(int)]
        bag_of = np.repeat(np.arange(bag_count), lengths)
        distinct.find(keys, offsets_of(lengths), count)
        np.testing.assert_array_equal(distinct.keys[distinct.numbers[: len(keys)]], keys)

        firsts = np.sort(np.unique(keys, return_index=True)[1])
        order, first_bags = distinct.in_batch_order(np.arange(len(distinct.keys)))
        np.testing.assert_array_equal(distinct.keys[order], keys[firsts])
        np.testing.assert_array_equal(first_bags, bag_of[firsts])
        starts, bags = distinct.grouped_bags()
        for number, key in enumerate(distinct.keys):
            assert bags[starts[number] : starts[number + 1]].tolist() == bag_of[keys == key].tolist()


@pytest.mark.parametrize("count", [2, 8, 16, 48])
def test_every_thread_gets_blocks_that_are_wide_enough_to_skip_zeros(count):
    products = [
        WeightGradient(torch.empty(9, fan_in), torch.empty(9, 400), torch.zeros(fan_in, 400), True)
        for fan_in in (390, 400, 400)
    ]
    blocks = [block for cut in cut_into_blocks(products, count) for block in cut]
    for block in blocks:
        block.gradient.add_(1)
    assert all((product.gradient == 1).all() for product in products)
    assert len(blocks) % count == 0
    assert min(block.x.shape[1] for block in blocks) >= MIN_SPARSE_COLUMNS


def test_no_bit_changes_on_many_threads_or_when_their_number_changes(monkeypatch, tmp_path):
    """The batch is large enough for keys to be partitioned, and for chunks to be smaller than parts."""
    schema = make_schema((3000, 9, 200) * 2, lists=(0,))
    declared = declare(deepfm, schema, hidden=(300, 140, 20))
    batches = [as_batch(random_table(schema, 1030, step), schema) for step in range(4)]

    def files(limit, counts):
        def take_next(tuner, seconds):
            tuner.count = counts.pop()

        monkeypatch.setattr(torch, "get_num_threads", lambda: limit)
        monkeypatch.setattr(ThreadTuner, "record", take_next)
        network = make_network(declared, True)
        for batch in batches:
            network.train(batch, 0.01)
        assert threads.thread_count() == limit
        assert not counts
        return weight_files(save_network(network, schema, tmp_path / str(limit)))

    assert files(1, []) == files(48, [48] * 4) == files(16, [16, 12, 1, 5]) != {}


class Machine:
    """A simulated machine, whose steps are slow and preempted if the threads outnumber the free cores."""

    def __init__(self, monkeypatch, cores):
        self.preemptions = 0
        monkeypatch.setattr(threads, "_preemptions", lambda: self.preemptions)
        self.tuner = ThreadTuner(cores)
        self._random = np.random.default_rng(0)

    def run(self, seconds, free_cores, one_thread=0.001, slowdown=3):
        """Returns the mean seconds of a step, and how many steps ran on each number of threads."""
        counts, elapsed = Counter(), 0
        while elapsed < seconds:
            count = self.tuner.count
            step = one_thread * (0.1 + 0.9 / count) * self._random.uniform(0.9, 1.1)
            if count > free_cores:
                step *= slowdown + (count - free_cores - 1) / free_cores
                self.preemptions += 150 * step
            self.tuner.record(step)
            counts[count] += 1
            elapsed += step
        return elapsed / counts.total(), counts


def test_an_idle_machine_keeps_all_its_threads(monkeypatch):
    assert list(Machine(monkeypatch, 16).run(3, free_cores=16)[1]) == [16]


@pytest.mark.parametrize(("cores", "free_cores"), [(2, 1), (16, 15), (16, 9), (16, 3), (48, 40)])
def test_threads_give_way_to_other_processes_and_come_back(cores, free_cores, monkeypatch):
    machine = Machine(monkeypatch, cores)
    machine.run(15, free_cores, 0.01)
    assert machine.run(10, free_cores, 0.01)[0] < 1.15 * 0.01 * (0.1 + 0.9 / free_cores)
    machine.run(5, cores, 0.01)
    assert machine.run(2, cores, 0.01)[0] < 1.07 * 0.01 * (0.1 + 0.9 / cores)


def test_threads_stay_if_fewer_are_slower(monkeypatch):
    step, _ = Machine(monkeypatch, 2).run(30, free_cores=1, one_thread=0.04, slowdown=1.2)
    assert step < 1.04 * 1.2 * 0.04 * 0.55
