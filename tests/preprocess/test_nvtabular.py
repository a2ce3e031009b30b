"""With the real NVTabular, in the environment that `make nvtabular` makes."""

import functools
import json
import operator
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from preprocess import Categorify, FillMedian, Normalize, Workflow, preprocess
from tests.support.derived import USERS, log
from tests.support.golden import assert_same_rows, golden_files, golden_recipe
from tests.support.helpers import GOLDEN, ROOT
from tests.support.tables import rows_of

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


# The same text runs on NVTabular's operators and on ours. With kfold=1, NVTabular learns from all rows.
DERIVED = """
joined = ["user"] >> ops.JoinExternal(users, on="user")
groups = [
    joined["age"] >> ops.FillMissing(-1) >> ops.Rename(postfix="_filled"),
    [["user", "item"]] >> ops.Categorify(encode_type="joint"),
    [["item", "site"]] >> ops.Categorify(encode_type="combo"),
    ["item", ["user", "site"]] >> ops.JoinGroupby(stats=["count"], **counting),
    ["user", ["item", "site"]] >> ops.TargetEncoding("click", kfold=kfold, p_smooth=5),
    ["user", "item"] >> ops.HashedCross(20),
]
"""
TRANSFORM = f"""
import nvtabular, pandas
from nvtabular import ops
users, kfold = pandas.read_parquet("users.parquet"), 1
counting = dict(cont_cols=["click"])  # it fails without a column, though it only counts
{DERIVED}
parts = []
for features in groups:
    data = nvtabular.Dataset(pandas.read_parquet("log.parquet"), cpu=True)
    parts.append(nvtabular.Workflow(features).fit_transform(data).to_ddf().compute())
pandas.concat(parts, axis=1).to_parquet("theirs.parquet")
"""


def test_derived_features_have_nvtabulars_names_and_values(python, tmp_path):
    table = log(600)[["click", "user", "item", "site"]].dropna().reset_index(drop=True)
    table.to_parquet(tmp_path / "log.parquet")
    USERS.to_parquet(tmp_path / "users.parquet")
    subprocess.run([python, "-c", TRANSFORM], cwd=tmp_path, check=True)
    theirs = pq.read_table(tmp_path / "theirs.parquet").to_pandas()
    names = {"ops": sys.modules["preprocess"], "users": USERS, "kfold": 3, "counting": {}}
    exec(DERIVED, names)
    workflow = Workflow(functools.reduce(operator.add, names["groups"]), label="click")
    preprocess(train=table, valid=table, workflow=workflow, output=tmp_path, shuffle=False)
    ours = rows_of(tmp_path / "valid").drop(columns="click")
    assert set(ours) == set(theirs)
    for name in ("age_filled", "item_count", "user_site_count", "TE_user_click", "TE_item_site_click"):
        assert ours[name].tolist() == pytest.approx(theirs[name].tolist(), abs=1e-6), name
    # It orders equally frequent values in its own way, so the ids need only correspond, count for count.
    for columns in (["user", "item"], ["item_site"]):
        our_ids, their_ids = (rows[columns].to_numpy().ravel() for rows in (ours, theirs))
        assert len(set(zip(our_ids, their_ids, strict=True))) == len(set(our_ids)) == len(set(their_ids))
        assert np.bincount(our_ids).tolist() == np.bincount(their_ids).tolist()
