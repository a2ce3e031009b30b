"""Parts of times, crosses, quantile buckets, shared vocabularies and side tables, against pandas."""

import datetime
import functools
import json
import operator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.utils import murmurhash3_32

from ctrforge import DataError, SettingsError
from preprocess import (
    Bucketize,
    Categorify,
    DatePart,
    FillMissing,
    HashedCross,
    JoinExternal,
    JoinGroupby,
    Normalize,
    QuantileBuckets,
    Rename,
    Split,
    TargetEncoding,
    Workflow,
    preprocess,
)
from preprocess.workflow import statistics
from tests.support.derived import USERS, log
from tests.support.tables import rows_of


@pytest.fixture
def run(tmp_path):
    def run(table, features, **settings):
        workflow = Workflow(features, label="click")
        preprocess(train=table, workflow=workflow, output=tmp_path, shuffle=False, **settings)
        return rows_of(tmp_path / "train")

    return run


def values_of(folder, name, ids):
    """The values that have these ids in a feature's vocabulary."""
    manifest = json.loads((folder / "workflow/workflow.json").read_text())
    step = next(feature for feature in manifest["features"] if feature["name"] == name)["steps"][-1]
    stored = pq.read_table(folder / "workflow" / step["vocabulary"]).to_pydict()
    return [dict(zip(stored["id"], stored["value"], strict=True)).get(each) for each in ids]


