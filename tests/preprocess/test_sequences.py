"""`--sequence` and `SequenceOf`, against lists that are cut and counted in plain Python."""

import collections
import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.utils import murmurhash3_32

from ctrforge import SettingsError
from ctrforge.data.dataset import Dataset
from ctrforge.data.reused_ids import ids_reused_since
from ctrforge.data.schema import Slot
from preprocess import Categorify, HashBucket, Normalize, QuantileBuckets, SequenceOf, Workflow, preprocess
from preprocess.compiled.workflow import CompiledWorkflow, transformation_of
from preprocess.recipes import open_workflow
from preprocess.workflow.storage import read_workflow
from tests.support.tables import rows_of

FLAGS = {"label": "click", "sequence": "history:item", "shuffle": False, "num_workers": 1}


def log(rows=120, seed=0, longest=40):
    """Histories of every length from 0 on, with repeats, and with items that the item column lacks."""
    random = np.random.default_rng(seed)
    histories = [random.integers(1000, 1060, row % (longest + 1)).tolist() for row in range(rows)]
    items = random.integers(1000, 1040, rows)
    return pd.DataFrame({"click": np.arange(rows) % 2, "history": histories, "item": items})


def vocabulary(output, name="item"):
    features = json.loads((output / "workflow/workflow.json").read_text())["features"]
    file = next(feature for feature in features if feature["name"] == name)["steps"][-1]["vocabulary"]
    return pq.read_table(output / "workflow" / file).to_pandas().set_index("value")


def lists(output, dataset="train"):
    return [ids.tolist() for ids in rows_of(output / dataset)["history"]]


def expected_ids(output, histories, length):
    ids = vocabulary(output)["id"]
    return [[ids.get(str(item), 2) for item in history[-length:]] for history in histories]


def online(output, rows):
    fitted = read_workflow(open_workflow(output))
    compiled = CompiledWorkflow(fitted, transformation_of(fitted))
    features = compiled.transform(compiled.fields.from_dicts(rows))
    assert not features.problems
    return features.to_table(compiled.schema)["history"].to_pylist()


def test_a_sequence_keeps_its_latest_items_in_order_in_the_ids_of_the_item(tmp_path):
    train, valid = log(), log(seed=1)
    valid.at[0, "history"] = [5, 1001, 5]
    result = preprocess(train=train, valid=valid, output=tmp_path, sequence_length=7, **FLAGS)
    counts = collections.Counter([*train["item"], *(item for row in train["history"] for item in row[-7:])])
    found = vocabulary(tmp_path)
    assert found["count"].to_dict() == {str(item): count for item, count in counts.items()}
    assert lists(tmp_path) == expected_ids(tmp_path, train["history"], 7)
    assert lists(tmp_path, "valid") == expected_ids(tmp_path, valid["history"], 7)
    assert rows_of(tmp_path / "train")["item"].tolist() == found["id"][train["item"].astype(str)].tolist()
    size = 3 + len(counts)
    for name in ("train", "valid"):
        slots = Dataset.open(tmp_path / name).schema().slots
        assert slots == (Slot("history", size, True, 7, ids_of="item"), Slot("item", size))
    assert result["columns"]["history"] == {
        "role": "sequence",
        "cardinality": size,
        "missing": 3 / 120,
        "unseen": 2 / sum(len(row[-7:]) for row in valid["history"]),
    }


@pytest.mark.parametrize(("longest", "kept"), [(4, 4), (70, 50)])
def test_the_default_length_is_the_longest_in_training_up_to_50(longest, kept, tmp_path):
    valid = log(seed=1, longest=70)
    preprocess(train=log(longest=longest), valid=valid, output=tmp_path / "a", **FLAGS)
    preprocess(valid=valid, workflow=tmp_path / "a", output=tmp_path / "b", shuffle=False)
    expected = expected_ids(tmp_path / "a", valid["history"], kept)
    assert lists(tmp_path / "a", "valid") == lists(tmp_path / "b", "valid") == expected
    assert online(tmp_path / "a", valid.to_dict("records")) == expected
    assert Dataset.open(tmp_path / "a/valid").max_keys("history") == kept


WRITERS = {
    "bars": lambda items: "|".join(map(str, items)),
    "spaces": lambda items: " ".join(map(str, items)),
    "commas": lambda items: ", ".join(map(str, items)),
    "python": str,
    "json texts": lambda items: json.dumps(list(map(str, items))),
    "floats": lambda items: str(list(map(float, items))),
    "numpy, wrapped": lambda items: str(np.array(items)),
    "numpy's scalars": lambda items: f"[{', '.join(f'np.int64({item})' for item in items)}]",
    "tuple": lambda items: str(tuple(items)),
    "postgres": lambda items: "{" + ",".join(map(str, items)) + "}",
}


