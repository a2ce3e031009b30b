"""The roles of times, codes, indexes, records and vectors, and the warning of a leak."""

import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge import DataError
from preprocess import Categorify, Workflow, preprocess
from tests.support.derived import log
from tests.support.tables import rows_of

RANDOM = np.random.default_rng(0)
TIMES = pd.Series(pd.date_range("2024-03-01", periods=400, freq="47min"))


@pytest.fixture
def run(cli, tmp_path):
    def run(table, *flags, form="csv"):
        file = tmp_path / f"log.{form}"
        table = table if "click" in table else table.assign(click=np.arange(len(table)) % 7 % 2, app="a")
        if form == "jsonl":
            table.to_json(file, orient="records", lines=True)
        else:
            getattr(table, f"to_{form}")(file, index=False)
        common = ["--label", "click", "--output", tmp_path, "--shuffle=false", "--json"]
        return cli("preprocess", "--train", file, *common, *flags)

    return run


def cardinalities(outcome):
    return {name: column["cardinality"] for name, column in outcome.json["columns"].items() if name != "app"}


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("when", TIMES, {"when_hour": 27, "when_weekday": 10}),
        ("time_ms", TIMES.map(lambda t: t.value // 10**6), {"time_ms_hour": 27, "time_ms_weekday": 10}),
        ("createdAt", TIMES.map(pd.Timestamp.timestamp), {"createdAt_hour": 27, "createdAt_weekday": 10}),
        ("hour", TIMES.dt.strftime("%y%m%d%H"), {"hour_hour": 27, "hour_weekday": 10}),
        ("when", TIMES.dt.date, {"when_weekday": 10}),
        ("date", TIMES.dt.strftime("%Y%m%d"), {"date_weekday": 10}),
        ("shop", TIMES.dt.strftime("%Y%m%d"), {"shop": 16}),
        ("play_time_ms", np.arange(400) * 977, {"play_time_ms": None}),
        ("when", ["2024-02-31", "2024-02-01"] * 200, {"when": 5}),
        ("ip", np.arange(400) % 50 * 3001, {"ip": None, "ip_code": 53}),
        ("f1", np.arange(400) * 3001, {"f1": None}),
        ("price", np.arange(400) % 50 * 3001, {"price": None}),
        ("Unnamed: 0", np.arange(400) % 100, {}),
        ("index", np.arange(40), {}),
        ("index", np.arange(40) % 4, {"index": 7}),
    ],
)
@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_roles(name, values, expected, form, run):
    assert cardinalities(run(pd.DataFrame({name: values}), form=form)) == expected


def test_flags_override_times_and_give_the_zone(run, tmp_path):
    table = pd.DataFrame({"a": ["2024-03-01 23:30"] * 4, "b": 1_709_335_800, "b_hour": "taken"})
    outcome = run(table, "--categorical", "a", "--time", "b", "--time_zone", "Asia/Kolkata")
    assert list(cardinalities(outcome)) == ["a", "b_hour_", "b_weekday", "b_hour"]
    assert pd.read_parquet(next(tmp_path.glob("workflow/categories/*.b_hour_.*")))["value"].tolist() == ["5"]
    assert "--time_zone has no effect" in run(table, "--drop", "a", "--time_zone", "Asia/Kolkata").err


def test_the_time_of_the_split_gives_features_but_later_files_may_lack_it(run, tmp_path):
    outcome = run(pd.DataFrame({"when": TIMES}), "--split_by", "when", "--valid_fraction", 0.1)
    assert list(cardinalities(outcome)) == ["when_hour", "when_weekday"]
    preprocess(valid=pa.table({"app": ["a"], "click": [1]}), workflow=tmp_path, output=tmp_path / "later")
    assert rows_of(tmp_path / "later/valid").to_dict("records") == [
        {"when_hour": 1, "when_weekday": 1, "app": 3, "click": 1}
    ]