# These span both of a year's changes of the clock.
TIMES = pd.Series(pd.date_range("2024-03-09", "2024-11-05", periods=500, tz="UTC").floor("s"))
SECONDS = (TIMES - pd.Timestamp(0, tz="UTC")) // pd.Timedelta("1s")
SPELLINGS = {
    "zoned type": TIMES.dt.tz_convert("Asia/Tokyo"),
    "naive type": TIMES.dt.tz_localize(None),
    "iso": TIMES.dt.strftime("%Y-%m-%d %H:%M:%S"),
    "iso with offsets": TIMES.dt.tz_convert("Europe/Paris").map(pd.Timestamp.isoformat),
    "bigquery": TIMES.dt.strftime("%Y-%m-%d %H:%M:%S.250 UTC"),
    "seconds": SECONDS,
    "fractions": SECONDS + 0.5,
    "milliseconds as text": (SECONDS * 1000).astype(str),
    "microseconds": SECONDS * 10**6,
    "nanoseconds": SECONDS * 10**9,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_parts_of_a_time_are_those_of_pandas_in_any_spelling(spelling, run):
    parts = {part: part for part in ("minute", "hour", "day", "month", "year")} | {"weekday": "day_of_week"}
    features = functools.reduce(operator.add, ("t" >> DatePart(part, "America/St_Johns") for part in parts))
    rows = run(pd.DataFrame({"t": SPELLINGS[spelling], "click": 1}), features)
    local = TIMES.dt.tz_convert("America/St_Johns").dt
    for part, attribute in parts.items():
        assert rows[f"t_{part}"].tolist() == getattr(local, attribute).tolist()


@pytest.mark.parametrize(
    ("value", "format", "weekday"),
    [
        ("2024-05-31", None, 4),
        ("2024/05/31", None, 4),
        (20240531, None, 4),
        (datetime.date(2024, 5, 31), None, 4),
        ("31.05.2024", "%d.%m.%Y", 4),
        ("2024-05-31 00:00:00", None, 3),
        (24053100, "%y%m%d%H", 3),
    ],
)
def test_a_date_is_the_same_in_every_zone_but_a_midnight_is_not(value, format, weekday, run):
    features = "t" >> DatePart("weekday", "America/Denver", format) >> FillMissing(-1)
    rows = run(pa.table({"t": [value, None], "click": [0, 1]}), features)
    assert rows["t_weekday"].tolist() == [weekday, -1]


def test_a_value_that_is_no_time_is_named_or_skipped(run):
    table = pa.table({"t": ["2024-05-31 07:00", "soon", "1e300"], "click": [0, 1, 1]})
    with pytest.raises(DataError, match="row 2, column 't': 'soon' is no time"):
        run(table, "t" >> DatePart("hour"))
    assert run(table, "t" >> DatePart("hour"), on_bad_rows="skip")["t_hour"].tolist() == [7]


def test_a_cross_has_one_id_for_each_combination(run, tmp_path):
    table = pd.DataFrame({"a": ["1", "12", None, "1", None], "b": [23, 3, 3, 23, None], "click": 1})
    rows = run(table, ([["a", "b"]] >> Categorify(encode_type="combo")) + (["a", "b"] >> HashedCross(97)))
    texts = ["1\x1f23", "12\x1f3", "\x1f3", "1\x1f23", None]
    assert values_of(tmp_path, "a_b", rows["a_b"]) == texts
    assert rows["a_X_b"].tolist() == [murmurhash3_32(text or "", positive=True) % 97 for text in texts]


@pytest.mark.parametrize("chunk", [100, 1 << 20])
def test_quantile_buckets_are_those_of_numpy(chunk, run, monkeypatch):
    monkeypatch.setattr(statistics, "_VALUES_PER_CHUNK", chunk)
    values = np.random.default_rng(0).normal(size=1001)
    table = pd.DataFrame({"x": [*values, np.nan], "rare": [0] * 990 + [5] * 12, "none": np.nan, "click": 1})
    rows = run(table, ["x", "rare", "none"] >> QuantileBuckets(7))
    limits = np.quantile(values, np.arange(1, 7) / 7, method="inverted_cdf")
    assert rows["x"].tolist() == [*(1 + np.digitize(values, limits, right=True)), 0]
    assert (rows["rare"].value_counts().to_dict(), set(rows["none"])) == ({1: 990, 2: 12}, {0})


def test_a_number_for_bucketize_gets_a_warning(cli, tmp_path):
    log(50).to_parquet(tmp_path / "log.parquet")
    for boundaries, is_warned in ((10, True), ([10], False)):
        features = [{"columns": "price", "operators": {"Bucketize": {"boundaries": boundaries}}}]
        (tmp_path / "recipe.yaml").write_text(json.dumps({"label": "click", "features": features}))
        files = ["--train", tmp_path / "log.parquet", "--workflow", tmp_path / "recipe.yaml"]
        outcome = cli("preprocess", *files, "--output", tmp_path / "out", "--json")
        assert outcome.json["columns"]["price"]["cardinality"] == 2
        assert outcome.err.count("For 10 buckets, write QuantileBuckets(10)") == is_warned


def test_one_column_makes_several_features(run):
    table = log(100)
    rows = run(table, ["price"] + ("price" >> Bucketize([5]) >> Rename(name="dear")))
    assert rows["price"].tolist() == pytest.approx(table["price"].tolist())
    assert rows["dear"].tolist() == (table["price"] >= 5).tolist()


def test_a_group_shares_one_vocabulary_through_extensions(run, tmp_path):
    table = pd.DataFrame({"item": ["a", "b", "c"], "seen": ["b|d", "d|b", "c"], "click": 1})
    rows = run(table, [["item", "seen"]] >> Split() >> Categorify(freq_threshold=2))
    assert [list(ids) for ids in rows["item"]] == [[2], [3], [4]]
    assert [list(ids) for ids in rows["seen"]] == [[3, 5], [5, 3], [4]]
    later = pd.DataFrame({"item": ["e"], "seen": ["e|b"], "click": 1})
    result = preprocess(train=later, workflow=tmp_path, extend=True, output=tmp_path / "later")
    assert [column["cardinality"] for column in result["columns"].values()] == [7, 7]
    assert list(rows_of(tmp_path / "later/train")["seen"][0]) == [6, 3]
    assert len(list((tmp_path / "later/workflow/categories").iterdir())) == 1
    # `a` has been seen once before, in the other column. `c` and `d` are idle, and `e` is in use.
    last = pd.DataFrame({"item": ["e"], "seen": ["a|b"], "click": 1})
    settings = {"extend": True, "evict_after": 1, "output": tmp_path / "last"}
    assert preprocess(train=last, workflow=tmp_path / "later", **settings)["evicted"] == 1
    assert [list(ids) for ids in rows_of(tmp_path / "last/train").iloc[0, :2]] == [[6], [4, 3]]


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_a_join_is_the_left_merge_of_pandas(form, run, tmp_path):
    users = pd.concat([USERS, USERS[:3], pd.DataFrame({"user": [None], "age": [1]})])  # keys become floats
    if form != "frame":
        getattr(users, f"to_{form}")(tmp_path / f"users.{form}", index=False)
    cities = pd.DataFrame({"name": ["a", "b"], "size": [10, 20], "unused": "x"})
    joined = "user" >> JoinExternal(users if form == "frame" else tmp_path / f"users.{form}", on="user")
    joined >>= JoinExternal(cities, on="city", on_ext="name")
    table = log(300)
    rows = run(table, joined["age", "size"] >> FillMissing(-1))
    merged = table.merge(USERS, how="left").merge(cities, how="left", left_on="city", right_on="name")
    assert rows[["age", "size"]].to_numpy().tolist() == merged[["age", "size"]].fillna(-1).to_numpy().tolist()
    assert pq.read_schema(tmp_path / "workflow/tables/1.parquet").names == ["city", "size"]


@pytest.fixture
def command(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log(300).drop(columns=["device", "vec"]).to_csv("log.csv", index=False)
    USERS.to_csv("users.csv", index=False)
    return lambda *flags: cli("preprocess", "--train", "log.csv", "--shuffle=false", "--json", *flags)


def test_flags_and_yaml_give_the_features_of_python(command, tmp_path):
    features = (
        ("user" >> JoinExternal(USERS, on="user"))[[("site", "city")]] >> Categorify(2, encode_type="combo")
    ) + ("price" >> QuantileBuckets() >> Rename(postfix="_bucket"))
    features += [["user", "site"]] >> TargetEncoding("click", kfold=10, fold_seed=0) >> Normalize()
    preprocess(train="log.csv", workflow=Workflow(features, label="click"), output="python", shuffle=False)
    (tmp_path / "recipe.yaml").write_text("""
label: click
join: [{file: users.csv, key: user}]
features:
  - {columns: [[site, city]], operators: {Categorify: {freq_threshold: 2, encode_type: combo}}}
  - {columns: price, operators: [QuantileBuckets, {Rename: {postfix: _bucket}}]}
  - columns: [[user, site]]
    operators: [{TargetEncoding: {target: click, kfold: 10, fold_seed: 0}}, Normalize]
""")
    assert command("--workflow", "recipe.yaml", "--output", "yaml").json
    flags = ["--cross", "Site:city", "--quantile_buckets", "price", "--target_encoding", "user:site"]
    flags += ["--count_encoding", "time_hour", "--join", "users.csv:user"]
    columns = command("--label", "click", *flags, "--output", "flags").json["columns"]
    assert {"age", "city", "time_hour_count"} <= set(columns)
    expected = rows_of("python/train")
    for folder in ("yaml", "flags"):
        pd.testing.assert_frame_equal(rows_of(f"{folder}/train")[expected.columns], expected)


def test_extend_takes_a_newer_side_table(command):
    assert command("--label", "click", "--join", "users.csv:user", "--output", "first").json
    pd.DataFrame({"id": range(40), "age": 20, "city": "d"}).to_csv("today.csv", index=False)
    again = ["--workflow", "first", "--output", "second"]
    command(*again, "--join", "today.csv:user=id").refused("--join can't change a workflow")
    command(*again, "--extend", "--join", "today.csv:item=id").refused("no side table with the key item")
    assert command(*again, "--extend", "--join", "today.csv:user=id").json["columns"]["age"]["missing"] == 0
    assert set(rows_of("second/train")["city"]) == {6}


def test_a_side_column_whose_name_is_taken_gets_a_prefix_and_few_matches_a_warning(command):
    pd.DataFrame({"user": [1, 2], "price": [0.5, 1.5]}).to_csv("few.csv", index=False)
    outcome = command("--label", "click", "--join", "few.csv:user", "--output", "out")
    assert outcome.json["columns"]["price"]["missing"] == 0 < outcome.json["columns"]["user_price"]["missing"]
    assert f"few.csv has the user of only {log(300)['user'].isin([1, 2]).sum()} of 300 rows" in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--join", "users.csv"], "must be FILE:KEY"),
        (["--join", "users.csv:uid"], "the log has no column 'uid'"),
        (["--join", "users.csv:item"], "users.csv"),
        (["--join", "nobody.csv:user"], "does not exist"),
        (["--join", "log.csv:user"], "has different rows for the key"),
        (["--join", "users.csv:user", "--drop", "age,city"], "no feature uses a column of users.csv"),
        (["--join", "users.csv:user", "--weight", "age"], "'age' comes from users.csv"),
        (["--join", "users.csv:user", "--keep_columns", "city"], "'city' comes from users.csv"),
        (["--join", "users.csv:user", "--continuous", "city"], "comes from users.csv, by this row's user"),
        (["--cross", "site"], "Name two or more columns"),
        (["--cross", "site:itm"], "no column 'itm'"),
        (["--cross", "site:click"], "the label 'click' is an input"),
        (["--quantile_buckets", "site"], "is not a number"),
        (["--time_zone", "Europe/Pariss"], "Europe/Paris"),
    ],
)
def test_a_wrong_flag_is_refused(flags, message, command):
    command("--label", "click", "--output", "out", *flags).refused(message)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: [["a", "b"]] >> Normalize(), "needs an operator that takes several columns"),
        (lambda: "a" >> HashedCross(9), "two or more columns"),
        (lambda: "a" >> Normalize() >> DatePart("hour"), "Put DatePart first"),
        (lambda: "a" >> DatePart("week"), "weekday"),
        (lambda: "a" >> TargetEncoding("y"), "'y' is no label"),
        (lambda: "a" >> TargetEncoding("click", kfold=1), "from 2 to"),
        (lambda: "a" >> JoinGroupby(stats=["sum"]), "count"),
        (lambda: "a" >> JoinGroupby() >> Categorify(), "Use QuantileBuckets"),
        (lambda: ["a", "b"] >> Rename(name="c"), "Give postfix"),
        (lambda: ["a"] + ("a" >> Normalize()), "its own name with Rename"),
        (lambda: ("user" >> JoinExternal(USERS, on="user"))["town"], "no column 'town' to select"),
    ],
)
def test_a_wrong_workflow_is_refused(declare, message):
    with pytest.raises(SettingsError, match=message):
        Workflow(declare(), label="click")


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_a_group_in_a_flag_may_begin_with_a_field(form, tmp_path):
    table = log(200)
    table.to_parquet(tmp_path / "log.parquet")
    table.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    flags = {"cross": ["device.os:item"], "count_encoding": ["device.os:item"], "drop": ["device"]}
    preprocess(train=tmp_path / f"log.{form}", label="click", output=tmp_path / "out", **flags)
    counts = table.assign(os=table["device"].str["os"]).value_counts(["os", "item"])
    rows = rows_of(tmp_path / "out/train")
    assert rows["device.os_item"].nunique() == len(counts) == 24
    assert rows["device.os_item_count"].nunique() == counts.nunique()


