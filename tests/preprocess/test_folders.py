"""Folders as Spark, Hive, BigQuery and log rotation leave them: every row is read exactly once."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import os
import zipfile
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge import DataError
from inference import evaluate, predict
from preprocess import preprocess
from preprocess.readers import lines, small_parquet
from tests.support.helpers import ROOT
from tests.support.tables import clicks, row_numbers, rows_of, write
from trainer import train


def zipped(content, name="rows.csv"):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
        archive.writestr(f"__MACOSX/._{name}", b"\0\5")
    return stream.getvalue()


COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zip": zipped,
    **{
        suffix: lambda content, codec=codec: pa.compress(content, codec, asbytes=True)
        for suffix, codec in {".zst": "zstd", ".lz4": "lz4", ".br": "brotli"}.items()
    },
}
HEADER = "row,click,user_id,city,price,tags\n"
ROWS = clicks(400)


def csv(start, stop, **options):
    return ROWS[start:stop].to_csv(index=False, **options).encode()


def parquet(start, stop):
    return ROWS[start:stop].to_parquet(index=False)


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Writes files into `in/`, and preprocesses them with their row numbers kept."""
    monkeypatch.chdir(tmp_path)

    def run(files, *words):
        write(tmp_path / "in", files)
        words = words if "--train" in words else ("--train", "in", *words)
        flags = ["--label", "click", "--keep_columns", "row", "--shuffle=false", "--output", "out", "--json"]
        return cli("preprocess", *words, *flags)

    return run


FOLDERS = {
    "text beside Parquet": {"d1.csv": csv(0, 300), "d2.parquet": parquet(300, 400)},
    "compressions": {
        "d1.csv": csv(0, 100),
        "d2.csv.zst": COMPRESSIONS[".zst"](csv(100, 250)),
        "d3.zip": zipped(csv(250, 400)),
    },
    "log rotation": {
        "clicks.csv": csv(0, 100),
        "clicks.csv-20240101": csv(100, 200),
        "clicks.csv.1": csv(200, 300),
        "clicks.csv.2.gz": gzip.compress(csv(300, 400)),
    },
    "BigQuery": {
        "export.csv000000000000": gzip.compress(csv(0, 200)),
        "export.csv000000000001": csv(200, 400),
        "export.csv000000000002": HEADER,
    },
    "Spark's text": {
        "_SUCCESS": "",
        "._SUCCESS.crc": "crc",
        "part-00000-aa-c000.csv": "",
        "part-00000-ab-c000.csv": csv(0, 200),
        "part-00001-ab-c000.csv": csv(200, 400),
        "part-00002-ab-c000.csv.gz": gzip.compress(b""),
    },
    "Spark's Parquet": {
        "_SUCCESS": "",
        "_common_metadata": "PAR1",
        "part-0.snappy.parquet": pd.DataFrame().to_parquet(),
        "part-1.snappy.parquet": parquet(0, 400),
        "part-2.snappy.parquet": parquet(0, 0),
        "part-3.snappy.parquet": "",
    },
    "unknown suffixes": {"a.out": csv(0, 100), "b.c000": parquet(100, 200), "c.csv": csv(200, 400)},
}


