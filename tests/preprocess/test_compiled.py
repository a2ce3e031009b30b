"""The compiled workflow against the file pipeline, on random workflows and oddly written values."""

import datetime
import decimal
import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from preprocess import (
    Bucketize,
    Categorify,
    Clip,
    DatePart,
    FillMedian,
    FillMissing,
    HashBucket,
    HashedCross,
    JoinExternal,
    JoinGroupby,
    LogOp,
    Normalize,
    QuantileBuckets,
    Rename,
    SequenceOf,
    Split,
    TargetEncoding,
    Workflow,
    preprocess,
)
from preprocess.compiled import workflow as compiled_module
from preprocess.compiled.workflow import CompiledWorkflow, transformation_of
from preprocess.recipes import open_workflow
from preprocess.workflow.registry import OPERATORS
from preprocess.workflow.storage import read_workflow
from tests.support import derived

ABSENT = object()
MISSING = [None, ABSENT, "", "NA", "null", " ", "?"]
TEXTS = [
    *(
        "a",
        "b",
        " a",
        "b\xa0",
        "é",
        "東京",
        "a\x1fb",
        "site.example",
        "10.0.0.10",
        "x" * 40,
        "y" * 300,
        "z" * 3000,
    ),
    *(
        7,
        "7",
        7.0,
        "7.0",
        "7,00",
        "007",
        -7,
        -200,
        70_000,
        -70_000,
        2**40,
        -(2**63),
        2**63,
        2**70,
        str(2**70),
    ),
    *(1.5, "1.5", "1.50", "1.500000000", "0E-9", 0, True, "True", "TRUE", "true", False, "FALSE"),
    *("2024-05-31", "2024-05-31 00:00:00", "2024-05-31 18:30:00.000", "2024-05-31T18:30:00", "12:30"),
]
NUMBERS = [
    0,
    1,
    2,
    2,
    3,
    17,
    -4,
    0.25,
    9.99,
    1e-7,
    1e12,
    2**62,
    True,
    "3",
    "-0",
    "0.1",
    "2.675",
    "1e3",
    " 5 ",
    "+2",
]
NUMBERS += ["1,500", "1 234.5", "123456789012345678", "0.30000000000000004", "false", "007", ".5", "5."]
WHOLE = [0, 5, -5, "12", "-12", 12.0, 10**15, 10**18 + 1, str(10**30), -(2**63)]
TIMES = [
    1_700_000_000,
    1_711_846_799,
    1_711_846_800_123,
    1.7e18,
    1_700_000_000.9,
    "1700000000",
    20240531,
    -5e8,
]
TIMES += ["2024-03-31", "20240331", "2024-03-31 00:00:00", "2024-03-31T01:30:00Z", "2024-10-27T02:30+05:45"]
TIMES += ["2024/03/31 23:59", "2024-12-31 23:59:59.999999", "2024-01-01 00:00:00 UTC", "1969-12-31 23:59:59"]
LISTS = [
    "a|b",
    " a | b ||",
    "7|7.0|NA",
    "a",
    7,
    "[1, 2]",
    "['a' 'b']",
    "[]",
    [],
    ["a", " b", ""],
    [7, "a", 1.5],
]
LISTS += [[None, "a"], list(range(70)), "東京\u3000|é"]
POOLS = {
    **dict.fromkeys(("t1", "t2", "t3"), TEXTS),
    **dict.fromkeys(("n1", "n2"), NUMBERS),
    "whole": WHOLE,
    "time": TIMES,
    "stamp": ["24053118", 24053123, "24123100"],
    "list": LISTS,
    "numbers": ["1|2", "0.5", [1, 2.5], [], "[3, 4]"],
    "record": [{"os": "ios"}, {"OS": "web", "more": [1]}, {}],
    "vector": [[1, 2], [0.5], []],
}
PEOPLE = pd.DataFrame(
    {
        "t1": ["a", "7", "true", "1.5", "東京"],
        "city": ["NA", "x", None, "y", "x"],
        "age": np.array([9.99, 20, np.nan, 40, 50], np.float32),
        "fee": [decimal.Decimal(text) for text in ("1.5", "2", "0", "2", "3.25")],
        "born": pd.to_datetime(["1960-01-31", "2001-05-06", None, "1999-12-31", "2020-02-29"]),
        "likes": [["a"], [], None, ["a", "b"], ["c"]],
    }
)
CITIES = pd.DataFrame({"city": ["x", "NA"], "country": ["fr", "na"]})


