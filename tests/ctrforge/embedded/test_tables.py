"""The three kinds of embedding table give the same answers through their common interface."""

import numpy as np
import pytest
import torch

from ctrforge.engines.embedded.reference.optimizers import optimizer_step
from ctrforge.engines.embedded.tables.direct import DirectTable, SlotRanges
from ctrforge.engines.embedded.tables.growing import GrowingTable
from ctrforge.engines.embedded.tables.interface import RowChunk
from ctrforge.engines.embedded.tables.lazy_updates import LazyUpdates
from ctrforge.engines.embedded.tables.stored import StoredTable
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import TableRows

CPU = torch.device("cpu")
KEYS, SLOTS = np.array([12, 10, 17]), np.array([0, 0, 1])
VECTORS = np.array([[1, 2], [3, 4], [5, 6]], np.float32)


def empty_table(kind):
    arguments = 2, Optimizer("sgd"), [0.05, 0.5], 7, None, CPU
    if kind == "growing":
        return GrowingTable(*arguments)
    slots = SlotRanges([10, 15], [5, 5], False, np.dtype(np.int32))
    return DirectTable(*arguments, slots, [range(10, 15), range(15, 20)])


@pytest.mark.parametrize("kind", ["growing", "direct", "stored"])
def test_known_keys_are_found_and_others_read_as_zeros(kind):
    if kind == "stored":
        table = StoredTable(TableRows(KEYS, SLOTS, VECTORS), CPU)
    else:
        table = empty_table(kind)
        table.add(RowChunk(KEYS, SLOTS, VECTORS[:, None], np.zeros(3, np.int32)), 0)
    blocks, _, rows = table.find(np.array([17, 11, 10, 9, 20]))
    vectors = [blocks[row, 0].tolist() if row >= 0 else [0, 0] for row in rows]
    assert vectors == [[5, 6], [0, 0], [3, 4], [0, 0], [0, 0]]


def test_a_new_key_starts_from_the_same_vector_in_both_trainable_tables():
    vectors = []
    for table in map(empty_table, ["growing", "direct"]):
        rows = table.find_or_add(KEYS, SLOTS, 0)
        vectors.append(table.blocks[rows, 0])
    assert torch.equal(*vectors)
    assert vectors[0].all()


def test_an_unknown_optimizer_is_not_taken_for_momentum():
    with pytest.raises(NotImplementedError, match="rmsprop"):
        optimizer_step(Optimizer("rmsprop"), torch.zeros(2, 3), torch.ones(3), 0.1)
    with pytest.raises(NotImplementedError, match="rmsprop"):
        LazyUpdates(Optimizer("rmsprop"))