@pytest.mark.parametrize("given", ["in", "in/*", "in/**", "the shell's in/*"])
@pytest.mark.parametrize("name", FOLDERS)
def test_every_row_of_a_folder_is_read_once(name, given, run):
    files = FOLDERS[name]
    paths = [f"in/{file}" for file in files if file[0] != "."] if "shell" in given else [given]
    outcome = run(files, "--train", *paths)
    assert row_numbers("out/train") == list(range(400))
    assert "warning" not in outcome.err
    empty = {"BigQuery": 1, "Spark's text": 2, "Spark's Parquet": 3}.get(name, 0)
    assert outcome.json["files_read"] == sum(file[0] not in "._" for file in files) - empty
    assert f"read 400 rows from {outcome.json['files_read']} file" in outcome.err
    assert (": no rows." in outcome.err) == bool(empty)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("README.txt", "Clicks, by day", "not data"),
        ("a.csv.md5", "d41d8  a.csv", "not data"),
        ("schema.json", json.dumps({"click": "int"}, indent=1), "does not have the table's columns"),
        ("job.json", json.dumps({"click": 1, "rows": 400}), "does not have the table's columns"),
        ("notes.txt", "exported on Monday\n", "does not have the table's columns"),
        ("stats.csv", "click,count\n0,300\n1,100\n", "does not have the table's columns"),
        ("b.avro", b"Obj\x01\x04\x14avro", "it is an Avro file"),
        ("b.bin", bytes(range(256)), "it is not text"),
        ("a.parquet.bak", parquet(0, 400), "a backup"),
        ("_temporary/0/b.parquet", parquet(0, 9), "is hidden"),
        (".b.parquet", parquet(0, 9), "is hidden"),
        ("a.csv", csv(0, 400), "taken for a copy of in/a.parquet"),
    ],
)
def test_what_is_passed_over_is_named(name, content, reason, run):
    outcome = run({"a.parquet": parquet(0, 400), name: content})
    assert row_numbers("out/train") == list(range(400))
    (line,) = [line for line in outcome.err.splitlines() if "passed over" in line]
    assert f"in/{name.partition('/')[0]}" in line
    assert reason in line


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.csv": csv(200, 400, header=False)}, "in/b.csv, line 1: no header names"),
        ({"b.zst": COMPRESSIONS[".zst"](csv(200, 400))[:-20]}, "in/b.zst is truncated"),
        ({"b.txt": csv(200, 400).replace(b"city", b"town")}, "in/b.txt has no column 'city'"),
        ({"b.parquet": parquet(200, 400)[:-9]}, "in/b.parquet is empty, truncated"),
        ({"metadata/v1.metadata.json": "{}"}, "an Apache Iceberg table"),
        ({".hoodie/hoodie.properties": ""}, "an Apache Hudi table"),
    ],
)
def test_a_part_that_cant_be_read_is_an_error(files, message, run):
    run({"a.csv": csv(0, 200), **files}).refused(message)


def test_a_folder_without_rows_is_an_error(run):
    run({"_SUCCESS": "", "README.md": "none yet"}).refused("in has no data files", "README.md")
    run({"a.csv": HEADER, "b.csv": ""}).refused("in/a.csv, in/b.csv are all empty")


def test_a_compressed_copy_is_read_once_and_a_namesake_is_warned_of(run):
    outcome = run({"a.csv": csv(0, 400), "a.csv.gz": gzip.compress(csv(0, 400))})
    assert row_numbers("out/train") == list(range(400))
    assert "warning: passed over in/a.csv.gz: it has the same content as in/a.csv." in outcome.err
    outcome = run({"a.csv": csv(0, 300), "a.csv.gz": gzip.compress(csv(300, 400))})
    assert row_numbers("out/train") == list(range(400))
    assert "warning: in/a.csv and in/a.csv.gz have one name" in outcome.err


def test_links_are_followed_and_never_double_a_row(run, tmp_path):
    write(tmp_path, {"in/day1/a.csv": csv(0, 100), "elsewhere/b.csv": csv(100, 400)})
    for link, target in {
        "day2": "../elsewhere",
        "current": "day1",
        "loop": ".",
        "a.csv": "day1/a.csv",
    }.items():
        os.symlink(target, tmp_path / "in" / link)
    for paths in (["in"], ["in/*"], ["in", "in/day1/a.csv", "in/day2"]):
        outcome = run({}, "--train", *paths)
        assert sorted(row_numbers("out/train")) == list(range(400))
        assert "which is read once" in outcome.err
    assert "named more than once" in run({}, "--train", "in/a.csv", "in/a.csv").err
    os.symlink("gone.csv", tmp_path / "in/b.csv")
    run({}).refused("in/b.csv is a link to a file that does not exist")


def test_a_subfolder_that_cant_be_listed_is_an_error(run, monkeypatch):
    scandir = os.scandir

    def refusing(folder):  # a mode would not stop root
        if str(folder).endswith("private"):
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)
    files = {"open/a.csv": csv(0, 100), "private/b.csv": csv(100, 400)}
    for given in ("in", "in/*/*.csv", "in/**/*.csv"):
        run(files, "--train", given).refused("in/private can't be read: Permission denied")


