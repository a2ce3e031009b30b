import itertools
import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge import DataError
from ctrforge.data import reader as reader_module
from ctrforge.data import writer
from ctrforge.data.batch import Batch
from ctrforge.data.dataset import Dataset
from ctrforge.data.pbtxt import read_features, schema_text
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema, Slot
from tests.support.helpers import GOLDEN, make_dataset, make_schema, random_table, rewrite_column, with_last

ROWS = 1003
SCHEMA = make_schema(lists=(1,))


@pytest.fixture
def table():
    """d0 numbers the rows."""
    return (
        random_table(SCHEMA, ROWS).drop_columns("d0").append_column("d0", [np.arange(ROWS, dtype=np.float32)])
    )


@pytest.fixture
def dataset(table, tmp_path, monkeypatch):
    """Several files, row groups and shuffle windows."""
    monkeypatch.setattr(writer, "ROW_GROUP_ROWS", 50)
    monkeypatch.setattr(writer, "ROW_GROUPS_PER_FILE", 6)
    monkeypatch.setattr(reader_module, "PIECE_ROWS", 70)
    monkeypatch.setattr(reader_module, "WINDOW_ROWS", 250)
    return make_dataset(tmp_path / "set", table, SCHEMA)


def stream(dataset, rows, batch_size=59, workers=1, **options):
    batches = Reader(dataset, SCHEMA, workers).forever(batch_size, **options)
    return Batch.join(list(itertools.islice(batches, -(-rows // batch_size)))).slice(0, rows)


def numbers(batch):
    return batch.dense[:, 0].astype(int).tolist()


def read_all(folder):
    dataset = Dataset.open(folder)
    return Batch.join(list(Reader(dataset, dataset.schema()).once(100)))


def test_the_layout_is_nvtabulars(dataset):
    folder = dataset.source
    names = [f"part_{n}.parquet" for n in range(4)]
    assert (folder / "_file_list.txt").read_text() == "4\n" + "".join(f"{folder / name}\n" for name in names)
    metadata = json.loads((folder / "_metadata.json").read_text())
    assert [(e["file_name"], e["num_rows"]) for e in metadata["file_stats"]] == [
        (name, pq.read_metadata(folder / name).num_rows) for name in names
    ]
    fields = pq.read_schema(folder / names[0])
    assert fields.types == [pa.int64(), pa.list_(pa.int64()), pa.int64(), *[pa.float32()] * 3]
    described = [entry for role in ("cats", "conts", "labels") for entry in metadata[role]]
    assert described == [{"col_name": name, "index": index} for index, name in enumerate(fields.names)]
    assert dataset.schema() == SCHEMA


@pytest.mark.parametrize("batch_size", [1, 64, ROWS, 5000])
def test_evaluation_reads_every_row_once_in_order(dataset, batch_size):
    batches = list(Reader(dataset, SCHEMA).once(batch_size))
    assert numbers(Batch.join(batches)) == list(range(ROWS))
    assert {len(batch) for batch in batches[:-1]} <= {batch_size}


def test_a_file_is_opened_once_however_many_pieces_and_epochs_are_read(dataset, monkeypatch):
    opened = []
    open_file = pa.OSFile
    monkeypatch.setattr(pa, "OSFile", lambda path: opened.append(path) or open_file(path))
    stream(dataset, 2 * ROWS, seed=5)
    assert sorted(opened) == [str(part.path) for part in dataset.parts]


def test_each_epoch_is_a_new_permutation_with_rows_kept_whole(dataset, table):
    rows = stream(dataset, 2 * ROWS, seed=5)
    first, second = numbers(rows)[:ROWS], numbers(rows)[ROWS:]
    assert sorted(first) == sorted(second) == list(range(ROWS))
    assert first != second
    assert np.mean(np.diff(first) == 1) < 0.05

    keys, source = rows.sparse[0], table.take(numbers(rows)).to_pylist()
    bags = [keys.values[start:stop].tolist() for start, stop in itertools.pairwise(keys.offsets)]
    assert bags == [bag for r in source for bag in ([r["c0"]], [7 + k for k in r["c1"]], [57 + r["c2"]])]
    assert rows.labels[:, 0].tolist() == [row["label"] for row in source]


def test_order_follows_the_seed_alone_and_can_be_entered_anywhere(dataset):
    order = numbers(stream(dataset, 3 * ROWS, seed=5))
    assert numbers(stream(dataset, 3 * ROWS, batch_size=2048, workers=3, seed=5)) == order
    assert numbers(stream(dataset, ROWS, seed=6)) != order[:ROWS]
    for start in (1, 300, ROWS, ROWS + 777):
        assert numbers(stream(dataset, 600, seed=5, start=start)) == order[start : start + 600]
    assert numbers(stream(dataset, ROWS + 5, seed=None)) == [*range(ROWS), *range(5)]


def test_a_moved_or_copied_dataset_reads_its_own_files(dataset, tmp_path):
    copy = shutil.copytree(dataset.source, tmp_path / "copy")
    (copy / "_manifest.json").unlink()
    assert {part.path.parent for part in Dataset.open(copy).parts} == {copy}
    assert Dataset.open(dataset.source.rename(tmp_path / "moved") / "_file_list.txt").rows == ROWS


def test_an_edited_file_list_is_followed(dataset, table, tmp_path):
    other = make_dataset(tmp_path / "other", table[:9], SCHEMA)
    (dataset.source / "_file_list.txt").write_text(f"1\n{other.parts[0].path}\n")
    assert Dataset.open(dataset.source).rows == 9


def test_nvtabulars_own_datasets_open():
    criteo = Dataset.open(GOLDEN / "criteo/train")
    sizes = json.loads((GOLDEN / "criteo/stats.json").read_text())["embedding_sizes"]
    assert {slot.name: slot.size for slot in criteo.schema().slots} == {
        k: size for k, (size, _) in sizes.items()
    }
    assert (criteo.rows, len(criteo.dense), criteo.labels) == (1000, 13, ("label",))
    slots = Dataset.open(GOLDEN / "multihot/train").schema().slots
    assert [(slot.is_list, slot.max_keys) for slot in slots] == [(False, 1), (False, 1), (True, 5), (True, 5)]
    assert len(read_all(GOLDEN / "multihot/valid")) == 150


def test_the_binary_spelling_of_a_schemas_metadata_reads_the_same(tmp_path):
    folder = shutil.copytree(GOLDEN / "multihot/valid", tmp_path / "valid")
    binary = r"""    extra_metadata {
      type_url: "type.googleapis.com/google.protobuf.Struct"
      value: "\\n\\021\\n\\013{\\"max: 9}\\022\\002 #\\000"
    }
"""
    text, count = re.subn(
        r"(?ms)^    extra_metadata \{$.*?^    \}\n", binary, (folder / "schema.pbtxt").read_text()
    )
    (folder / "schema.pbtxt").write_text(text)
    assert count == 7
    assert Dataset.open(folder).schema() == Dataset.open(GOLDEN / "multihot/valid").schema()


def test_roles_come_from_the_schema_when_the_metadata_has_none(tmp_path):
    folder = shutil.copytree(GOLDEN / "multihot/valid", tmp_path / "valid")
    (folder / "_metadata.json").write_text('{"file_stats": [], "cats": [], "conts": [], "labels": []}')
    assert Dataset.open(folder).schema() == Dataset.open(GOLDEN / "multihot/valid").schema()


def test_other_number_types_are_cast(dataset):
    before = read_all(dataset.source)
    for part in dataset.parts:
        rewrite_column(part.path, "c0", lambda values: np.array(values, np.int32))
        rewrite_column(part.path, "d1", lambda values: np.array(values, np.float64))
        rewrite_column(part.path, "label", lambda values: np.array(values, bool))
    after = read_all(dataset.source)
    assert (after.dense == before.dense).all()
    assert (after.labels == before.labels).all()
    assert (after.sparse[0].values == before.sparse[0].values).all()


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("c0", with_last(7), "column 'c0': id 7 is outside the slot, whose size 7"),
        ("c0", with_last(-1), "column 'c0': id -1 is outside"),
        ("c0", with_last(1.5), "row 103, column 'c0': 1.5 is no id"),
        ("c0", with_last(None), "row 103, column 'c0': the value is missing"),
        ("c0", lambda values: list(map(str, values)), "column 'c0': it holds string values"),
        ("c1", with_last([1, 50]), "column 'c1': id 50 is outside"),
        ("c1", with_last([1, None]), "row 103, column 'c1': nan is no id"),
        ("d1", with_last(float("nan")), "row 103, column 'd1': nan is not a finite"),
        ("d1", with_last(float("-inf")), "row 103, column 'd1': -inf is not a finite"),
        ("d1", with_last(1e300), "row 103, column 'd1': 1e.300 is not a finite"),
        ("label", with_last(2), "row 103, column 'label': the label is 2"),
    ],
)
def test_a_bad_value_in_the_last_file_is_named(dataset, column, change, message):
    rewrite_column(dataset.parts[-1].path, column, change)
    with pytest.raises(DataError, match=f"part_3.parquet, {message}"):
        read_all(dataset.source)


def flip_a_data_byte(file):
    content = bytearray(file.read_bytes())
    content[pq.read_metadata(file).row_group(0).column(4).data_page_offset - 3] ^= 1
    file.write_bytes(content)


def cut(file):
    file.write_bytes(file.read_bytes()[:-30])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("part_2.parquet", lambda file: file.unlink(), "is missing"),
        ("part_2.parquet", lambda file: file.write_bytes(b""), "is empty, truncated"),
        ("part_2.parquet", cut, "is empty, truncated"),
        ("part_2.parquet", flip_a_data_byte, "checksum"),
        ("part_2.parquet", lambda file: pq.write_table(pq.read_table(file)[:9], file), "has 9 rows"),
        ("part_2.parquet", lambda file: pq.write_table(pq.read_table(file).drop_columns("d1"), file), "'d1'"),
        ("_file_list.txt", lambda file: file.write_text(""), "is not a file list"),
        (
            "_file_list.txt",
            lambda file: file.write_text("2\npart_0.parquet\n"),
            "announces 2 files but lists 1",
        ),
        ("_metadata.json", cut, "is damaged"),
        ("_manifest.json", cut, "is damaged"),
        ("schema.pbtxt", cut, "is damaged"),
    ],
)
def test_a_damaged_file_is_named(dataset, name, damage, message):
    damage(dataset.source / name)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read_all(dataset.source)


def test_a_list_over_the_limit_is_refused_and_one_at_it_is_not(dataset):
    def read(limit):
        return list(Reader(dataset, Schema(SCHEMA.labels, (), SCHEMA.sparse, limit)).once(ROWS))

    assert len(read(4)[0]) == ROWS
    with pytest.raises(DataError, match="column 'c1': the list has 4 keys, but --nnz_per_slot allows 3"):
        read(3)


def test_any_column_name_stays_text_in_the_schema(tmp_path):
    names = ['a" } feature { name: "b', "größe\\n #1", "two\nlines"]
    schema = Schema((names[0],), (names[1],), ((Slot(names[2], 5),),))
    (tmp_path / "schema.pbtxt").write_text(schema_text(schema))
    features = read_features(tmp_path / "schema.pbtxt")
    assert [(f.name, f.cardinality) for f in features] == [(names[2], 5), (names[1], None), (names[0], None)]
