"""The reader's threads and its compact batches change nothing about the rows or their order."""

import hashlib
import itertools
import pickle
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge.data import reader as reader_module
from ctrforge.data import writer
from ctrforge.data.batch import Batch
from ctrforge.data.dataset import Part
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema, Slot
from ctrforge.runtime.prefetch import mapped_ahead
from tests.support.helpers import as_batch, make_dataset, make_schema, random_table

ROWS, PIECE, WINDOW = 430, 40, 100
SCHEMA = make_schema(sizes=(7, 50), lists=(1,))
TABLE = random_table(SCHEMA, ROWS).drop_columns("d0").append_column("d0", [np.arange(ROWS, dtype=np.float32)])


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_ROWS", PIECE)
    monkeypatch.setattr(reader_module, "PIECE_ROWS", PIECE)
    monkeypatch.setattr(reader_module, "WINDOW_ROWS", WINDOW)
    return make_dataset(tmp_path / "set", TABLE, SCHEMA)


def first_batches(reader, count, start=0):
    return Batch.join(list(itertools.islice(reader.forever(43, 5, start), count)))


def released_order(seed, epoch):
    """The order of an epoch's rows in the first release, which its checkpoints rely on."""
    pieces = np.split(np.arange(ROWS), range(PIECE, ROWS, PIECE))
    windows = [[]]
    for number in np.random.default_rng([seed, epoch, 0]).permutation(len(pieces)):
        if len(windows[-1]) >= WINDOW:
            windows.append([])
        windows[-1] += pieces[number].tolist()
    return [
        rows[position]
        for number, rows in enumerate(windows, start=1)
        for position in np.random.default_rng([seed, epoch, number]).permutation(len(rows))
    ]


@pytest.mark.parametrize("workers", [1, 7])
def test_the_order_is_that_of_the_first_release(dataset, workers):
    rows = first_batches(Reader(dataset, SCHEMA, workers), 19, start=43)
    assert rows.dense[:, 0].tolist() == (released_order(5, 0) + released_order(5, 1))[43:]


def test_windows_of_the_real_size_have_the_order_that_the_first_release_gave(tmp_path):
    """The digest comes from that release's own reader. It also shows if numpy's permutations change."""
    schema, parts = make_schema(sizes=(300_000,), dense=0), []
    table = pa.table({"c0": np.arange(300_000), "label": np.zeros(300_000, np.float32)})
    for start, rows, group_rows in [(0, 170_000, 20_000), (170_000, 999, 100), (170_999, 129_001, 50_000)]:
        pq.write_table(table.slice(start, rows), tmp_path / f"{start}.parquet", row_group_size=group_rows)
        parts.append(Part.open(tmp_path / f"{start}.parquet"))
    dataset = replace(make_dataset(tmp_path / "set", table.slice(0, 1), schema), parts=tuple(parts))
    with closing(Reader(dataset, schema, 3).forever(2048, 5, start=70 * 2048)) as batches:
        keys = b"".join(batch.sparse[0].values.tobytes() for batch in itertools.islice(batches, 250))
    assert hashlib.sha256(keys).hexdigest()[:16] == "0cbb861303ef79c7"


@pytest.mark.parametrize("with_pooled", [False, True])
def test_a_sequences_items_stay_with_their_row(dataset, with_pooled):
    single, history = SCHEMA.slots
    items = [replace(history, position=position, max_keys=1) for position in range(5)]
    slots = (single, *[history] * with_pooled, *items)
    rows = first_batches(Reader(dataset, replace(SCHEMA, sparse=(slots,)), 3), 10)
    expected = []
    for row in TABLE.take(rows.dense[:, 0].astype(int)).to_pylist():
        keys = [7 + id for id in row["c1"]]
        expected += [[row["c0"]], *[keys] * with_pooled, *(keys[::-1][n : n + 1] for n in range(5))]
    (found,) = rows.sparse
    assert found.values.dtype == np.int64
    assert [found.values[a:b].tolist() for a, b in itertools.pairwise(found.offsets)] == expected


@pytest.mark.parametrize("size", [2**31 - 11, 2**31 - 10, 2**31 - 9, 2**40])
def test_keys_near_the_end_of_int32_keep_their_values(size):
    schema = Schema(("label",), (), ((Slot("a", 10), Slot("b", size)),))
    batch = as_batch(pa.table({"a": [9], "b": [size - 1], "label": [1.0]}), schema)
    assert batch.sparse[0].values.tolist() == [9, size + 9]


def test_several_windows_are_read_at_once(dataset, monkeypatch):
    reader, together = Reader(dataset, SCHEMA, 3), threading.Barrier(3, timeout=60)
    read = reader.read
    monkeypatch.setattr(reader, "read", lambda window: (together.wait(), read(window))[1])
    windows = list(itertools.islice(reader.windows(5, 0), 6))
    assert [len(rows) for rows in reader.read_ahead(windows)] == [window.rows for window in windows]


@pytest.mark.parametrize(("weight", "ahead"), [(0, 4), (1, 4), (2, 2), (100, 1)])
def test_fewer_large_items_are_worked_on_ahead(weight, ahead):
    items = itertools.count()
    with closing(mapped_ahead(abs, items, 4, lambda _: weight)) as results:
        assert [next(results), next(results)] == [0, 1]
    assert next(items) == 2 + ahead


def test_an_items_error_comes_in_its_turn():
    results = mapped_ahead(lambda number: 1 / number, [1, 2, 0, 4], 4)
    assert [next(results), next(results)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_reader_can_be_sent_to_a_spawned_process(dataset):
    reader = Reader(dataset, SCHEMA)
    expected = first_batches(reader, 2).dense
    assert (first_batches(pickle.loads(pickle.dumps(reader)), 2).dense == expected).all()
