"""Each operator against hand-worked values, numpy, scikit-learn and NVTabular's recorded output."""

import bisect
import collections
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from sklearn.utils import murmurhash3_32

from ctrforge import DataError, SettingsError
from preprocess import (
    Bucketize,
    Categorify,
    Clip,
    FillMedian,
    FillMissing,
    HashBucket,
    LogOp,
    Normalize,
    Split,
    Workflow,
    get_embedding_sizes,
    preprocess,
)
from preprocess.readers import partitions
from preprocess.readers.fast_parser import parse_plain
from preprocess.vocabulary.counting import count_values
from preprocess.vocabulary.dictionary import dictionary_encode
from tests.support.golden import assert_same_rows, golden_files, golden_recipe
from tests.support.helpers import GOLDEN


@pytest.fixture
def apply(tmp_path, monkeypatch):
    """Fits the operators on one column, over many small blocks, and returns the transformed rows."""
    monkeypatch.setattr(partitions, "_BLOCK_ROWS", 97)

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
        ([Normalize()], [[1], [2]], "one value a row"),
        ([LogOp(), Categorify()], [[1, 2], [], [3, -5]], "row 3, column 'x': LogOp"),
        ([Categorify()], [[0] * 70_000], "65,536 is the most"),
        ([Bucketize([1])], [1, None], "Put FillMissing before Bucketize"),
        ([HashBucket(5, "modulus")], ["7", "a"], "row 2, column 'x': 'a' is not a whole number"),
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


@pytest.mark.parametrize("case", ["criteo", "multihot"])
def test_with_nvtabulars_vocabularies_the_output_is_nvtabulars(case, tmp_path):
    settings = {**golden_files(case), "workflow": golden_recipe(case), "shuffle": False}
    preprocess(**settings, output=tmp_path, vocabularies=GOLDEN / case)
    for name in ("train", "valid"):
        assert_same_rows(tmp_path / name, GOLDEN / case / name)

    # NVTabular orders equally frequent values arbitrarily, so a fresh fit has its sizes and counts only.
    preprocess(**settings, output=tmp_path)
    sizes = json.loads((GOLDEN / case / "stats.json").read_text())["embedding_sizes"]
    groups = sizes if isinstance(sizes, list) else [sizes]
    assert get_embedding_sizes(tmp_path) == {
        name: tuple(pair) for group in groups for name, pair in group.items()
    }
    for file in tmp_path.glob("workflow/categories/*"):
        name = file.name.split(".")[1]
        theirs = pq.read_table(GOLDEN / case / f"categories/unique.{name}.parquet")[f"{name}_size"]
        assert pq.read_table(file)["count"].to_pylist() == theirs.to_pylist()


@pytest.mark.parametrize("seed", range(4))
def test_fill_median_is_exact_over_many_blocks(apply, seed):
    random = np.random.default_rng(seed)
    values = np.round(
        random.lognormal(size=500 + seed) * random.choice([-1e-3, 1, 1e9], 500 + seed), 9 - 3 * seed
    )
    values[::11] = np.nan
    assert apply([FillMedian()], values, [None, 1.0]) == [np.float32(np.nanmedian(values)), 1]
    assert apply([FillMedian()], [None, None]) == [0, 0]


@pytest.mark.parametrize("seed", range(3))
def test_hashes_are_murmurhash3_wherever_a_value_stands(apply, seed):
    random = np.random.default_rng(seed)
    words = ["".join(random.choice(list("ab7é€😀"), length)) for length in random.integers(1, 12, 300)]
    hashes = [murmurhash3_32(word, positive=True) for word in words]
    assert apply([HashBucket(1000)], [*words, None]) == [*(bits % 1000 for bits in hashes), 0]
    ids = apply([Categorify(num_buckets=7)], ["known"], [*words, None, "known"])
    assert ids == [*(2 + bits % 7 for bits in hashes), 1, 9]


def test_modulus_and_bucketize_equal_python(apply):
    assert apply([HashBucket(10, "modulus")], ["-3", "25.0", None, str(2**70 + 1)]) == [
        7,
        5,
        0,
        (2**70 + 1) % 10,
    ]
    values = np.random.default_rng(0).integers(-3, 14, 300) / 2
    assert apply([Bucketize([0, 2.5, 5])], values) == [bisect.bisect_right([0, 2.5, 5], x) for x in values]


def test_lists_are_worked_item_by_item_however_they_are_written(apply):
    lists, ids = [["b", "a", "b"], [], None, ["c"], ["b", None]], [[3, 4, 3], [], [], [5], [3, 1]]
    assert apply([Categorify()], lists) == apply([Split(), Categorify()], lists) == ids
    for written in (
        ["b| a|b", "", None, "c"],
        ['["b", "a","b"]', "[]", None, "['c']"],
        ["['b' 'a' 'b']", "[ ]", "|", "[c]"],
    ):
        assert apply([Split(), Categorify()], lists, written) == ids[:4]
    assert apply([FillMissing(9), LogOp(), Bucketize([1])], [[0, None], [5]]) == [[0, 1], [1]]
    assert apply([Categorify()], [[7, 7], [8]], [8, None]) == [[4], []]


@pytest.mark.parametrize("longest", [3, 8, 20])
def test_encoding_a_column_loses_nothing(longest):
    random = np.random.default_rng(longest)
    words = [
        "".join(random.choice(["a", "b", "\0"], size)) for size in random.integers(longest + 1, size=3000)
    ]
    column = pc.if_else(np.arange(3000) % 5 > 0, pa.array(words, pa.large_string()), None)[
        5:
    ]  # nulls with bytes
    assert dictionary_encode(column).to_pylist() == column.to_pylist()
    counted = count_values(column)
    found = Counter()
    for value, count in zip(*counted.to_pydict().values(), strict=True):
        found[value] += count
    assert found == Counter(column.drop_null().to_pylist())


def test_a_column_can_be_read_twice():
    columns = parse_plain(b"1,a-long-word\n" * 500, ",", 2, [1, 1, 0, 1], [False] * 4, [""])
    assert [set(column.to_pylist()) for column in columns] == [{"a-long-word"}] * 2 + [{"1"}, {"a-long-word"}]
