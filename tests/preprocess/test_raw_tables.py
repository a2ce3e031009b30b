"""Any table: roles, forms of files, splits, and workflows that are used again."""

import csv
import gzip
import io
import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from ctrforge import DataError
from ctrforge import graph as g
from ctrforge.data.decode import Origin
from ctrforge.data.generator import generate
from ctrforge.store.model import SavedModel
from inference import evaluate
from preprocess import Workflow, preprocess
from preprocess.readers import lines, text
from preprocess.readers.block import ReadOptions, ReadStats
from preprocess.readers.layout import TextLayout
from preprocess.readers.values import as_numbers
from tests.support.helpers import contents
from tests.support.tables import rows_of
from trainer import train


@pytest.fixture(autouse=True)
def many_chunks(monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 9001)


def shop(rows=600, seed=0):
    random = np.random.default_rng(seed)

    def some(values):
        return random.choice(np.array(values, object), rows)

    columns = {
        "row": np.arange(rows),
        "userId": random.integers(1000, 1100, rows) * 7,
        "post": some(["00123", "0123", "123", "04567"]),
        "big": some([2**53, 2**53 + 1, 2**62]),
        "town": some(["Köln", 'the "A", b; c', "São Paulo", None]),
        "genres": some(["a|b", "b", "c|a|b", None]),
        "price": np.round(random.lognormal(size=rows), 2),
        "visits": random.zipf(1.5, rows) % 5000,
        "empty": some([None]),
        "click": random.integers(2, size=rows),
    }
    return pd.DataFrame(columns)


def test_roles_are_inferred_printed_and_overridden(cli, tmp_path):
    shop().to_csv(tmp_path / "shop.csv", index=False)
    command = [
        "preprocess",
        "--train",
        tmp_path / "shop.csv",
        "--output",
        tmp_path,
        "--label",
        "CLICK",
        "--json",
    ]
    outcome = cli(*command)
    found = {
        name: (column["role"], column["cardinality"]) for name, column in outcome.json["columns"].items()
    }
    assert found.pop("userId")[0] == "categorical"
    assert found == {
        **{"post": ("categorical", 7), "big": ("categorical", 6), "town": ("categorical", 6)},
        **{"genres": ("multi_hot", 6), "price": ("continuous", None), "visits": ("continuous", None)},
    }
    assert outcome.json["columns"]["town"]["missing"] == shop()["town"].isna().mean()
    assert ["empty", "drop", "no", "values"] in [line.split() for line in outcome.err.splitlines()]

    flags = ["--continuous", "userid,row", "--categorical", "price", "--drop", "town", "big", "--max_size", 5]
    columns = cli(*command, *flags).json["columns"]
    assert [name for name, column in columns.items() if column["role"] == "continuous"] == [
        "row",
        "userId",
        "visits",
    ]
    assert (columns["price"]["cardinality"], "town" in columns) == (5, False)
    cli(*command, "--drop", "twon").refused("has no column 'twon'")
    cli(*command, "--drop", "town", "--categorical", "town").refused("two roles")


@pytest.mark.parametrize(
    "spoil", [lambda x: f"${x}", lambda x: f"{x} kg", lambda x: "#DIV/0!" if x < 0.2 else x]
)
def test_spoilt_numbers_are_refused_and_not_taken_for_categories(spoil, tmp_path):
    frame = shop()
    with pytest.raises(DataError, match="column 'price'.* is not a number"):
        preprocess(
            train=frame.assign(price=frame["price"].map(spoil).astype(str)), label="click", output=tmp_path
        )


def test_what_could_pass_for_something_else(cli, tmp_path):
    def run(rows, *flags, valid=None):
        (tmp_path / "train.csv").write_text(rows)
        (tmp_path / "valid.csv").write_text(valid or rows)
        files = ["--train", tmp_path / "train.csv", "--valid", tmp_path / "valid.csv", "--output", tmp_path]
        return cli("preprocess", *files, "--label", "y", "--freq_threshold", 0, "--shuffle=false", *flags)

    run("a;y\nb;>50K\nb;low\n", "--positive", ">50K", valid="a;y\nb;>50K.\n").refused("valid.csv", "'>50k.'")
    run("a;y\nb;hit\na;y\nb;miss\n", "--positive", "hit").refused("line 3", "looks like a header")
    run("a;y\n3,15;1\n2,5;0\n", valid="a;y\n1.234;1\n").refused("valid.csv", "--decimal comma")
    assert run("Report; y\na;b;y\n3,0;x;1\n3,3;x;0\n", "--multi_hot", "a").code == 0
    assert rows_of(tmp_path / "train")["a"].map(list).tolist() == [[3, 4], [3, 3]]