@pytest.mark.parametrize("form", [*WRITERS, "parquet", "jsonl"])
def test_lists_are_read_however_they_were_saved(form, tmp_path):
    table = log()
    saved = table.assign(item=table["item"].astype(str))
    if form in WRITERS:
        saved["history"] = saved["history"].map(WRITERS[form])
    saved.at[41, "history"] = None  # an empty history
    file = tmp_path / f"log.{'csv' if form in WRITERS else form}"
    if form == "jsonl":
        saved.to_json(file, orient="records", lines=True)
    else:
        (saved.to_parquet if form == "parquet" else saved.to_csv)(file, index=False)
    preprocess(train=file, output=tmp_path, sequence_length=30, **FLAGS)
    expected = expected_ids(tmp_path, table["history"], 30)
    assert len(vocabulary(tmp_path)) == 60
    assert lists(tmp_path) == expected
    assert online(tmp_path, saved.to_dict("records")) == expected
    assert online(tmp_path, [{"history": np.array(row)} for row in table["history"]]) == expected


def test_a_missing_item_keeps_its_place(tmp_path):
    table = pd.DataFrame({"click": [0, 1], "item": ["a", "a"], "history": ["a|nan|a|", '["a", null]']})
    preprocess(train=table, output=tmp_path, **FLAGS)
    assert lists(tmp_path) == online(tmp_path, table.to_dict("records")) == [[3, 1, 3], [3, 1]]


def test_a_history_comes_from_a_side_table(tmp_path):
    users = log(30).assign(user=range(30))[["user", "history"]]
    users.assign(history=users["history"].map(WRITERS["bars"])).to_csv(tmp_path / "users.csv", index=False)
    table = log().drop(columns="history").assign(user=np.arange(120) % 32)
    preprocess(train=table, join=f"{tmp_path}/users.csv:user", output=tmp_path, sequence_length=5, **FLAGS)
    histories = [users["history"].get(user, []) for user in table["user"]]
    assert lists(tmp_path) == expected_ids(tmp_path, histories, 5)
    assert online(tmp_path, table.to_dict("records")) == lists(tmp_path)


def test_a_sequence_gets_the_hash_or_the_buckets_of_its_item(tmp_path):
    table = log()
    hashed = Workflow("item" >> HashBucket(17), label="click")
    preprocess(train=table, workflow=hashed, sequence="history:item", output=tmp_path, shuffle=False)
    hashes = [[murmurhash3_32(str(item), positive=True) % 17 for item in row] for row in table["history"]]
    assert lists(tmp_path) == online(tmp_path, table.to_dict("records")) == hashes

    features = ("history" >> SequenceOf("item", 3)) + ("item" >> QuantileBuckets(2))
    preprocess(train=table, workflow=Workflow(features, label="click"), output=tmp_path, shuffle=False)
    median = np.median([*table["item"], *(item for row in table["history"] for item in row[-3:])])
    assert lists(tmp_path) == [[1 + (item > median) for item in row[-3:]] for row in table["history"]]
    assert rows_of(tmp_path / "train")["item"].tolist() == (1 + (table["item"] > median)).tolist()


def test_an_item_keeps_its_id_while_a_history_has_it(tmp_path):
    def day(items, history):
        return pd.DataFrame({"click": [0, 1], "item": items, "history": [history, []]})

    preprocess(train=day(["a", "b"], ["c"]), output=tmp_path / "0", sequence_length=2, **FLAGS)
    settings = {"extend": True, "evict_after": 1, "shuffle": False}
    later = day(["a", "a"], ["c", "b", "d"])  # c is cut off
    result = preprocess(train=later, workflow=tmp_path / "0", output=tmp_path / "1", **settings)
    assert result["evicted"] == 1
    assert vocabulary(tmp_path / "1")["id"].to_dict() == {"a": 3, "b": 4, "d": 5}
    assert lists(tmp_path / "1") == [[4, 5], []]
    old, new = (Dataset.open(tmp_path / f"{number}/train") for number in (0, 1))
    reused = ids_reused_since(old.provenance.fingerprint, new)
    assert {name: ids.tolist() for name, ids in reused.items()} == {"history": [5], "item": [5]}


def test_a_rare_item_gets_an_id_whether_or_not_it_was_clicked(tmp_path, capsys):
    rows = np.arange(120)  # each item is shown once, and the odd ones are clicked
    table = pd.DataFrame(
        {"click": rows % 2, "item": rows, "history": [list(range(1, row, 2)) for row in rows]}
    )
    preprocess(train=table, output=tmp_path, **FLAGS)
    assert len(vocabulary(tmp_path)) == 120
    assert "far too low" not in capsys.readouterr().err
    preprocess(train=table, output=tmp_path, freq_threshold=2, **FLAGS)
    assert sorted(map(int, vocabulary(tmp_path).index)) == list(range(1, 119, 2))
    assert "click is 1 in 1.6% of the rows whose item has no id, and in 50.0%" in capsys.readouterr().err