def random_rows(generator, count):
    rows = (
        {
            name: generator.choice(MISSING if generator.random() < 0.1 else pool)
            for name, pool in POOLS.items()
        }
        for _ in range(count)
    )
    return [
        {"y": generator.randint(0, 1), **{name: value for name, value in row.items() if value is not ABSENT}}
        for row in rows
    ]


def random_workflow(generator):
    choose = generator.choice
    zone = choose(["UTC", "Europe/Paris", "Asia/Kathmandu"])

    def ids():
        return choose(
            [
                Categorify(),
                Categorify(freq_threshold=9),
                Categorify(max_size=12, num_buckets=4),
                HashBucket(97),
            ]
        )

    def numeric(columns):
        columns = columns >> choose([FillMissing(), FillMissing(2.5), FillMedian()])
        for steps in generator.sample(
            [[Clip(0), LogOp()], [Normalize()], [Clip(-1, 12)]], generator.randint(0, 3)
        ):
            for step in steps:
                columns = columns >> step
        for step in choose(
            [[], [], [QuantileBuckets(6)], [Bucketize([0, 2, 9.99])], [Bucketize([1]), HashBucket(9)]]
        ):
            columns = columns >> step
        return columns

    joined = "t1" >> JoinExternal(PEOPLE, on="t1") >> JoinExternal(CITIES, on="city")
    groups = [
        *([name] >> ids() for name in ("t1", "t2", "t3", "record.os")),
        *map(numeric, ("n1", "n1", "n2", "n2", "vector[1]", joined["age"], joined["fee"])),
        "n1" >> QuantileBuckets(5),
        "n1" >> FillMissing() >> Bucketize([1, 3]) >> ids(),
        "n2" >> Clip(0, 20) >> ids(),
        "whole" >> HashBucket(7, "modulus"),
        numeric("whole" >> HashBucket(1000)),
        *("time" >> DatePart(part, zone) >> ids() for part in ("minute", "weekday", "day", "month", "year")),
        numeric("stamp" >> DatePart("hour", zone, "%y%m%d%H")),
        joined["born"] >> DatePart("month") >> ids(),
        *(joined[name] >> ids() for name in ("city", "country", "likes", "age", "fee")),
        "list" >> Split() >> ids(),
        "numbers" >> Split() >> Bucketize([1, 2]),
        [["t1", "t2", "time_hour"]] >> Categorify(encode_type="combo"),
        ["t3", "city"] >> HashedCross(1000),
        numeric("t2" >> JoinGroupby()),
        "t3" >> JoinGroupby() >> LogOp() >> QuantileBuckets(16),
        numeric([["t1", "t3"]] >> TargetEncoding("y")),
        "list" >> SequenceOf("f0", 2),
        joined["likes"] >> SequenceOf("t3", 1),
    ]
    features = ("time" >> DatePart("hour", zone) >> ids()) + ([["t2", "t3"]] >> Categorify())
    for number, group in enumerate(groups):
        features = features + (group >> Rename(name=f"f{number}"))
    return Workflow(features, label="y", decimal=choose(["point", "point", "comma"]))


def compiled_from(folder):
    fitted = read_workflow(open_workflow(folder))
    return CompiledWorkflow(fitted, transformation_of(fitted))


