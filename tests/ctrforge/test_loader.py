import pytest
import torch
from torch.utils.data import DataLoader

from ctrforge import SettingsError
from ctrforge.data import reader
from ctrforge.loader import Batches
from tests.support.fitting import in_files
from tests.support.helpers import make_schema, random_table

SCHEMA = make_schema(lists=(1,))


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A file list, and its rows."""
    monkeypatch.setattr(reader, "WINDOW_ROWS", 50)
    data = in_files(tmp_path, SCHEMA, 60, 0, 7, 34)
    (tmp_path / "list.txt").write_text(
        "".join(f"{line}\n" for line in [4, *(part.path for part in data.parts)])
    )
    (tmp_path / "schema.pbtxt").write_bytes((tmp_path / "data/schema.pbtxt").read_bytes())
    return tmp_path / "list.txt", random_table(SCHEMA, 101).to_pylist()


def as_rows(batches):
    rows = []
    for batch in batches:
        ids, offsets = batch.pop("c1")
        lists = [part.tolist() for part in ids.split(offsets.diff().tolist())]
        rows += [
            {"c1": ids, **{name: batch[name][n].item() for name in batch}} for n, ids in enumerate(lists)
        ]
    return rows


def test_batches_hold_the_files_rows_by_name(files):
    batches = Batches(files[0], 25)
    assert as_rows(batches) == files[1]
    assert (len(batches), batches.cardinalities) == (5, {"c0": 7, "c1": 50, "c2": 3})
    first = next(iter(Batches(files[0], 25, categorical=["c2"], continuous=[])))
    assert {name: value.dtype for name, value in first.items()} == {"c2": torch.int64, "label": torch.float32}
    assert [len(batch["c0"]) for batch in Batches(files[0], 25, drop_last=True)] == [25] * 4


@pytest.mark.parametrize(("ranks", "size"), [(1, 8), (2, 25), (3, 11), (4, 5)])
def test_ranks_share_each_epochs_rows_in_as_many_batches_each(ranks, size, files):
    def epoch(number):
        loaders = [
            Batches(files[0], size, shuffle=True, rank=rank, world_size=ranks) for rank in range(ranks)
        ]
        for loader in loaders:
            loader.set_epoch(number)
        assert {len([batch for batch in loader if 0 < len(batch["c0"]) <= size]) for loader in loaders} == {
            len(loaders[0])
        }
        return [row for loader in loaders for row in as_rows(loader)]

    assert sorted(epoch(1), key=lambda row: row["d0"]) == sorted(files[1], key=lambda row: row["d0"])
    assert epoch(0) == epoch(0) != epoch(1)


def test_dataloader_workers_divide_the_batches(files):
    loader = DataLoader(
        Batches(files[0], 10, shuffle=True), batch_size=None, num_workers=2, persistent_workers=True
    )
    rows = as_rows(loader)
    loader.dataset.set_epoch(1)
    assert as_rows(loader) != rows
    assert sorted(rows, key=lambda row: row["d0"]) == sorted(files[1], key=lambda row: row["d0"])


def test_a_wrong_choice_is_named(files):
    with pytest.raises(SettingsError, match="no feature column is chosen"):
        Batches(files[0], 10, categorical=[], continuous=[])
    with pytest.raises(SettingsError, match="no continuous column 'c0'"):
        Batches(files[0], 10, continuous=["c0"])
