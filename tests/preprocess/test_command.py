"""`preprocess` from raw files to datasets: file formats, presets, shuffling and bad input."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge import DataError
from ctrforge.data import criteo
from ctrforge.data.dataset import Dataset
from ctrforge.data.generator import generate
from preprocess import Categorify, Workflow, preprocess
from preprocess.execution import shuffle
from preprocess.readers import lines
from preprocess.readers.text import TextRows
from tests.support.helpers import contents

HEADER = "\t".join(criteo.COLUMNS) + "\n"


@pytest.fixture
def text(raw):
    return "".join((raw / "train.tsv").read_text().splitlines(keepends=True)[:300])


@pytest.fixture(autouse=True)
def many_chunks(monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 20_011)


def outcome(train, output):
    preprocess(train=train, output=output, preset="criteo")
    manifest = json.loads((output / "train/_manifest.json").read_text())
    return pq.read_table(output / "train/part_0.parquet").to_pydict(), manifest["workflow_fingerprint"]


def each_field(text, change):
    rows = (line.split("\t") for line in text.splitlines())
    return "".join("\t".join(change(n, field) for n, field in enumerate(row)) + "\n" for row in rows)


SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "spaces before quotes": lambda text: each_field(text, lambda _, f: f' "{f}"').replace("\t", ",").encode(),
    "decimal commas": lambda text: (
        each_field(text, lambda n, f: f"{f},0" if f and n < 14 else f).replace("\t", ";").encode()
    ),
    "minus one": lambda text: each_field(text, lambda n, f: f if n else ("-1", "+1")[int(f)]).encode(),
    "json lines": lambda text: "".join(
        json.dumps(
            {
                name: int(f) if name[0] != "C" else f
                for name, f in zip(criteo.COLUMNS, line.split("\t"), strict=True)
                if f
            }
        )
        + "\n"
        for line in text.splitlines()
    ).encode(),
    "trailing separator": lambda text: text.replace("\n", "\t\n").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n1\t", "\n\n  \n1\t") + "\t" * 39 + "\n\n").encode(),
    "title and header": lambda text: ("Clicks, day 1\n\n" + HEADER.upper() + text).encode(),
    "commas and spaces": lambda text: text.replace("\t", ", ").encode(),
    "quotes": lambda text: each_field(text, lambda _, field: f'"{field}"').replace("\t", ";").encode(),
    "missing words": lambda text: each_field(text, lambda n, f: f or ("NA", "null", "?")[n % 3]).encode(),
    "floats": lambda text: each_field(text, lambda n, f: f"{f}.0" if f and n < 14 else f).encode(),
    "word labels": lambda text: each_field(text, lambda n, f: f if n else ("False", "TRUE")[int(f)]).encode(),
    "other column order": lambda text: "".join(
        "\t".join(line.split("\t")[::-1]) + "\n" for line in (HEADER + text).splitlines()
    ).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.slow
def test_a_file_saved_another_way_gives_the_same_result(form, text, tmp_path):
    (tmp_path / "clean").write_text(text)
    (tmp_path / "other").write_bytes(SAVED_AS[form](text))
    assert outcome(tmp_path / "other", tmp_path / "b") == outcome(tmp_path / "clean", tmp_path / "a")


def test_parquet_frames_and_split_files_give_the_same_result(raw, tmp_path):
    expected = outcome(raw / "valid.tsv", tmp_path / "out")
    strings = dict.fromkeys(range(14, 40), str)
    numbered = pd.read_csv(raw / "valid.tsv", sep="\t", header=None, dtype=strings)
    frame = numbered.set_axis(criteo.COLUMNS, axis=1).set_index(np.arange(len(numbered))[::-1] * 3)
    (tmp_path / "parts").mkdir()
    frame[:500].to_parquet(tmp_path / "parts/a.parquet")
    frame[500:].to_parquet(tmp_path / "parts/b.parquet")
    for source in (
        frame,
        numbered,
        pa.table(frame),
        tmp_path / "parts",
        [tmp_path / "parts/a.parquet", frame[500:]],
    ):
        assert outcome(source, tmp_path / "out") == expected


def test_a_frame_and_its_csv_have_the_same_categories(tmp_path):
    times = pd.to_datetime(["2024-05-01 00:00", "2024-05-01 10:30", "2024-05-02 00:00"])
    columns = {"flag": [True, False, True], "code": [1.0, None, 2.5], "day": times.normalize(), "time": times}
    frame = pd.DataFrame({**columns, "y": [0, 1, 0]})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    workflow = Workflow(list(columns) >> Categorify(), label="y")
    preprocess(train=frame, valid=tmp_path / "rows.csv", output=tmp_path, workflow=workflow, shuffle=False)
    assert pq.read_table(tmp_path / "valid/part_0.parquet") == pq.read_table(
        tmp_path / "train/part_0.parquet"
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("id,y,note\na,1,x\nNA,NA,b\n", "line 3, column 'y': the label is missing"),
        ("a,1,x\nid,y,note\na,1,x\n", "line 1: it looks like a row"),
    ],
)
def test_no_row_is_dropped_in_silence(rows, message, tmp_path):
    (tmp_path / "rows.csv").write_text(rows)
    with pytest.raises(DataError, match=message):
        preprocess(
            train=tmp_path / "rows.csv", output=tmp_path, workflow=Workflow("id" >> Categorify(), label="y")
        )


def test_one_vocabulary_covers_all_training_files_and_no_validation_file(tmp_path):
    frames = [pd.DataFrame({"id": ids, "y": 0}) for ids in (["a"], ["b", "b"], ["c"], ["d", "d", "d", "b"])]
    workflow = Workflow("id" >> Categorify(), label="y")
    preprocess(train=frames[:3], valid=frames[3], output=tmp_path, workflow=workflow, shuffle=False)
    assert pq.read_table(tmp_path / "train/part_0.parquet")["id"].to_pylist() == [4, 3, 3, 5]
    assert pq.read_table(tmp_path / "valid/part_0.parquet")["id"].to_pylist() == [2, 2, 2, 3]
    vocabulary = pq.read_table(tmp_path / "workflow/categories/0.id.parquet").to_pydict()
    assert vocabulary == {"id": [3, 4, 5], "value": ["b", "a", "c"], "count": [2, 1, 1]}


@pytest.mark.slow
def test_the_presets_differ_as_documented(raw, tmp_path):
    frame = pd.read_csv(raw / "train.tsv", sep="\t", names=criteo.COLUMNS, dtype={"C3": str})
    counts, clipped = frame["C3"].value_counts(), frame["I2"].fillna(0).clip(lower=0)
    for preset, kept, values in [
        ("criteo", counts >= 10, np.log1p(clipped)),
        ("criteo-classic", counts > 0, clipped),
    ]:
        preprocess(train=raw / "train.tsv", output=tmp_path, preset=preset, shuffle=False)
        assert Dataset.open(tmp_path / "train").provenance.cardinalities["C3"] == kept.sum() + 3
        ours = pq.read_table(tmp_path / "train/part_0.parquet")["I2"]
        np.testing.assert_allclose(ours, (values - values.mean()) / values.std(), atol=1e-5)


def test_a_shuffle_through_disk_is_a_seeded_even_permutation(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "BYTES_IN_MEMORY", 6000)
    monkeypatch.setattr(shuffle, "MAX_BUCKETS", 4)

    def order(seed, block_rows):
        blocks = pa.table({"row": np.arange(10_000)}).to_batches(block_rows)
        tables = shuffle.shuffled(
            (pa.table(block) for block in blocks), np.random.default_rng(seed), tmp_path
        )
        return pa.concat_tables(tables)["row"].to_pylist()

    rows = order(0, 1000)
    assert sorted(rows) == list(range(10_000))
    assert np.abs(np.reshape(rows, (10, -1)).mean(axis=1) - 5000).max() < 350
    assert order(0, 77) == rows != order(1, 1000)
    assert list(tmp_path.iterdir()) == []


def on_line_250(change):
    def damage(text):
        rows = [line.split("\t") for line in text.splitlines()]
        rows[3], rows[249] = [""], change(rows[249])
        return "".join("\t".join(row) + "\n" for row in rows).encode("latin-1")

    return damage


@pytest.mark.parametrize("role", ["--train", "--valid"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "does not exist"),
        (lambda text: gzip.compress(text.encode())[:-999], "is truncated"),
        (lambda text: b"PAR1" + text.encode(), "truncated or not Parquet"),
        (lambda text: b"PK\x03\x04" + text.encode(), "is truncated or damaged"),
        (lambda text: text[:-100].encode(), "line 300: it has"),
        (lambda text: b"x" * 2_000_000, "line 1: it is over"),
        (lambda text: (HEADER.replace("C26", "C27") + text).encode(), "has no column 'C26'"),
        (
            on_line_250(lambda row: row[:-1]),
            "line 250: it has 39 of 40 fields separated by tabs, so column 'C26'",
        ),
        (on_line_250(lambda row: [*row, "x"]), "line 250: it has 41 of 40"),
        (on_line_250(lambda row: [*row[:-1], '"open']), "line 250: a quote is not closed"),
        (on_line_250(lambda row: [*row[:-1], "\0"]), "line 250: it holds a NUL byte"),
        (on_line_250(lambda row: ["-1", *row[1:]]), "both -1 and 0"),
        (
            on_line_250(lambda row: ["1", "1,234", *row[2:]]),
            "line 250, column 'I1': in '1,234', the comma may",
        ),
        (on_line_250(lambda row: [*row[:-1], "x" * 2_000_000]), "line 250: it is over"),
        (lambda text: b"a\t" * 20_000, "10,000 is the most"),
        (lambda text: b'[{"label": 1}]', "one JSON list"),
        (lambda text: b'{"label": 1}\n{"label"', "line 2: it is not JSON"),
        (on_line_250(lambda row: ["2", *row[1:]]), "line 250, column 'label': the label is 2"),
        (on_line_250(lambda row: ["NaN", *row[1:]]), "line 250, column 'label': the label is missing"),
        (on_line_250(lambda row: ["1", "ten", *row[2:]]), "line 250, column 'I1': 'ten' is not a number"),
        (on_line_250(lambda row: ["1", "-inf", *row[2:]]), "line 250, column 'I1': the value is infinite"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_named_and_earlier_output_stays(role, damage, message, text, own_data, tmp_path, cli):
    (tmp_path / "good.tsv").write_text(text)
    if damage:
        (tmp_path / "bad.tsv").write_bytes(damage(text))
    before = contents(own_data)
    good = ["--train", tmp_path / "good.tsv", "--valid", tmp_path / "good.tsv"]
    refusal = cli("preprocess", "--preset", "criteo", "--output", own_data, *good, role, tmp_path / "bad.tsv")
    refusal.refused("bad.tsv", message)
    assert contents(own_data) == before


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda n, field: field, None),
        (lambda n, field: f"{int(field) / 8:.3f}" if n == 1 and field else field, None),
        (lambda n, field: "" if n == 20 else field, "no row has a value for C7"),
        (
            lambda n, field: f"{int(field) * 9:,}".replace(",", ".") if n == 1 and field else field,
            "in I1, a point is read as a decimal point",
        ),
    ],
)
def test_a_file_that_may_be_misread_gets_a_warning(change, warning, text, tmp_path, cli):
    (tmp_path / "log.tsv").write_text(each_field(text, change))
    outcome = cli("preprocess", "--preset", "criteo", "--train", tmp_path / "log.tsv", "--output", tmp_path)
    warnings = [line for line in outcome.err.splitlines() if line.startswith("warning: ")]
    assert outcome.code == 0
    assert [warning in line for line in warnings] == ([True] if warning else [])


def test_a_folder_of_other_files_is_not_written_into(raw, tmp_path, cli):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/part_0.parquet").write_text("the user's")
    refusal = cli("preprocess", "--preset", "criteo", "--train", raw / "valid.tsv", "--output", tmp_path)
    refusal.refused("train holds files that ctrforge did not write")
    assert contents(tmp_path) == {"train/part_0.parquet": b"the user's"}


def test_a_generated_log_is_seeded_and_says_what_it_is(tmp_path, cli):
    result = cli("generate", "--rows", 2000, "--output", tmp_path / "a.tsv.gz", "--json").json
    assert result["synthetic"] is True
    assert 0.75 < result["best_auc"] < 0.9
    generate(rows=2000, output=tmp_path / "a.tsv")
    generate(rows=2000, output=tmp_path / "b.tsv", seed=1)
    text = (tmp_path / "a.tsv").read_bytes()
    assert gzip.decompress((tmp_path / "a.tsv.gz").read_bytes()) == text != (tmp_path / "b.tsv").read_bytes()
    assert [len(line.split(b"\t")) for line in text.splitlines()] == [40] * 2000


@pytest.mark.slow
def test_text_is_parsed_once_unless_the_disk_is_short(raw, tmp_path, monkeypatch):
    reads, read, usage = [], TextRows.read, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(TextRows, "read", lambda *given: reads.append(1) or read(*given))
    preprocess(train=raw / "train.tsv", preset="criteo", output=tmp_path / "roomy")
    once = len(reads)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=1000))
    preprocess(train=raw / "train.tsv", preset="criteo", output=tmp_path / "short")
    assert len(reads) == 3 * once > 0
    assert contents(tmp_path / "roomy", "*.parquet") == contents(tmp_path / "short", "*.parquet")