def test_a_sequence_gets_the_ids_that_are_imported_for_its_item(tmp_path):
    (tmp_path / "categories").mkdir()
    imported = pd.DataFrame({"item": [1002, 1001], "item_size": [9, 5]}, index=pd.RangeIndex(3, 5))
    imported.to_parquet(tmp_path / "categories/unique.item.parquet")
    table = pd.DataFrame({"click": [0, 1], "item": [1001, 7], "history": ["1001|7|1002", ""]})
    preprocess(train=table, output=tmp_path, vocabularies=tmp_path / "categories", **FLAGS)
    assert lists(tmp_path) == [[4, 2, 3], []]


def test_known_values_get_ids_and_keep_them(tmp_path):
    (tmp_path / "catalogue.csv").write_text("id;title\n7.0;new\n1001;old\n;none\n7;again\n")
    known = {"known_values": f"{tmp_path}/catalogue.csv:item=id"}
    table = pd.DataFrame({"click": [0, 1], "item": [1001, 1002], "history": ["", ""]})
    preprocess(train=table, output=tmp_path / "0", freq_threshold=3, **known, **FLAGS)
    assert vocabulary(tmp_path / "0")["id"].to_dict() == {"1001": 3, "7": 4}
    later = {"train": table.assign(item=8, history="8"), "workflow": tmp_path / "0", "output": tmp_path / "1"}
    assert preprocess(**later, extend=True, evict_after=1)["evicted"] == 1
    assert preprocess(**later, extend=True, evict_after=1, **known)["evicted"] == 0
    with pytest.raises(SettingsError, match="--known_values can't change"):
        preprocess(**later, **known)


@pytest.mark.parametrize("threshold", [1, 3])
@pytest.mark.parametrize(("first", "warns"), [("1001", False), ("1,001", True), ("1 001", True)])
def test_known_values_that_the_rows_write_differently_get_a_warning(
    tmp_path, capsys, first, warns, threshold
):
    (tmp_path / "catalogue.csv").write_text(f"item;title\n{first};old\n7;new\n")
    known = f"{tmp_path}/catalogue.csv:item"
    preprocess(train=log(), output=tmp_path / "out", known_values=known, freq_threshold=threshold, **FLAGS)
    assert (f"no listed value of item, such as ['{first}', '7']" in capsys.readouterr().err) == warns


def test_a_yaml_recipe_and_the_flag_make_the_same_workflow(tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "label: click\nfeatures:\n"
        "  - {columns: history, operators: [{SequenceOf: {item: item, max_length: 6}}]}\n"
        "  - {columns: item, operators: [{Categorify: {freq_threshold: 1}}]}\n"
    )
    preprocess(train=log(), workflow=tmp_path / "recipe.yaml", output=tmp_path / "a")
    preprocess(train=log(), output=tmp_path / "b", sequence_length=6, **FLAGS)
    assert Dataset.open(tmp_path / "a/train").provenance == Dataset.open(tmp_path / "b/train").provenance


def test_items_that_the_two_columns_write_differently_get_a_warning(tmp_path, capsys):
    preprocess(train=log(), output=tmp_path, **FLAGS)
    assert "no item of the sequence" not in capsys.readouterr().err
    preprocess(train=log().assign(item=lambda t: "v" + t["item"].astype(str)), output=tmp_path, **FLAGS)
    assert "no item of the sequence history is a value of item" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sequence": "history"}, "as in history:item_id"),
        ({"sequence": "item:item"}, "as in history:item_id"),
        ({"sequence": "histroy:item"}, "no column 'histroy'. Did you mean"),
        ({"sequence": "history:click"}, "must therefore be categorical"),
        ({"sequence": ["history:item", "history:other"]}, "ids of both"),
        ({"sequence": ["history:item", "other:history"]}, "is a sequence itself"),
        ({"drop": "item"}, "must therefore be categorical"),
        ({"continuous": "history"}, "two roles"),
        ({"sequence": (), "sequence_length": 3}, "applies with --sequence only"),
        ({"extend": True, "sequence_length": 3}, "--extend keeps each sequence's length"),
        ({"sequence_length": 10**6}, "at most 65,536"),
        ({"known_values": "items.csv"}, "--known_values must be FILE:KEY"),
        ({"known_values": "items.csv:itme"}, "no column 'itme' has a vocabulary. Did you mean"),
        ({"engine": "nvtabular"}, "can't fit the sequence 'history'"),
    ],
)
def test_a_mistake_in_the_flags_is_named(settings, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        preprocess(train=log().assign(other=1), output=tmp_path, **{**FLAGS, **settings})


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (("h" >> SequenceOf("item")) + ("item" >> Normalize()), "is not categorical"),
        (("h" >> SequenceOf("itme")) + ("item" >> Categorify()), "is no feature. Did you mean"),
        (("h" >> SequenceOf("item") >> HashBucket(3)) + ("item" >> Categorify()), "no operator after"),
    ],
)
def test_a_mistake_in_a_workflow_is_named(features, message):
    with pytest.raises(SettingsError, match=message):
        Workflow(features, label="click")