def through_files(folder, workflow, train, valid):
    """The compiled workflow, and the features that `preprocess` makes of the validation rows."""
    given = {"train": train, "valid": valid}
    for name, rows in given.items():
        if isinstance(rows, list):
            given[name] = folder / f"{name}.jsonl"
            given[name].write_text("".join(json.dumps(row) + "\n" for row in rows))
    preprocess(**given, workflow=workflow, output=folder / "data", shuffle=False)
    return compiled_from(folder / "data"), pq.read_table(sorted(folder.glob("data/valid/*.parquet")))


def features_of(compiled, rows):
    features = compiled.transform(rows)
    assert not features.problems
    return features.to_table(compiled.schema).to_pydict()


@pytest.mark.parametrize("seed", range(6))
def test_dicts_get_exactly_the_features_of_training(seed, tmp_path):
    generator = random.Random(seed)
    rows = random_rows(generator, 300)
    compiled, table = through_files(tmp_path, random_workflow(generator), random_rows(generator, 400), rows)
    expected = table.drop_columns("y").to_pydict()
    assert features_of(compiled, compiled.fields.from_dicts(rows)) == expected
    columns = {name: [row.get(name) for row in rows] for name in POOLS}
    assert features_of(compiled, compiled.fields.from_columns(columns, len(rows), None)) == expected
    for number, row in enumerate(rows[:25]):
        assert features_of(compiled, compiled.fields.from_dicts([row])) == {
            name: values[number : number + 1] for name, values in expected.items()
        }
        context = {name: row[name] for name in generator.sample(sorted(row), 6)}
        others = [
            {k: v for k, v in other.items() if k not in context or generator.random() < 0.02}
            for other in rows[:9]
        ]
        assert features_of(compiled, compiled.fields.from_dicts(others, context)) == features_of(
            compiled, compiled.fields.from_dicts([{**context, **other} for other in others])
        )


def test_the_random_workflows_have_every_operator():
    chains = (chain for seed in range(6) for chain in random_workflow(random.Random(seed)).chains.values())
    assert {type(operator).__name__ for chain in chains for operator in chain} == set(OPERATORS)


def test_plain_values_never_leave_the_kernel(tmp_path, monkeypatch):
    valid = derived.log(200, seed=1)
    compiled, table = through_files(tmp_path, derived.every_operator(), derived.log(500), valid)
    monkeypatch.setattr(compiled_module, "deferred_values", lambda _, name, *rest: pytest.fail(name))
    found = features_of(compiled, compiled.fields.from_dicts(valid.to_dict("records")))
    assert found == table.drop_columns("click").to_pydict()


def test_pythons_and_numpys_own_types_count_as_in_a_dataframe(tmp_path):
    moments = [datetime.datetime(2024, 5, 31), datetime.datetime(2024, 5, 31, 23, 30), None]
    columns = {
        "word": ["NA", " padded", ""],
        "single": np.array([9.99, 2, np.nan], np.float32),
        "small": np.array([1, -2, 3], np.int8),
        "exact": [decimal.Decimal("1.500000000"), decimal.Decimal("2.000000000"), None],
        "moment": moments,
        "day": [datetime.date(2024, 5, 31), None, datetime.date(1950, 1, 1)],
        "clock": [datetime.time(12, 30), datetime.time(0, 0, 1, 5), None],
        "wait": [datetime.timedelta(1), datetime.timedelta(seconds=-1.5), datetime.timedelta(0)],
        "raw": [b"a", b"b", None],
        "items": [np.array([1, 2]), np.array([], int), None],
    }
    table = pa.table({"y": [0, 1, 1], **columns})
    times = ["moment", "day"] >> DatePart("weekday", "Asia/Tokyo") >> Categorify()
    workflow = Workflow((list(columns) >> Categorify()) + times, label="y")
    compiled, made = through_files(tmp_path, workflow, table, table)
    expected = made.drop_columns("y").to_pydict()
    rows = [{name: values[n] for name, values in columns.items()} for n in range(3)]
    assert features_of(compiled, compiled.fields.from_dicts(rows)) == expected
    assert features_of(compiled, compiled.fields.from_columns(columns, 3, None)) == expected
    arrays = {name: table[name].chunk(0) for name in columns}
    assert features_of(compiled, compiled.fields.from_columns(arrays, 3, None, is_typed=True)) == expected
    rows[2].update(moment=pd.NaT, exact=pd.NA, day=np.datetime64("1950-01-01"))
    assert features_of(compiled, compiled.fields.from_dicts(rows)) == expected


