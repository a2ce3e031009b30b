"""With the real NVTabular, in the environment that `make nvtabular` makes."""

import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from preprocess import Categorify, FillMedian, Normalize, Workflow, preprocess
from tests.support.golden import assert_same_rows, golden_files, golden_recipe
from tests.support.helpers import GOLDEN, ROOT

pytestmark = pytest.mark.slow

READ = """
import json, sys, nvtabular
data = nvtabular.Dataset(sys.argv[1], engine="parquet", cpu=True)
rows, schema = data.to_ddf().compute(), data.schema
tagged = {tag: schema.select_by_tag(tag).column_names for tag in ("categorical", "continuous", "target")}
genres = [[int(item) for item in items] for items in rows["genres"]]
print(json.dumps([tagged, schema["user"].int_domain.max, schema["genres"].is_list, genres]))
"""


@pytest.fixture
def python():
    path = ROOT / ".venv-nvtabular/bin/python"
    if not os.path.exists(path):
        pytest.skip("needs NVTabular: run `make nvtabular`")
    return path


def test_nvtabular_fits_our_recipe_and_reads_our_dataset(python, tmp_path):
    settings = {**golden_files("multihot"), "workflow": golden_recipe("multihot"), "shuffle": False}
    result = preprocess(**settings, output=tmp_path / "theirs", engine="nvtabular", nvtabular_python=python)
    ours = preprocess(**settings, output=tmp_path / "ours")
    assert result["columns"] == ours["columns"]
    # It orders equally frequent values in its own way.
    for file in (tmp_path / "ours/workflow/categories").iterdir():
        our_counts, their_counts = (
            pq.read_table(f).to_pydict() for f in (file, tmp_path / "theirs/workflow/categories" / file.name)
        )
        assert (our_counts["count"], set(our_counts["value"])) == (
            their_counts["count"],
            set(their_counts["value"]),
        )
    found, golden = (
        pq.read_table(folder / "valid/part_0.parquet")
        for folder in (tmp_path / "theirs", GOLDEN / "multihot")
    )
    assert found["price"].to_pylist() == pytest.approx(golden["price"].to_pylist(), abs=1e-6)

    preprocess(
        valid=settings["valid"], workflow=tmp_path / "theirs", output=tmp_path / "again", shuffle=False
    )
    assert_same_rows(tmp_path / "again/valid", tmp_path / "theirs/valid")

    tagged, largest, is_list, genres = json.loads(
        subprocess.check_output([python, "-c", READ, ours["train"]])
    )
    assert tagged == {
        "categorical": ["user", "item", "genres", "tags"],
        "continuous": ["price", "views"],
        "target": ["label"],
    }
    assert (largest + 1, is_list) == (ours["columns"]["user"]["cardinality"], True)
    assert genres == pq.read_table(tmp_path / "ours/train/part_0.parquet")["genres"].to_pylist()


def test_what_nvtabular_gets_wrong_doesnt_reach_our_workflow(python, tmp_path):
    table = pa.table(
        {
            "id": [2**53, 2**53 + 1, 2**53 + 1, None] * 50,
            "none": [None] * 200,
            "x": [0.1] * 200,
            "y": [0, 1] * 100,
        }
    )
    features = (["id", "none"] >> Categorify(freq_threshold=2, max_size=4)) + (
        "x" >> FillMedian() >> Normalize()
    )
    settings = {
        "train": table,
        "valid": table.set_column(2, "x", [[0.2] * 200]),
        "workflow": Workflow(features, label="y"),
    }
    preprocess(**settings, output=tmp_path / "theirs", engine="nvtabular", nvtabular_python=python)
    preprocess(**settings, output=tmp_path / "ours")
    assert_same_rows(tmp_path / "theirs/valid", tmp_path / "ours/valid")


def test_a_python_without_nvtabular_is_named(cli, raw, tmp_path):
    command = ["preprocess", "--preset", "criteo", "--train", raw / "valid.tsv", "--output", tmp_path]
    cli(*command, "--engine", "nvtabular", "--nvtabular_python", sys.executable).refused(
        "can't run NVTabular"
    )