def written_at_random(frame, random):
    """The frame as some program might save it."""
    separator, frame = random.choice(list(",;\t|")), frame[random.permutation(frame.columns)]
    missing, labels = (
        random.choice(["", "NA", "null", "?"]),
        [(0, 1), ("false", "TRUE"), (-1, 1), ("0.0", "1.0")][random.integers(4)],
    )
    mark, stream = random.choice([".", ","]), io.StringIO()
    quoting, ending = random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), random.choice(["\n", "\r\n"])
    writer = csv.writer(stream, delimiter=separator, quoting=int(quoting), lineterminator=ending)
    stream.write(random.choice(["", "Export of 1 May\n\n"]))
    writer.writerow([random.choice([name, name.upper(), f" {name}"]) for name in frame.columns])
    for row in frame.to_dict("records"):
        row.update(click=labels[row["click"]], price=str(row["price"]).replace(".", mark))
        row.update(userId=f"{row['userId']}{random.choice(['', '.0'])}")
        writer.writerow([missing if pd.isna(value) else value for value in row.values()])
        stream.write(ending * (random.random() < 0.02))
    content = stream.getvalue().encode(random.choice(["utf-8", "utf-8-sig", "utf-16", "latin-1"]))
    return gzip.compress(content) if random.random() < 0.3 else content


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_any_mix_of_forms_over_several_files_gives_the_clean_result(seed, tmp_path):
    frame, random = shop(seed=seed), np.random.default_rng(seed)
    settings = {"label": "click", "valid_fraction": 0.2}
    expected = preprocess(train=frame, output=tmp_path / "clean", **settings)
    first, second, third = sorted(random.choice(np.arange(1, 600), 3, replace=False))
    (tmp_path / "days").mkdir()
    frame[:first].to_json(tmp_path / "days/day_1.jsonl", orient="records", lines=True)
    for name, part in [("day_2.csv", frame[first:second]), ("day_10.txt", frame[second:third])]:
        (tmp_path / "days" / name).write_bytes(written_at_random(part, random))
    frame[third:].to_parquet(tmp_path / "days/day_11.parquet")
    found = preprocess(train=tmp_path / "days/day_*", output=tmp_path / "mixed", **settings)
    assert found["columns"] == expected["columns"]
    for name in ("train", "valid"):
        pd.testing.assert_frame_equal(
            rows_of(tmp_path / "mixed" / name), rows_of(tmp_path / "clean" / name), atol=1e-6
        )


@pytest.mark.parametrize(
    ("words", "decimal", "expected"),
    [
        (
            ["1,5", "-0,125", "1234,567", "1.234,5", "1.234.567"],
            None,
            [1.5, -0.125, 1234.567, 1234.5, 1234567],
        ),
        (["1,234.5", "1,234,567", "2.5", "+3"], None, [1234.5, 1234567, 2.5, 3]),
        (["1 234,5", "1'234.5", "\N{MINUS SIGN}2"], None, [1234.5, 1234.5, -2]),
        (["1,234", "1.234"], "comma", [1.234, 1234]),
        (["1,234", "1.234"], "point", [1234, 1.234]),
        (["1,5", *["7"] * 5000, "1.234"], None, "--decimal comma"),
        (["1,5"], "point", "not a number"),
    ],
)
def test_decimal_marks(words, decimal, expected, tmp_path):
    (tmp_path / "x.csv").write_text("x;y\n" + "".join(f"{word};1\n" for word in words))
    settings = {"train": tmp_path / "x.csv", "output": tmp_path, "decimal": decimal, "shuffle": False}
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            preprocess(**settings, workflow=Workflow(["x"], label="y"))
    else:
        preprocess(**settings, workflow=Workflow(["x"], label="y"))
        assert rows_of(tmp_path / "train")["x"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(30))