def test_earlier_output_inside_the_folder_is_not_read(tmp_path):
    write(tmp_path, {"a.csv": csv(0, 400)})
    for _ in range(2):
        assert preprocess(train=tmp_path, label="click", output=tmp_path / "out")["train_rows"] == 400


def commit(*actions):
    return "".join(json.dumps({kind: details}) + "\n" for kind, details in actions)


def test_a_delta_table_gives_its_current_version(run, tmp_path):
    files = {
        "old.parquet": parquet(0, 300),
        "p 1.parquet": parquet(0, 100),
        "p2.parquet": parquet(100, 400),
        "uncommitted.parquet": parquet(0, 9),
        f"_delta_log/{0:020}.json": commit(("add", {"path": "old.parquet"})),
        f"_delta_log/{1:020}.json": commit(
            ("remove", {"path": "old.parquet"}), ("add", {"path": "p%201.parquet"})
        ),
        f"_delta_log/{2:020}.json": commit(("commitInfo", {}), ("add", {"path": "p2.parquet"})),
    }
    for given in ("in", "in/*.parquet"):
        assert "old.parquet, in/uncommitted.parquet: not in the current" in run(files, "--train", given).err
        assert row_numbers("out/train") == list(range(400))

    (tmp_path / f"in/_delta_log/{0:020}.json").unlink()
    run({}).refused("Delta Lake table that lacks version 0")
    checkpoint = pa.table(
        {"add": [{"path": "p%201.parquet"}, None], "remove": [None, {"path": "old.parquet"}]}
    )
    pq.write_table(checkpoint, tmp_path / f"in/_delta_log/{1:020}.checkpoint.parquet")
    assert run({}).json["train_rows"] == 400
    deletion = commit(
        ("add", {"path": "p2.parquet", "deletionVector": {"cardinality": 1}}),
        ("remove", {"path": "p2.parquet"}),
    )
    run({f"_delta_log/{3:020}.json": deletion}).refused("Delta Lake table that marks deleted rows")


def by_city(frame, convert):
    groups = frame.groupby(frame["city"].fillna("__HIVE_DEFAULT_PARTITION__"))
    return {
        f"city={quote(city, safe='')}/part-0": convert(rows.drop(columns="city")) for city, rows in groups
    }


@pytest.mark.parametrize("given", ["in", "in/*/part-*"])
@pytest.mark.parametrize(
    ("convert", "flags"),
    [
        (lambda rows: rows.to_parquet(index=False), []),
        (lambda rows: rows.to_csv(index=False), []),
        (lambda rows: rows.to_json(orient="records", lines=True), []),
        (
            lambda rows: rows.to_csv(index=False, header=False, sep="\x01", na_rep="\\N"),
            ["--names", "row,click,user_id,price,tags"],
        ),
    ],
    ids=["Parquet", "CSV", "JSON", "Hive's text"],
)
def test_partition_folders_are_columns(convert, flags, given, run, tmp_path):
    found = run(by_city(ROWS, convert), "--train", given, *flags).json["columns"]
    clean = preprocess(train=ROWS, label="click", keep_columns="row", output="clean")["columns"]
    assert found == clean
    cities = pq.read_table(next(tmp_path.glob("out/workflow/categories/*.city.parquet")))["value"]
    assert set(cities.to_pylist()) == {"Köln", "New York", "a/b=c"}
    ours, theirs = (
        rows_of(f"{name}/train").astype({"row": int}).sort_values("row") for name in ("out", "clean")
    )
    assert ours["city"].tolist() == theirs["city"].tolist()