def test_a_flagged_feature_whose_name_is_taken_gets_an_underscore(tmp_path):
    table = log(200)[["click", "user"]].assign(user_count=0.5)
    result = preprocess(train=table, label="click", count_encoding=["user", "User"], output=tmp_path)
    assert list(result["columns"]) == ["user", "user_count", "user_count_"]


@pytest.mark.parametrize("partition", ["city", "user"])
def test_the_partition_folders_of_a_side_table_are_its_columns(partition, run, tmp_path):
    USERS.to_parquet(tmp_path / "users", partition_cols=[partition], index=False)
    table = log(100)
    rows = run(table, ("user" >> JoinExternal(tmp_path / "users", on="user"))["city"] >> Categorify())
    expected = table.merge(USERS, how="left")["city"].fillna("").tolist()
    assert [city or "" for city in values_of(tmp_path, "city", rows["city"])] == expected


def test_extend_takes_a_later_side_table_alone(command):
    cities = pd.DataFrame({"city": list("abc"), "age": [0.5, 1.5, 2.5]})
    cities.to_csv("cities.csv", index=False)
    assert command(
        "--label", "click", "--join", "users.csv:user", "cities.csv:city", "--output", "first"
    ).json
    cities.assign(age=2.5).to_csv("cities.csv", index=False)
    assert command("--workflow", "first", "--extend", "--join", "cities.csv:city", "--output", "second").json
    first, second = rows_of("first/train"), rows_of("second/train")
    assert set(second["city_age"]) == {0, first["city_age"].max()}
    assert second["age"].tolist() == first["age"].tolist()