def test_the_compiled_parser_agrees_with_the_general_parsers(seed, monkeypatch):
    random = np.random.default_rng(seed)
    words = [
        ["", "0", "-7", "007", "9" * 15],
        ["", "-", "1.5", "9" * 19, "NA", "12"],
        ["", "?", "None", "none", "é", "abcdefghi"],
    ]
    rows = [
        ",".join(random.choice(words[kind]) for kind in (0, seed % 2, 2))
        for _ in range(random.integers(1, 150))
    ]
    if seed % 5 == 0:
        rows[-1:] = random.choice(["", "1,2", "1,2\n3,4,5,6"]), "1,2,3"
    partition = text.TextRows(
        "\n".join([*rows, ""]).encode(), Origin("file"), TextLayout(",", "abc", 0), [2, 0, 1]
    )

    def read():
        block = partition.read(ReadOptions("cab", skips_bad_rows=True, numeric="ab"), ReadStats())
        columns = [column.combine_chunks() for column in block.table.columns]
        numbers = [as_numbers(column).tolist() for column in columns[1 : 3 - seed % 2]]
        return repr([columns[0].to_pylist(), numbers, block.origin.kept]), columns[
            2
        ].to_pylist() if seed % 2 else None

    fast = read()
    monkeypatch.setattr(text, "parse_plain", lambda *arguments: None)
    general = read()
    assert fast[0] == general[0]
    assert fast[1] == general[1] or not any(isinstance(word, str) for word in fast[1])


def test_bad_rows_can_be_skipped_counted_and_shown(cli, tmp_path):
    good = [f"{n % 7} {n / 2} {('no', 'sale')[n % 2]}" for n in range(3000)]
    bad = {5: "3 1", 900: "3 ten sale", 901: "3 inf sale", 2000: '"3 1 sale', 2500: "3 1 NA"}
    mixed = [line for n, row in enumerate(good) for line in ([bad[n], row] if n in bad else [row])]
    flags = [
        "--names",
        "id",
        "x",
        "y",
        "--label",
        "y",
        "--positive",
        "Sale",
        "--separator",
        "space",
        "--json",
    ]
    for name, content in [("good", good), ("mixed", mixed)]:
        (tmp_path / f"{name}.txt").write_text("\n".join(content))
        command = ["preprocess", "--train", tmp_path / f"{name}.txt", "--output", tmp_path / name, *flags]
        outcome = cli(*command, "--on_bad_rows", "skip", "--valid_fraction", 0.1)
    assert outcome.json["skipped_rows"] == 5
    assert "mixed.txt, line 902, column 'x': 'ten' is not a number" in outcome.err
    assert "pass --on_bad_rows" not in outcome.err
    pd.testing.assert_frame_equal(
        rows_of(tmp_path / "mixed/train"), rows_of(tmp_path / "good/train"), atol=1e-6
    )
    assert rows_of(tmp_path / "good/train")["y"].mean() == pytest.approx(0.5, abs=0.03)
    cli(*command).refused("line 6: it has 2 of 3 fields", "pass --on_bad_rows skip")
    cli(*command, "--on_bad_rows", "skip", "--output", tmp_path / "x", "--positive", "x").refused(
        "one value for each"
    )
    cli(*(word if word != "Sale" else "sold" for word in command), "--on_bad_rows", "skip").refused(
        "one of 'no', 'sale'"
    )


@pytest.mark.parametrize("has_header", [True, False])
def test_spaces_separate_fields_unless_the_rows_have_another_separator(has_header, tmp_path):
    def run(rows, output):
        (tmp_path / "rows").write_text("shop town y\n" * has_header + rows)
        names = [] if has_header else ["shop", "town", "y"]
        preprocess(train=tmp_path / "rows", label="y", names=names, output=tmp_path / output, shuffle=False)
        return rows_of(tmp_path / output / "train")

    found = run("a b 1\nc  d 0 \na d 0\n", "spaces")
    assert (sorted(found), found["y"].tolist()) == (["shop", "town", "y"], [1, 0, 0])
    with pytest.raises(DataError, match="no header names|separated by commas"):
        run("a,x b 1\nc,x d 0\n", "ambiguous")


