"""The ranks' parts of each batch, with threads for ranks and queues for the network."""

import collections
import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ctrforge.data import reader as reader_module
from ctrforge.data.batch import WEIGHTS, Batch
from ctrforge.data.reader import Reader
from ctrforge.engines.embedded.distributed import row_transfer
from ctrforge.engines.embedded.distributed.batches import local_batches
from ctrforge.errors import DataError
from tests.support.fitting import in_files
from tests.support.helpers import make_schema, rewrite_column, with_last

RANKS, BATCH = 3, 12
STORED = make_schema(lists=(1,))
_SINGLE, _LIST, _ = STORED.slots
SCHEMA = replace(STORED, sparse=((_SINGLE,), (_LIST,), (replace(_LIST, position=1),)), weight="label")


@pytest.fixture
def on_ranks(monkeypatch):
    """Returns a function that reads batches on all ranks. It gives their results, and what was pickled."""
    monkeypatch.setattr(reader_module, "WINDOW_ROWS", 5)
    wires = {pair: queue.Queue() for pair in itertools.permutations(range(RANKS), 2)}
    done, pickled, lock = SimpleNamespace(wait=lambda: None), collections.Counter(), threading.Lock()
    network = SimpleNamespace(
        isend=lambda tensor, to, rank: wires[rank, to].put(tensor.clone()) or done,
        recv=lambda tensor, source, rank: tensor.copy_(wires[source, rank].get(timeout=60)),
    )
    monkeypatch.setattr(row_transfer, "dist", network)

    def read(data, count, rank):
        def scatter_rows(parts, source):
            if rank != source:
                return wires[source, rank].get(timeout=60)
            with lock:
                pickled[type(parts[0])] += 1
            for other in set(range(RANKS)) - {rank}:
                wires[rank, other].put(parts[other])
            return parts[rank]

        group = SimpleNamespace(rank=rank, size=RANKS, rows_group=rank, scatter_rows=scatter_rows)
        with closing(local_batches(group, Reader(data, SCHEMA, 2), BATCH, 1, 7)) as batches:
            return list(itertools.islice(batches, count))

    def run(data, count):
        with ThreadPoolExecutor(RANKS) as pool:
            futures = [pool.submit(read, data, count, rank) for rank in range(RANKS)]
        return [future.exception() or future.result() for future in futures], pickled

    return run


def test_the_parts_make_up_the_batches_of_one_process(on_ranks, tmp_path):
    data = in_files(tmp_path, STORED, 31, 2, 0, 6, 17)
    parts, pickled = on_ranks(data, 12)
    ours = Batch.join([part for step in zip(*parts, strict=True) for part in step])
    expected = next(Reader(data, SCHEMA).forever(12 * BATCH, 1, 7))
    np.testing.assert_array_equal(ours.dense, expected.dense)
    np.testing.assert_array_equal(ours.extras[WEIGHTS], expected.labels[:, 0])
    for keys, expected_keys in zip(ours.sparse, expected.sparse, strict=True):
        np.testing.assert_array_equal(keys.values, expected_keys.values, strict=True)
        np.testing.assert_array_equal(keys.cell_offsets(), expected_keys.cell_offsets())
    assert not pickled


def test_every_rank_raises_a_files_error(on_ranks, tmp_path):
    data = in_files(tmp_path, STORED, 31, 17)
    rewrite_column(data.parts[1].path, "d0", with_last(float("inf")))
    errors, _ = on_ranks(data, 12)
    assert all(isinstance(error, DataError) and "row 17, column 'd0'" in str(error) for error in errors)