def test_a_word_for_missing_stays_a_value_if_a_side_table_or_a_cross_has_it(tmp_path):
    table = pa.table(
        {"y": [0, 1, 1], "key": ["NA", "FR", None], "a": ["null", " x", None], "b": ["p", "p", "p"]}
    )
    joined = "key" >> JoinExternal(pa.table({"key": ["NA", "FR"], "size": [1.0, 2.0]}), on="key")
    features = (joined["size"] >> FillMissing()) + ([["b", "a"]] >> Categorify(encode_type="combo"))
    compiled, made = through_files(tmp_path, Workflow(features, label="y"), table, table)
    assert (
        features_of(compiled, compiled.fields.from_dicts(table.to_pylist()))
        == made.drop_columns("y").to_pydict()
    )
    problems = compiled.transform(compiled.fields.from_dicts([{"a": {}, "b": "p"}, {"key": [1]}])).problems
    assert {row: problem.field for row, problem in problems.items()} == {0: "a", 1: "key"}


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    features = (
        ("id" >> Categorify())
        + ("price" >> LogOp())
        + ("age" >> Bucketize([18]))
        + ("code" >> HashBucket(5, "modulus"))
        + ("time" >> DatePart("hour") >> Categorify())
        + ("tags" >> Split() >> Categorify())
    )
    rows = [{**GOOD, "y": n % 2, "id": n} for n in range(4)]
    return through_files(tmp_path_factory.mktemp("strict"), Workflow(features, label="y"), rows, rows)[0]


GOOD = {"id": 2**60 + 1, "price": "1e1", "age": 30, "code": 3, "time": "2024/05/31 18:30", "tags": "a|b"}


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("price", "cheap", "'cheap' is not a number"),
        ("price", "1,234", "the comma may mark decimals or thousands"),
        ("price", -3, "LogOp is undefined for -3"),
        ("price", None, "the value is missing"),
        ("price", float("inf"), "the value is infinite"),
        ("price", 10**400, "the value is infinite"),
        ("price", [1], "one value a row"),
        ("age", None, "Put FillMissing before Bucketize"),
        ("id", 1e20, "too large for a float to hold exactly"),
        ("id", np.float32(2**30), "too large for a float to hold exactly"),
        ("id", {"a": {str(n): n for n in range(20)}}, "it holds an object"),
        ("id", ["a"], "it holds lists"),
        ("id", object(), "no text, number, time or list"),
        ("id", b"\xff", "not UTF-8"),
        ("code", "x1", "not a whole number"),
        ("time", "soon", "'soon' is no time"),
        ("time", "2024-02-30", "is no time"),
        ("tags", [["a"]], "its list holds lists"),
        ("tags", nested(5000), "its list holds lists"),
        ("tags", ["a"] * 70_000, "the list has 70,000 items"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_named_and_leaves_the_other_rows_alone(strict, field, value, message):
    bad = {**GOOD, field: value}
    features = strict.transform(strict.fields.from_dicts([GOOD, bad, GOOD, bad, bad, GOOD]))
    assert sorted(features.problems) == [1, 3, 4]
    assert all(each.field == field and message in each.message for each in features.problems.values())
    alone = strict.transform(strict.fields.from_dicts([GOOD]))
    for row in (0, 2, 5):
        assert np.array_equal(features.dense[row], alone.dense[0])
        assert [list(features.ids[a:b]) for a, b in features.bags[row]] == [
            list(alone.ids[a:b]) for a, b in alone.bags[0]
        ]
    rows = strict.fields.from_dicts([GOOD, GOOD, bad, {**GOOD, "id": {}}, bad])
    assert min(strict.transform(rows, stops_early=True).problems) == 2