def test_a_split_by_time_holds_out_the_latest_days_and_learns_nothing_from_them(cli, tmp_path):
    days = np.random.default_rng(0).permutation(1000) // 100
    frame = pd.DataFrame(
        {"day": pd.Timestamp("2024-02-25") + pd.to_timedelta(days, "D"), "shop": days, "y": days % 2}
    )
    frame["note"] = np.where(days % 2, "NA", "007")
    frame.to_csv(tmp_path / "days.csv", index=False)
    settings = {
        "label": "y",
        "valid_fraction": 0.25,
        "split_by": "day",
        "output": tmp_path,
        "keep_columns": ["day", "note"],
    }
    for source in (frame, tmp_path / "days.csv"):
        result = preprocess(train=source, **settings)
        assert (result["train_rows"], result["columns"]["shop"]["unseen"]) == (700, 1)
        assert str(rows_of(tmp_path / "valid")["day"].min())[:10] == "2024-03-03"
        assert set(rows_of(tmp_path / "valid")["note"]) == {"NA", "007"}
    train(
        train_data=result["train"],
        valid_data=result["valid"],
        max_iter=1,
        hidden=[2],
        model_dir=tmp_path / "m",
    )
    assert evaluate(model_dir=tmp_path / "m", data=frame[["shop", "y"]])["rows"] == 1000
    with pytest.raises(DataError, match="row 1, column 'day': '02/03/2024' is no time"):
        preprocess(train=frame.assign(day="02/03/2024"), **settings)
    with pytest.raises(DataError, match="none would be left"):
        preprocess(train=frame.assign(day=5), **settings)


RECIPE = """
label: click
features:
  - columns: [town, post]
    operators: [{Categorify: {max_size: 5}}]
  - columns: genres
    operators: [Split, {HashBucket: {num_buckets: 4}}]
  - columns: price
    operators: [FillMedian, {Bucketize: {boundaries: [1, 2]}}]
"""


def test_a_yaml_recipe_and_then_its_fitted_workflow(cli, tmp_path):
    shop().to_csv(tmp_path / "old.csv", index=False)
    shop(seed=1).to_csv(tmp_path / "new.csv", index=False)
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    recipe = [
        "preprocess",
        "--train",
        tmp_path / "old.csv",
        "--workflow",
        tmp_path / "recipe.yaml",
        "--shuffle=false",
    ]
    printed = cli(*recipe, "--valid", tmp_path / "new.csv", "--output", tmp_path / "a").out
    assert [line.split()[:3] for line in printed.splitlines()[3:5]] == [
        ["genres", "multi_hot", "4"],
        ["price", "categorical", "3"],
    ]
    again = [
        "preprocess",
        "--valid",
        tmp_path / "new.csv",
        "--workflow",
        tmp_path / "a",
        "--output",
        tmp_path / "b",
    ]
    assert cli(*again, "--shuffle=false").code == 0
    assert contents(tmp_path / "b/valid", "*.parquet") == contents(tmp_path / "a/valid", "*.parquet")
    cli(*again, "--max_size", 9).refused("already fitted")
    for old, new, message in [
        ("Split", "Splt", "Did you mean Split"),
        ("max_size", "size", "takes the arguments"),
        ("label", "labels", "Did you mean label"),
    ]:
        (tmp_path / "recipe.yaml").write_text(RECIPE.replace(old, new))
        cli(*recipe, "--output", tmp_path / "c").refused("recipe.yaml", message)


