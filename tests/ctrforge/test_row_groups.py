"""A Parquet file that is put together from row groups equals the one that pyarrow writes."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge.data import writer
from ctrforge.data.dataset import DATASET_FORMAT
from ctrforge.data.row_groups import EncodedGroup, write_groups
from ctrforge.io.staging import replacing
from tests.support.helpers import contents, make_schema, random_table

SCHEMA = make_schema(sizes=(7, 50, 3) * 6, lists=(1,))


@pytest.mark.parametrize("options", [writer._PARQUET_OPTIONS, {"use_dictionary": False}])
@pytest.mark.parametrize("rows_in_group", [1, 150, 3000])
def test_the_file_is_pyarrows(options, rows_in_group, tmp_path):
    rows = min(20 * rows_in_group, 3000)
    kept = {
        "text": [None if n % 3 else "é" * (n % 200) for n in range(rows)],
        "flag": np.arange(rows) % 2 == 0,
        "time": pa.array(np.arange(rows), pa.timestamp("ms", "UTC")),
        "nested": [{"a": n} for n in range(rows)],
        "nothing": pa.nulls(rows),
    }
    table = pa.table({**random_table(SCHEMA, rows).to_pydict(), **kept}, metadata={"stamp": "x"})
    groups = [table.slice(start, rows_in_group) for start in range(0, rows, rows_in_group)]
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    assert write_groups(ours, (EncodedGroup(group, options) for group in groups)) == rows
    with pq.ParquetWriter(theirs, table.schema, **options) as file:
        for group in groups:
            file.write_table(group)
    assert ours.read_bytes() == theirs.read_bytes()
    assert duckdb.execute("select sum(c0) from read_parquet(?)", [str(ours)]).fetchall() == [
        (table["c0"].to_numpy().sum(),)
    ]


def test_a_dataset_does_not_depend_on_the_number_of_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_ROWS", 20)
    monkeypatch.setattr(writer, "ROW_GROUPS_PER_FILE", 4)
    table, written = random_table(SCHEMA, 250), []
    for workers in (1, 6):
        with replacing(tmp_path, DATASET_FORMAT) as staging:
            staging.commit(writer.write_dataset(staging, [table], SCHEMA, None, workers=workers))
        written.append(contents(tmp_path))
    assert written[0] == written[1]
    assert pq.read_table([tmp_path / f"part_{n}.parquet" for n in range(4)]).to_pydict() == table.to_pydict()