def test_partitions_split_by_time_give_the_label_and_reach_scoring(run, tmp_path):
    frame = ROWS.assign(day=[f"2024-01-0{1 + row // 80}" for row in range(400)])
    pq.write_to_dataset(pa.table(frame), tmp_path / "in", partition_cols=["day", "click", "city"])
    result = run({}, "--split_by", "day", "--valid_fraction", 0.2).json
    assert sorted(row_numbers("out/valid")) == list(range(320, 400))
    assert list(result["columns"]) == ["user_id", "price", "tags", "day_weekday", "city"]

    train(train_data="out/train", valid_data="out/valid", model_dir="model", max_iter=3, hidden=[4])
    assert evaluate(model_dir="model", data="in")["auc"] == evaluate(model_dir="model", data=frame)["auc"]
    predict(model_dir="model", data=frame, keep_columns="row,day,city", output="all.parquet")
    predict(model_dir="model", data="in/day=2024-01-05", keep_columns="row,day,city", output="last.parquet")
    last = pd.read_parquet("last.parquet").sort_values("row", ignore_index=True)
    pd.testing.assert_frame_equal(last, pd.read_parquet("all.parquet")[320:].reset_index(drop=True))


def test_a_folders_key_is_no_feature_where_it_would_surprise(run):
    files = {"run=5/a.csv": csv(0, 200), "run=6/a.csv": csv(200, 400), "valid.csv": csv(0, 50)}
    assert "run" not in run(files, "--train", "in/run=5").json["columns"]
    assert "run" in run({}, "--train", "in/run=5", "in/run=6").json["columns"]
    assert "run" not in run({}, "--train", "in/run=*", "--valid", "in/valid.csv").json["columns"]
    assert "run" not in run({}).json["columns"]
    # A column of the file's own wins over the folder's.
    assert (
        run({"x/city=Oslo/a.csv": csv(0, 400)}, "--train", "in/x").json["columns"]["city"]["cardinality"] == 6
    )


def test_a_workflow_of_the_first_release_reads_a_partitioned_folder_as_before(tmp_path):
    samples = ROOT / "tests/data/formats"
    write(tmp_path, {"in/day=1/a.csv": (samples / "raw.csv").read_bytes(), "in/_SUCCESS": ""})
    preprocess(train=tmp_path / "in", workflow=samples / "v1/workflow", output=tmp_path, shuffle=False)
    pd.testing.assert_frame_equal(rows_of(tmp_path / "train"), rows_of(samples / "v1/train"))


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
def test_a_bad_row_among_small_files_is_named_by_its_own_file(form, run):
    frame = ROWS.assign(click=ROWS["click"].where(ROWS["row"] != 257, 2))
    convert = {
        "csv": lambda rows: rows.to_csv(index=False).replace("\n", "\n\n", 2),
        "jsonl": lambda rows: rows.to_json(orient="records", lines=True),
        "parquet": lambda rows: rows.to_parquet(index=False),
    }[form]
    files = {f"{number}.{form}": convert(frame[10 * number :][:10]) for number in range(40)}
    place = {"csv": "line 11", "jsonl": "line 8", "parquet": "row 8"}[form]
    run(files).refused(f"in/25.{form}, {place}, column 'click': the label is 2")


def test_small_files_may_each_write_the_negative_label_their_own_way(run):
    other = ROWS[200:].assign(click=2 * ROWS["click"] - 1).to_csv(index=False)
    assert run({"a.csv": csv(0, 200), "b.csv": other}).code == 0
    assert rows_of("out/train")["click"].tolist() == ROWS["click"].tolist()
    run({"b.csv": other.replace(",-1,", ",0,", 1)}).refused("in/b.csv, column 'click'", "both -1 and 0")


def test_pairs_for_ranking_come_from_folders_too(tmp_path):
    pairs = pd.DataFrame({"user": np.arange(300) % 20, "item": np.arange(300) * 7 % 41, "time": range(300)})
    files = {f"part-{n}.csv": pairs[50 * n :][:50].to_csv(index=False) for n in range(7)}
    write(tmp_path / "in", {**files, "part-8.csv": "", "_SUCCESS": "", "notes.txt": "made on Monday\n"})
    for name, source in {"clean": pairs, "out": tmp_path / "in"}.items():
        preprocess(train=source, preset="ncf", valid_negatives=3, output=tmp_path / name)
    for name in ("train", "valid"):
        pd.testing.assert_frame_equal(rows_of(tmp_path / "out" / name), rows_of(tmp_path / "clean" / name))