def nested_log():
    table = log(200)[["click", "vec"]]
    table["device"] = [{"os": "ab"[n % 2], "screen": {"size": n / 8}} if n % 9 else None for n in range(200)]
    return table


@pytest.mark.parametrize("form", ["parquet", "jsonl", "csv"])
def test_records_and_vectors_become_columns(form, run, tmp_path):
    table = written = nested_log()
    if form == "csv":
        written = table.assign(device=table["device"].map(lambda record: record and json.dumps(record)))
    expected = {"vec[0]": None, "vec[1]": None, "device.os": 5, "device.screen.size": None}
    assert cardinalities(run(written, form=form)) == expected
    rows = rows_of(tmp_path / "train")
    flat = pd.DataFrame(table["vec"].tolist(), columns=["vec[0]", "vec[1]"]).assign(click=table["click"])
    flat["device.os"] = table["device"].map(lambda record: record and record["os"])
    flat["device.screen.size"] = table["device"].map(lambda record: record and record["screen"]["size"])
    for name in ("vec[0]", "vec[1]", "device.screen.size"):
        standard = (flat[name] - flat[name].mean()) / flat[name].std()
        np.testing.assert_allclose(rows[name], standard.fillna(0), atol=1e-6)
    preprocess(valid=flat, workflow=tmp_path, output=tmp_path / "flat", shuffle=False)
    pd.testing.assert_frame_equal(rows_of(tmp_path / "flat/valid"), rows)


def test_flags_name_fields_and_vectors_of_whole_numbers(run):
    table = nested_log().assign(vec=[[n, 2 * n, 3] for n in range(200)], ragged=[[0.5], [0.5, 1.5]] * 100)
    outcome = run(table, "--drop", "Device.screen", "--continuous", "vec", form="parquet")
    assert list(cardinalities(outcome)) == ["vec[0]", "vec[1]", "vec[2]", "device.os"]
    assert "vectors of different lengths" in outcome.err
    run(table, "--drop", "device.oss", form="parquet").refused("no column 'device.oss'", "device.os")


@pytest.mark.parametrize("value", [1.5, "text", {"kind": "a"}])
def test_a_field_of_something_that_lacks_it_is_refused(value, tmp_path):
    workflow = Workflow("device.os" >> Categorify(), label="click")
    with pytest.raises(DataError, match=r"has no column 'device\.os'"):
        preprocess(train=pa.table({"device": [value], "click": [1]}), workflow=workflow, output=tmp_path)


def test_a_column_that_decides_the_label_is_named(run):
    click = np.sort(RANDOM.random(400) < 0.2)
    leaks = {
        "install_time": TIMES.where(click),
        "watched": click + RANDOM.random(400),
        "skipped": -2.0 * click + RANDOM.random(400),
        "status": np.where(click, RANDOM.choice(["a", "c"], 400), RANDOM.choice(["b", "d"], 400)),
    }
    honest = {"strong": click + RANDOM.normal(0, 0.6, 400), "user": RANDOM.integers(0, 300, 400)}
    table = pd.DataFrame({"click": click, **leaks, **honest})
    warned = [line.split("'")[1] for line in run(table).err.splitlines() if "alone decides" in line]
    assert warned == list(leaks)
    assert "alone decides" not in run(table, "--drop", *leaks).err


def test_inferred_dates_have_one_weekday_as_text_and_as_midnights(run, tmp_path):
    table = pd.DataFrame({"day": TIMES.dt.floor("D"), "time": TIMES, "click": np.arange(400) % 2})
    assert run(table, "--time_zone", "America/Denver").json
    preprocess(train=table, workflow=tmp_path, output=tmp_path / "frame", shuffle=False)
    pd.testing.assert_frame_equal(rows_of(tmp_path / "frame/train"), rows_of(tmp_path / "train"))


def test_a_leak_is_found_beside_bad_labels(run):
    clicks = np.arange(200) % 2
    table = pd.DataFrame({"click": [*clicks, "oops", 7], "paid": [*clicks, 0, 0]})
    assert "column 'paid' alone decides 'click'" in run(table, "--on_bad_rows", "skip").err