def test_a_side_table_may_have_another_decimal_mark_than_the_log(command):
    USERS.to_csv("commas.csv", index=False, sep=";", decimal=",")
    for name in ("users", "commas"):
        assert command("--label", "click", "--join", f"{name}.csv:user", "--output", name).json
    pd.testing.assert_frame_equal(rows_of("commas/train"), rows_of("users/train"))


def test_the_key_of_a_join_may_be_a_field(tmp_path):
    table = log(100)[["click", "device"]]
    pd.DataFrame({"os": ["ios", "android"], "share": [0.3, 0.7]}).to_csv(tmp_path / "os.csv", index=False)
    join = [f"{tmp_path}/os.csv:device.os=os"]
    preprocess(train=table, label="click", join=join, output=tmp_path / "out", shuffle=False)
    is_android = table["device"].str["os"] == "android"
    assert (rows_of(tmp_path / "out/train")["share"] > 0).tolist() == is_android.tolist()


@pytest.mark.parametrize(("fitted", "later"), [("float32", "float64"), ("float64", "float32")])
def test_a_value_on_a_boundary_has_one_bucket_in_either_precision(fitted, later, run, tmp_path):
    table = pd.DataFrame({"price": [0.1, 1.1, 9.99, 19.99, 25], "click": 1})
    run(table.astype({"price": fitted}), "price" >> QuantileBuckets(5), valid=table.astype({"price": later}))
    for name in ("train", "valid"):
        assert rows_of(tmp_path / name)["price"].tolist() == [1, 2, 3, 4, 5]