def as_random_file(rows, random):
    """The suffix and content of a file of these rows, in a random format and compression."""
    form = random.choice(["csv", "tsv", "dat", "jsonl", "parquet"])
    if form == "parquet":
        return ".parquet", rows.to_parquet(index=False)
    if form == "jsonl":
        text = rows.to_json(orient="records", lines=True) if len(rows) else ""
    else:
        ending = random.choice(["\n", "\r\n"])
        text = rows.to_csv(
            index=False, sep={"csv": ",", "tsv": "\t", "dat": "\x1e"}[form], lineterminator=ending
        )
        text = text.replace("\x1e", "::") if len(rows) or random.random() < 0.5 else ""
    suffix = random.choice(list(COMPRESSIONS))
    content = text.encode(random.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    return f".{form}{random.choice(['', '.1'])}{suffix}", COMPRESSIONS[suffix](content)


@pytest.mark.parametrize("seed", range(25))
def test_one_table_in_any_layout_gives_the_same_rows(seed, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(lines, "CHUNK_BYTES", int(random.choice([3001, 1 << 24])))
    frame = clicks(300, seed).assign(
        day=random.choice(["2024-01-01", "2024-01-02"], 300),
        note=random.choice(["fine", "two\nlines", 'a "b",\n\nc\td'], 300),
    )
    keys = list(random.permutation(["city", "day"])[: random.integers(3)])
    files = {"_SUCCESS": ""}
    for values, group in frame.groupby(keys, dropna=False) if keys else [((), frame)]:
        names = [
            "__HIVE_DEFAULT_PARTITION__" if pd.isna(value) else quote(value, safe="") for value in values
        ]
        folder = "".join(f"{key}={name}/" for key, name in zip(keys, names, strict=True))
        cuts = sorted([0, 0, *random.integers(len(group), size=random.integers(5)), len(group)])
        for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
            suffix, content = as_random_file(group[start:stop].drop(columns=keys), random)
            files[f"{folder}part-{number}{suffix}"] = content
    write(tmp_path / "in", files)

    found = {}
    for name, source in {"clean": frame, "out": tmp_path / "in"}.items():
        preprocess(train=source, label="click", keep_columns="row", output=tmp_path / name)
        rows = rows_of(tmp_path / name / "train").astype({"row": int})
        found[name] = rows.sort_values("row", ignore_index=True).sort_index(axis=1)
    assert found["out"]["row"].tolist() == list(range(300))
    pd.testing.assert_frame_equal(found["out"], found["clean"], atol=1e-6)


@pytest.mark.parametrize("suffix", [suffix for suffix in COMPRESSIONS if suffix])
def test_a_compressed_file_is_read_whole_or_refused(suffix, tmp_path):
    compress = COMPRESSIONS[suffix]
    file = tmp_path / f"a.csv{suffix}"
    # Parallel compressors and `cat` write several streams into one file.
    in_two = compress(csv(0, 100)) + compress(csv(100, 400, header=False))
    file.write_bytes(compress(csv(0, 400)) if suffix in (".zip", ".br") else in_two)
    assert preprocess(train=file, label="click", output=tmp_path / "out")["train_rows"] == 400
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(DataError, match="is truncated or damaged"):
        preprocess(train=file, label="click", output=tmp_path / "out")


def test_many_small_parquet_files_are_opened_once_and_a_damaged_one_is_named(tmp_path, monkeypatch):
    table = clicks(200)
    write(
        tmp_path,
        {f"in/part={n // 5}/{n:02}.parquet": table[10 * n : 10 * n + 10].to_parquet() for n in range(20)},
    )
    opened, real = [], small_parquet.open_parquet
    monkeypatch.setattr(small_parquet, "open_parquet", lambda path: opened.append(path) or real(path))
    settings = {"train": tmp_path / "in", "label": "click", "keep_columns": ["row", "part"], "shuffle": False}
    preprocess(**settings, output=tmp_path / "out")
    assert len(opened) == len(set(opened)) == 20
    rows = rows_of(tmp_path / "out/train")
    assert rows[["row", "part"]].astype(int).to_numpy().tolist() == [[n, n // 50] for n in range(200)]
    (tmp_path / "in/part=1/07.parquet").write_bytes(table.to_parquet()[:-9])
    with pytest.raises(DataError, match=r"07\.parquet is empty, truncated"):
        preprocess(**settings, output=tmp_path / "out")
