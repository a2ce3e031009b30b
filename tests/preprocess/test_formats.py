"""Quoted line breaks, separators, encodings, Arrow's types, and the formats that are refused by name."""

import csv
import datetime
import gzip
import io
import pickle
import struct
import tarfile
import uuid
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge import DataError
from inference import Predictor, evaluate, predict
from preprocess import Categorify, Workflow, preprocess
from preprocess.readers import lines
from tests.support.helpers import ROOT
from tests.support.tables import clicks, rows_of
from trainer import train


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Preprocesses one file with the label `click`."""
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, name="log"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        recipe = [] if {"--preset", "--label"} & set(flags) else ["--label", "click"]
        return cli(
            "preprocess", "--train", name, *recipe, "--shuffle=false", "--output", "out", "--json", *flags
        )

    return run


def vocabulary(column, folder="out"):
    return set(
        pq.read_table(next(Path(folder).glob(f"workflow/categories/*.{column}.parquet")))["value"].to_pylist()
    )


def trained(folder="out"):
    train(
        train_data=f"{folder}/train", valid_data=f"{folder}/train", model_dir="model", max_iter=3, hidden=[4]
    )
    return "model"


@pytest.mark.parametrize("seed", range(16))
def test_quoted_fields_are_read_as_pythons_csv_module_wrote_them(seed, run, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(lines, "CHUNK_BYTES", int(random.integers(300, 3000)))
    pieces = ["a", "b c", '"', '""', "\n", "\n\n", ",", ";", "é", "1,2"]
    names = list(random.permutation(["click", "x", "first\nnote", "last"]))
    rows = [
        {
            "click": row % 2,
            "x": row % 3,
            **{name: f"<{''.join(random.choice(pieces, 3))}>" for name in ("first\nnote", "last")},
        }
        for row in range(200)
    ]
    stream = io.StringIO()
    options = {
        "delimiter": ",;\t|"[seed % 4],
        "quoting": seed // 4 % 2,
        "lineterminator": ["\n", "\r\n"][seed // 8],
    }
    writer = csv.DictWriter(stream, names, **options)
    writer.writeheader()
    writer.writerows(rows)
    assert run(stream.getvalue(), "--keep_columns", '"first\nnote"', "last").json["train_rows"] == 200
    for name in ("first\nnote", "last", "click"):
        assert rows_of("out/train")[name].tolist() == [row[name] for row in rows]


def test_a_row_of_several_lines_is_named_by_its_first_and_skipped_whole(run):
    good = '"two\nlines",0,a\nfine,1,b\n' * 20
    text = f'note,click,x\n{good}"three\nshort\nlines",7,a\n"too\nlong",1,a,b\n{good}'
    run(text).refused("line 65: it has 4 of 3 fields")
    outcome = run(text, "--on_bad_rows", "skip")
    assert (outcome.json["train_rows"], outcome.json["skipped_rows"]) == (80, 2)
    assert "line 62, column 'click': the label is 7" in outcome.err
    assert vocabulary("note") == {"two\nlines", "fine"}


@pytest.mark.parametrize("separator", [",", "\t"])
def test_stray_quotes_never_swallow_rows(separator, run):
    rows = [["click", "size", "x"], *([str(row % 2), '5" nail', "a"] for row in range(40))]
    rows[9][1] = '"open'
    rows[10][1] = "plain"
    rows[11][1] = '7"'
    text = "".join(separator.join(row) + "\n" for row in rows)
    run(text).refused("line 10: a quote is not closed")
    assert run(text, "--on_bad_rows", "skip").json["train_rows"] == 39


@pytest.mark.parametrize(
    ("separator", "given"),
    [
        ("::", None),
        ("\x01", None),
        ("||", "||"),
        (" | ", " | "),
        ("\t|\t", "\t|\t"),
        ("þ", "þ"),
        ("\x1f", "\\x1f"),
    ],
)
@pytest.mark.parametrize("has_header", [True, False])
def test_any_text_can_separate_fields(separator, given, has_header, run):
    notes = ["a:b", f'"x{separator}y"', ""] * 9
    rows = [["user", "click", "note"]] * has_header + [
        [f"u{n % 4}", str(n % 2), note] for n, note in enumerate(notes)
    ]
    flags = ["--separator", given] * bool(given) + ["--names", "user,click,note"] * (not has_header)
    outcome = run("".join(separator.join(row) + "\n" for row in rows), *flags, "--categorical", "note")
    assert (outcome.json["train_rows"], outcome.json["columns"]["note"]["missing"]) == (27, 1 / 3)
    assert vocabulary("note") == {"a:b", f"x{separator}y"}
    assert evaluate(model_dir=trained(), data="log")["rows"] == 27


def test_movielens_ratings_have_four_columns(run):
    text = "".join(f"{n % 20}::{n % 37}::{1 + n % 5}::{1500000000 + n}\n" for n in range(300))
    outcome = run(text, "--names", "user", "item", "rating", "time", "--label", "rating", "--regression")
    assert outcome.json["train_rows"] == 300
    assert rows_of("out/train")["rating"].tolist() == [1 + n % 5 for n in range(300)]


@pytest.mark.parametrize("names", [[], ["--names", "user", "item", "rating", "timestamp"]])
def test_recboles_header_is_understood_or_replaced(names, run):
    rows = "".join(f"{n % 20}\t{n % 37}\t3\t{n}\n" for n in range(300))
    outcome = run(
        "user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + rows, "--preset", "ncf", *names
    )
    assert (outcome.json["train_rows"], outcome.json["keys"]) == (280, 23 + 40)


@pytest.mark.parametrize("header", ["is_clicked,uid,town", "click,user,town", "city,click,user"])
def test_names_replace_a_header_but_never_move_a_column(header, run):
    values = {"click": "1", "user": "7", "city": "Oslo"}
    order = header.split(",") if header.startswith("city") else list(values)
    outcome = run(header + "\n" + (",".join(map(values.get, order)) + "\n") * 5, "--names", "click,user,city")
    assert (outcome.json["train_rows"], vocabulary("city"), vocabulary("user")) == (5, {"Oslo"}, {"7"})
    assert ("is taken for a header" in outcome.err) == header.startswith("is_clicked")


def test_a_long_list_is_not_a_wide_table(run):
    assert run("click,l\n1," + "|".join(map(str, range(12_000))) + "\n" + "0,1|2\n" * 40).code == 0
    assert rows_of("out/train")["l"].map(len).tolist() == [12_000] + [2] * 40


def test_a_name_with_a_comma_can_be_given_in_every_flag(run, cli):
    text = '"Clicked, yes or no","Revenue, USD",a,b,"a,b"\n' + "".join(
        f"{n % 2},{n % 3},1,2,3\n" for n in range(50)
    )
    label = ["--label", "Clicked, yes or no"]
    assert list(run(text, *label, "--drop", "Revenue, USD", "a,b").json["columns"]) == ["a,b"]
    assert list(run(text, *label, "--drop", '"a,b"', "--keep_columns", "Revenue, USD").json["columns"]) == [
        "a",
        "b",
    ]
    model = trained()
    predict(model_dir=model, data="log", keep_columns=["Revenue, USD", "a"], output="scores.csv")
    assert list(pd.read_csv("scores.csv")) == ["Revenue, USD", "a", "score"]
    for data in ("log", "out/train"):
        assert (
            "Revenue, USD=2"
            in cli("evaluate", "--model_dir", model, "--data", data, "--slice_by", "Revenue, USD").out
        )
    preprocess(train="log", workflow=model, keep_columns=["Revenue, USD"], output="again")
    assert "Revenue, USD" in rows_of("again/train")


def test_another_encoding_is_read_as_named_and_is_never_silent(run, cli):
    content = ("click,city\n" + "0,Казань\n1,Москва\n" * 20).encode("cp1251")
    guessed = run(content)
    assert (guessed.err.count("is not UTF-8"), "--encoding" in guessed.err) == (1, True)
    assert "--encoding" not in run(content, "--encoding", "cp1251").err
    assert vocabulary("city") == {"Казань", "Москва"}
    model = trained()
    predict(model_dir=model, data="log", encoding="cp1251", keep_columns="city", output="scores.csv")
    assert pd.read_csv("scores.csv")["city"].tolist() == ["Казань", "Москва"] * 20
    assert "--encoding" in cli("evaluate", "--model_dir", model, "--data", "log").err
    run(content, "--encoding", "utf-8").refused("log, line 2: its bytes are not valid in utf-8", "--encoding")
    for name in ("klingon", "zlib"):
        run(content, "--encoding", name).refused("there is no text encoding")


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("chunk_bytes", [3516, 3517, 3518, 1 << 24])
def test_unicode_and_windows_1252_need_no_flag(encoding, chunk_bytes, run, monkeypatch):
    """The first letter outside ASCII comes late, and at the end of a chunk."""
    monkeypatch.setattr(lines, "CHUNK_BYTES", chunk_bytes)
    outcome = run(("click,city\n" + "0,Oslo\n" * 500 + "1,Köln €\n" * 2).encode(encoding))
    assert vocabulary("city") == {"Oslo", "Köln €"}
    assert ("--encoding" in outcome.err) == (not encoding.startswith("utf-8"))


def archive(kind, *names):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") if kind == "zip" else tarfile.open(fileobj=stream, mode=kind) as file:
        for name in names:
            file.writestr(name, "click\n1\n") if kind == "zip" else file.addfile(tarfile.TarInfo(name))
    return stream.getvalue()


def feather():
    stream = io.BytesIO()
    clicks(5).to_feather(stream)
    return stream.getvalue()


OTHER_FORMATS = {
    "in libsvm format": "0 8:1 27:1\n1 0:1 15:1 31:0.5\n",
    "in libffm format": "1 0:2:1 1:27:1\n0 0:4:1 1:29:1 2:31:0.5\n",
    "in Vowpal Wabbit format": "-1 |u u7 |a a15 price:0.5\n1 2.0 'tag|u u3 |a a3\n",
    "a TFRecord file": gzip.compress(struct.pack("<QI", 11, 0xF6EC7B01) + b"\n\x09\n\x07\n\x05click"),
    "a tar archive": archive("w:gz", "a.csv"),
    "a zip archive of 2 files": archive("zip", "a.csv", "b.csv"),
    "a spreadsheet": archive("zip", "[Content_Types].xml", "xl/workbook.xml"),
    "an Arrow IPC (Feather) file": feather(),
    "a Python pickle": pickle.dumps(clicks(5)),
    "an ORC file": b"ORC\x11\x00\x00\n\x06",
    "compressed or archived Parquet": gzip.compress(clicks(5).to_parquet()),
}


@pytest.mark.parametrize("recipe", [["--label", "click"], ["--preset", "criteo"], ["--preset", "ncf"]])
@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_another_format_is_refused_by_its_name(name, recipe, run):
    outcome = run(OTHER_FORMATS[name], *recipe)
    outcome.refused(f"log is {name}")
    assert "Convert it to Parquet" in outcome.err or "Unpack it" in outcome.err


WORDS = ["b", "a", None, "b", "a", "b"]
LISTS = [["b"], ["a", "b"], None, [], ["a"], ["b"]]
DAYS = [word and datetime.date(2024, 1, ord(word) - 96) for word in WORDS]
IDS = [word and uuid.UUID(int=ord(word)) for word in WORDS]
NUMBERS = [word and ord(word) - 97 for word in WORDS]
COLUMNS = {
    "string_view": (pa.array(WORDS, pa.string_view()), WORDS),
    "binary_view": (pa.array(WORDS, pa.binary_view()), WORDS),
    "fixed_size_binary": (pa.array([word and word.encode() for word in WORDS], pa.binary(1)), WORDS),
    "run ends": (pa.compute.run_end_encode(pa.array(["z", *WORDS]))[1:], WORDS),
    "json": (pa.array(WORDS, pa.json_()), WORDS),
    "uuid": (
        pa.array([each and each.bytes for each in IDS], pa.uuid()),
        [each and str(each) for each in IDS],
    ),
    "list_view": (pa.array(LISTS, pa.list_view(pa.string())), LISTS),
    "list of views": (pa.array(LISTS, pa.large_list_view(pa.string_view())), LISTS),
    "float16": (pa.array(NUMBERS, pa.float32()).cast(pa.float16()), NUMBERS),
    "decimal32": (pa.array(NUMBERS, pa.decimal32(8, 7)), NUMBERS),
    "decimal256": (pa.array(NUMBERS, pa.decimal256(50, 9)), NUMBERS),
    "date64": (pa.array(DAYS, pa.date64()), [day and str(day) for day in DAYS]),
    "Polars String": (pl.Series(WORDS), WORDS),
    "Polars Categorical": (pl.Series(WORDS, dtype=pl.Categorical), WORDS),
    "Polars Enum": (pl.Series(WORDS, dtype=pl.Enum(["a", "b"])), WORDS),
    "Polars Object": (pl.Series(WORDS, dtype=pl.Object), WORDS),
    "Polars List": (pl.Series(LISTS), LISTS),
    "Polars List of Categorical": (pl.Series(LISTS, dtype=pl.List(pl.Categorical)), LISTS),
    "Polars Int128": (pl.Series(NUMBERS, dtype=pl.Int128), NUMBERS),
    "Polars Decimal": (pl.Series(NUMBERS).cast(pl.Decimal(20, 9)), NUMBERS),
    "Polars Datetime": (pl.Series(DAYS).cast(pl.Datetime("ns")), [day and str(day) for day in DAYS]),
    "pandas Arrow": (pd.Series(pd.arrays.ArrowExtensionArray(pa.array(WORDS, pa.string_view()))), WORDS),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_every_type_gives_the_ids_of_its_plain_values(name, tmp_path):
    column, plain = COLUMNS[name]
    make = {"Polars": pl.DataFrame, "pandas": pd.DataFrame}.get(name.split()[0], pa.table)
    labels = [0, 1] * 3
    frames = {"train": make({"x": column, "y": labels}), "valid": pa.table({"x": plain, "y": labels})}
    # Times would become hours and weekdays. Every other type must be found to be categorical.
    roles = {"categorical": "x"} if "date" in name.lower() else {}
    result = preprocess(**frames, **roles, label="y", shuffle=False, output=tmp_path)
    assert (result["keys"], result["columns"]["x"]["unseen"]) == (5, 0)
    pd.testing.assert_frame_equal(rows_of(tmp_path / "train"), rows_of(tmp_path / "valid"))


def test_views_are_read_from_parquet_and_scored_from_polars(run):
    frame = clicks(100)
    table = pa.table(frame)
    stream = io.BytesIO()
    pq.write_table(table.set_column(3, "city", table["city"].cast(pa.string_view())), stream)
    assert run(stream.getvalue()).code == 0
    assert vocabulary("city") == {"Köln", "New York", "a/b=c"}
    model = Predictor(trained())
    assert model.score(pl.from_pandas(frame)).tolist() == model.score(frame).tolist()


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_lists_of_records_and_pandas_index_are_dropped_with_the_reason(form, run):
    frame = clicks(50).assign(params=[[{"key": "a", "value": 1}]] * 50, grid=[[[1], [2]]] * 50)
    content = (
        frame.sample(frac=1, random_state=0).to_parquet()
        if form == "parquet"
        else frame.to_json(orient="records", lines=True)
    )
    outcome = run(content, "--drop", "row")
    assert list(outcome.json["columns"]) == ["user_id", "city", "price", "tags"]
    assert outcome.err.count("lists of structures, or bytes") == 2
    assert ("pandas' row index" in outcome.err) == (form == "parquet")


def test_a_decimal_is_one_value_in_parquet_and_in_text_but_old_workflows_keep_their_ids(tmp_path):
    decimals = pa.array([Decimal(0), Decimal(1), Decimal("1.5")] * 2, pa.decimal128(38, 9))
    table = pa.table({"slot": decimals, "y": [0, 1] * 3})
    (tmp_path / "z.csv").write_text("slot,y\n0,0\n1,1\n1.5,0\n0E-9,1\n1.000000000,0\n1.500000000,1\n")
    workflow = Workflow("slot" >> Categorify(), label="y")
    preprocess(train=table, valid=tmp_path / "z.csv", workflow=workflow, output=tmp_path, shuffle=False)
    assert (
        rows_of(tmp_path / "valid")["slot"].tolist()
        == rows_of(tmp_path / "train")["slot"].tolist()
        == [3, 4, 5] * 2
    )

    stored = ROOT / "tests/data/formats/padded-decimals"
    preprocess(train=table, workflow=stored, extend=True, output=tmp_path, shuffle=False)
    assert vocabulary("slot", tmp_path) == {"0E-9", "1", "1.500000000"}
    assert rows_of(tmp_path / "train")["slot"].tolist() == [3, 4, 5] * 2


def test_a_decimal_type_is_a_number_whatever_the_decimal_mark_of_the_text(tmp_path):
    table = pa.table({"x": pa.array([Decimal("1.234")], pa.decimal128(4, 3)), "y": [1]})
    preprocess(train=table, workflow=Workflow(["x"], label="y", decimal="comma"), output=tmp_path)
    assert rows_of(tmp_path / "train")["x"].tolist() == pytest.approx([1.234])


def test_frames_without_rows_are_passed_over_or_refused(tmp_path):
    frame = clicks(50)
    assert preprocess(train=[frame[:0], frame], label="click", output=tmp_path)["train_rows"] == 50
    with pytest.raises(DataError, match="the train table is empty"):
        preprocess(train=frame[:0], label="click", output=tmp_path)