@pytest.mark.parametrize("shard_by", ["slot", "key"])
def test_tomorrows_values_get_ids_and_the_model_carries_over(shard_by, tmp_path):
    def day(users, seed):
        random = np.random.default_rng(seed)
        frame = pd.DataFrame(
            {
                "user": random.choice(users, 2000),
                "ad": random.integers(9, size=2000),
                "x": random.random(2000) + seed,
            }
        )
        return frame.assign(y=(frame["user"] % 2 == 0) ^ (random.random(2000) < 0.1))

    def model(x):
        vectors = g.embedding(
            x.sparse, 4, shard_by=shard_by, init="cardinality" if shard_by == "slot" else "default"
        )
        return g.linear(g.concat(g.flatten(vectors), x.dense), 1)

    def fit(data, name, **more):
        return train(
            train_data=data["train"],
            valid_data=data["train"],
            model_dir=tmp_path / name,
            per_gpu_batch_size=100,
            **more,
        )

    monday, tuesday, newcomers = day(range(20), 0), day(range(40), 1), day(range(20, 40), 2)
    old = preprocess(train=monday, label="y", output=tmp_path / "monday")
    fit(old, "old", model=model, max_iter=100, lr=0.05)
    new = preprocess(train=tuesday, workflow=tmp_path / "old", extend=True, output=tmp_path / "tuesday")
    before, after = (pq.read_table(f"{data['workflow']}/categories/0.user.parquet") for data in (old, new))
    assert (after[:20], len(after)) == (before, 40)
    scales = [
        json.loads((tmp_path / name / "workflow/workflow.json").read_text())["features"][2]
        for name in ("monday", "tuesday")
    ]
    assert scales[0] == scales[1]

    fit(new, "unmoved", init_from=tmp_path / "old", max_iter=1, lr=0)
    assert evaluate(model_dir=tmp_path / "unmoved", data=monday) == evaluate(
        model_dir=tmp_path / "old", data=monday
    )
    fit(new, "new", init_from=tmp_path / "old", max_iter=60, lr=0.05)
    aucs = [evaluate(model_dir=tmp_path / name, data=newcomers)["auc"] for name in ("old", "new")]
    assert aucs[0] < 0.6 < 0.85 < aucs[1]
    assert SavedModel.find(tmp_path / "new").schema.slots[0].size == 43
    with pytest.raises(DataError, match="--init_from"):
        evaluate(model_dir=tmp_path / "old", data=new["train"])
    with pytest.raises(DataError, match="another workflow"):
        fit(old, "back", init_from=tmp_path / "new", max_iter=1)


def test_a_generated_log_can_have_other_columns_skew_and_lists(tmp_path):
    generate(
        rows=3000,
        output=tmp_path / "log.tsv",
        cardinalities=[10, 50],
        skew=0,
        multi_hot="C2",
        max_list_length=3,
    )
    frame = pd.read_csv(tmp_path / "log.tsv", sep="\t", dtype=str)
    assert frame["C1"].value_counts().between(240, 360).tolist() == [True] * 10
    assert set(frame["C2"].str.split("|").map(len)) == {1, 2, 3}
    found = preprocess(train=tmp_path / "log.tsv", label="label", output=tmp_path)["columns"]["C2"]
    assert (found["role"], found["cardinality"]) == ("multi_hot", 53)
    generate(rows=3000, output=tmp_path / "log.tsv", cardinalities=[10], skew=3)
    assert pd.read_csv(tmp_path / "log.tsv", sep="\t")["C1"].value_counts(normalize=True).max() > 0.7


def real_tables(name, folder):
    if name == "census":
        names = [f"f{n}" for n in range(1, 43)]
        roles = {"names": names, "label": "f42", "positive": "50000+.", "drop": ["f8", "f25"]}
        return {"train": folder / "census-income/census-income.test.gz", "valid_fraction": 0.2, **roles}
    if name == "terabyte":
        return {"train": folder / "criteo-terabyte", "preset": "criteo", "valid_fraction": 0.3}
    if name == "frappe":
        return {
            "train": folder / "frappe/valid.csv.gz",
            "valid": folder / "frappe/test.csv.gz",
            "label": "label",
        }
    ratings = pd.read_csv(
        folder / "movielens-100k/u.data.gz", sep="\t", names=["user", "item", "rating", "time"]
    )
    films = pd.read_csv(
        folder / "movielens-100k/u.item", sep="|", header=None, encoding="latin-1", index_col=0
    )
    ratings["genres"] = ratings["item"].map(
        films.iloc[:, 4:].apply(lambda flags: list(np.flatnonzero(flags)), axis=1)
    )
    ratings["liked"] = ratings.pop("rating") >= 4
    return {"train": ratings, "label": "liked", "valid_fraction": 0.1, "split_by": "time"}


@pytest.mark.parametrize(
    ("name", "least"), [("census", 0.93), ("terabyte", 0.6), ("frappe", 0.9356), ("movielens", 0.66)]
)
@pytest.mark.slow
def test_real_tables_preprocess_and_train(name, least, shared, tmp_path, monkeypatch):
    monkeypatch.undo()
    data = preprocess(**real_tables(name, shared / "data"), output=tmp_path)
    sizes = {"hidden": [64, 64], "lr": 0.005, "per_gpu_batch_size": 512, "dropout": 0.2}
    result = train(train_data=data["train"], valid_data=data["valid"], model_dir=tmp_path / "model", **sizes)
    print(name, result, {name: column["role"] for name, column in data["columns"].items()})
    assert result["auc"] > least
