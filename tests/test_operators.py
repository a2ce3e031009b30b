import collections
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge import DataError, SettingsError
from ctrforge.data import criteo
from ctrforge.store.folder import StoredFolder
from preprocess import Categorify, Clip, FillMissing, LogOp, Normalize, Workflow, preprocess, sources
from preprocess.statistics import Vocabulary
from preprocess.storage import WORKFLOW_FORMAT, read_workflow
from preprocess.values import as_text
from tests.helpers import GOLDEN


@pytest.fixture
def apply(tmp_path, monkeypatch):
    """Fits the operators on one column, over many small blocks, and returns the transformed rows."""
    monkeypatch.setattr(sources, "_BLOCK_ROWS", 97)

    def run(operators, train, valid=None):
        features = ["x"]
        for operator in operators:
            features >>= operator
        frames = [
            pa.table({"x": x, "y": np.zeros(len(x))}) for x in (train, train if valid is None else valid)
        ]
        workflow = Workflow(features, label="y")
        result = preprocess(
            train=frames[0], valid=frames[1], output=tmp_path, workflow=workflow, shuffle=False
        )
        return pq.read_table(f"{result['valid']}/part_0.parquet")["x"].to_pylist()

    return run


WORDS = ["b", "a", "b", None, "c", "c", "c", "d", "e", "e"]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({}, [3, 4, 5, 6, 7, 1, 2]),
        ({"freq_threshold": 2}, [3, 4, 5, 2, 2, 1, 2]),
        ({"max_size": 4}, [3, 2, 2, 2, 2, 1, 2]),
        ({"max_size": 3}, [2, 2, 2, 2, 2, 1, 2]),
        ({"max_size": 7, "freq_threshold": 2}, [3, 4, 5, 2, 2, 1, 2]),
    ],
)
def test_categorify_by_hand(apply, options, ids):
    assert apply([Categorify(**options)], WORDS, ["c", "b", "e", "a", "d", None, "unseen"]) == ids


@pytest.mark.parametrize("seed", range(3))
def test_categorify_equals_a_counter(apply, seed):
    random = np.random.default_rng(seed)
    words = ["é" * (rank % 4) + str(rank) * (rank % 5) for rank in random.zipf(1.2, 5000) % 3000]
    counts = collections.Counter(words)
    ids = {word: 3 + n for n, word in enumerate(sorted(counts, key=lambda word: (-counts[word], word)))}
    assert apply([Categorify()], words) == [ids[word] for word in words]


def test_a_category_is_the_same_whatever_its_type(apply):
    assert apply([Categorify()], [2**53, 2**53 + 1, 2**53 + 1, None]) == [4, 3, 3, 1]
    assert apply([Categorify()], ["7", "7", "1"], [7.0, 1.0, 1.7, float("nan")]) == [3, 4, 2, 1]
    assert apply([Categorify()], [None, None], ["a", None]) == [2, 1]
    with pytest.raises(DataError, match="ids may have merged"):
        apply([Categorify()], [2.0**60])


def test_numeric_operators_equal_numpy(apply):
    raw = np.random.default_rng(0).normal(5, 20, 1000)
    raw[::7] = np.nan
    logs = np.log(np.clip(np.nan_to_num(raw, nan=3), 0, 40) + 1)
    ours = apply([FillMissing(3), Clip(0, 40), LogOp(), Normalize()], raw)
    np.testing.assert_allclose(ours, (logs - logs.mean()) / logs.std(ddof=1), atol=1e-6)

    once = np.clip((raw - np.nanmean(raw)) / np.nanstd(raw, ddof=1), None, 1)
    twice = np.nan_to_num((once - np.nanmean(once)) / np.nanstd(once, ddof=1))
    ours = apply([Normalize(), Clip(max_value=1), Normalize(), FillMissing()], raw)
    np.testing.assert_allclose(ours, twice, atol=1e-6)


def test_normalize_survives_offsets_constants_and_blank_columns(apply):
    steps = np.arange(300) % 10
    np.testing.assert_allclose(
        apply([Normalize()], 1.7e9 + steps), (steps - 4.5) / steps.std(ddof=1), atol=1e-6
    )
    assert apply([Normalize()], [0.1] * 300, [0.2]) == pytest.approx([0.1])
    assert apply([Normalize(), FillMissing()], [None, None], [2.0, None]) == [2, 0]


@pytest.mark.parametrize(
    ("operators", "values", "message"),
    [
        ([LogOp()], [0, -1], "row 2, column 'x': LogOp is undefined for -1"),
        ([Normalize()], [1, 2, None], "row 3, column 'x': the value is missing. Add FillMissing"),
        ([Clip(0, 1)], [float("inf")], "row 1, column 'x': the value is infinite"),
        ([], [1e39], "too large for float32"),
        ([Normalize()], [1e200, -1e200], "too large for Normalize"),
        ([Categorify()], [[1], [2]], "one value a row"),
    ],
)
def test_a_value_that_would_spoil_training_is_refused(apply, operators, values, message):
    with pytest.raises(DataError, match=message):
        apply(operators, values)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Clip(), "Clip: give min_value"),
        (lambda: Clip(2, 1), "above max_value"),
        (lambda: Categorify(max_size=2), "3 reserved ids"),
        (lambda: Categorify(freq_threshold=1.5), "Categorify: freq_threshold must be a whole number"),
        (lambda: ["a"] >> LogOp() >> Normalize, "takes an operator such as Normalize"),
        (lambda: Workflow(["a"] >> Categorify() >> LogOp(), label="y"), "Put Categorify last"),
        (lambda: Workflow((["a"] >> LogOp()) + "a", label="y"), "'a' is in the workflow twice"),
    ],
)
def test_a_wrong_recipe_is_refused(mistake, message):
    with pytest.raises(SettingsError, match=message):
        mistake()


def test_the_classic_recipe_gives_nvtabulars_output(tmp_path):
    golden = GOLDEN / "criteo"
    continuous = criteo.CONTINUOUS >> FillMissing() >> Clip(min_value=0) >> Normalize()
    features = (criteo.CATEGORICAL >> Categorify(max_size=100)) + continuous + ["label"]
    workflow = Workflow(features, label="label", names=criteo.COLUMNS)
    raw = {name: golden / f"raw/{name}.tsv" for name in ("train", "valid")}
    preprocess(**raw, output=tmp_path, workflow=workflow, shuffle=False)

    ours, theirs = (pq.read_table(folder / "valid/part_0.parquet") for folder in (tmp_path, golden))
    assert ours.schema.equals(theirs.schema)
    for name in ("label", *criteo.CONTINUOUS):
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)

    # NVTabular orders equally frequent values arbitrarily, so ids are compared with its own vocabularies.
    fitted = read_workflow(StoredFolder.open(tmp_path / "workflow", WORKFLOW_FORMAT))
    sizes = json.loads((golden / "stats.json").read_text())["embedding_sizes"]
    frame = pd.read_csv(raw["valid"], sep="\t", names=criteo.COLUMNS, dtype=str)
    for name in criteo.CATEGORICAL:
        unique = pq.read_table(golden / f"categories/unique.{name}.parquet")
        counts = unique[f"{name}_size"].to_numpy()
        assert fitted.vocabulary(name).cardinality == sizes[name][0]
        assert fitted.vocabulary(name).counts.tolist() == counts.tolist()
        vocabulary = Vocabulary(as_text(unique[name].combine_chunks()), counts)
        assert (
            vocabulary.encode(as_text(pa.array(frame[name].tolist(), from_pandas=True))).tolist()
            == theirs[name].to_pylist()
        )