@pytest.mark.parametrize(
    ("values", "is_warned"),
    [
        (TIMES.dt.strftime("%d.%m.%Y %H:%M"), True),
        (TIMES.dt.strftime("%m/%d/%y"), True),
        (TIMES.dt.strftime("%d %b %Y"), True),
        ([*TIMES.astype(str), "0000-00-00 00:00:00"], True),
        (TIMES, False),
        (["10.2.14", "9.1.20"] * 20, False),
    ],
)
def test_dates_that_give_no_weekday_get_a_warning(values, is_warned, run):
    assert ("gives no hour or weekday" in run(pd.DataFrame({"seen": values})).err) == is_warned


@pytest.mark.parametrize(("start", "is_warned"), [(45443, True), (1_717_000_000, False)])
def test_the_day_numbers_of_a_spreadsheet_get_a_warning(start, is_warned, run):
    outcome = run(pd.DataFrame({"seen": start + np.arange(50) / 4}), "--time", "seen")
    assert outcome.err.count("a spreadsheet's day numbers") == is_warned


@pytest.mark.parametrize("values", [(b"x", b"y"), (decimal.Decimal(1), decimal.Decimal(2))])
def test_a_map_may_hold_any_type_and_be_inside_a_struct(values, tmp_path):
    kind = pa.map_(pa.string(), pa.array(values).type)
    maps = pa.array([[("k", values[0])]] * 3 + [[("k", values[1])]] * 2 + [[], None], kind)
    table = pa.table({"m": maps, "s": pa.StructArray.from_arrays([maps], ["m"]), "click": [1] * 7})
    pq.write_table(table, tmp_path / "log.parquet")
    preprocess(train=tmp_path / "log.parquet", label="click", output=tmp_path, shuffle=False)
    rows = rows_of(tmp_path / "train")
    assert rows["m.k"].tolist() == rows["s.m.k"].tolist() == [3, 3, 3, 4, 4, 1, 1]


@pytest.mark.parametrize(
    ("form", "values"),
    [
        ("csv", ["[1.5, 2.5]"] * 9 + ["none"]),
        ("csv", ["[1.5, 2.5]"] * 9 + ['["a"]']),
        ("parquet", [[1.5, 2.5]] * 9 + [[1.5, np.inf]]),
    ],
)
def test_vectors_with_a_stray_value_are_dropped(form, values, run):
    outcome = run(pd.DataFrame({"vec": values}), form=form)
    assert cardinalities(outcome) == {}
    assert "vectors beside other text, or with infinite items" in outcome.err


@pytest.mark.parametrize(("stray", "expected"), [("{}", ["app", "device.os"]), ("unknown", ["app"])])
def test_records_give_fields_only_if_every_file_holds_records(stray, expected, tmp_path):
    first = pd.DataFrame({"click": 1, "app": "a", "device": ['{"os": "ios"}'] * 9})
    first.to_csv(tmp_path / "a.csv", index=False)
    first[:1].assign(device=stray).to_parquet(tmp_path / "b.parquet")
    files = [tmp_path / "a.csv", tmp_path / "b.parquet"]
    assert list(preprocess(train=files, label="click", output=tmp_path)["columns"]) == expected


def test_a_column_takes_the_place_of_a_part_with_its_name(run):
    table = pd.DataFrame({"D.OS": ["a", "b"] * 5, "d": '{"os": 0.5}', "v[0]": "x", "v": "[0.5, 1.5]"})
    assert cardinalities(run(table)) == {"D.OS": 5, "v[0]": 4, "v[1]": None}


@pytest.mark.parametrize("midnight", ["T00:00:00.000", " 00:00"])
def test_a_column_of_midnights_holds_dates(midnight, run):
    outcome = run(pd.DataFrame({"day": TIMES.dt.strftime(f"%Y-%m-%d{midnight}")}))
    assert cardinalities(outcome) == {"day_weekday": 10}
