"""The recipes and files behind NVTabular's recorded output."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.data import criteo
from preprocess import (
    Categorify,
    Clip,
    FillMedian,
    FillMissing,
    LogOp,
    Normalize,
    Workflow,
)
from tests.support.helpers import GOLDEN


def golden_recipe(case):
    """Our workflow for the recipe that NVTabular ran in `case`: criteo or multihot."""
    if case == "criteo":
        continuous = criteo.CONTINUOUS >> FillMissing() >> Clip(min_value=0) >> Normalize()
        features = (criteo.CATEGORICAL >> Categorify(max_size=100)) + continuous + ["label"]
        return Workflow(features, label="label", names=criteo.COLUMNS)
    features = ["user", "item", "genres", "tags"] >> Categorify(freq_threshold=3)
    features += ("price" >> FillMedian() >> Normalize()) + (
        "views" >> FillMissing() >> Clip(0, 1000) >> LogOp()
    )
    return Workflow(features, label="label")


def golden_files(case):
    """The raw training and validation files of `case`, as arguments for `preprocess`."""
    return {name: next(GOLDEN.glob(f"{case}/raw/{name}.*")) for name in ("train", "valid")}


def assert_same_rows(ours, theirs):
    """Asserts that two dataset folders hold the same rows in the same order."""
    ours, theirs = (pa.concat_tables(map(pq.read_table, sorted(f.glob("part_*")))) for f in (ours, theirs))
    assert sorted(ours.column_names) == sorted(theirs.column_names)
    for name in ours.column_names:
        if pa.types.is_floating(ours[name].type):
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)
        else:
            assert ours[name].to_pylist() == theirs[name].to_pylist()
