# ruff: noqa: F811
import csv
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge import DataError, SettingsError
from ctrforge.data import criteo
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.models import gmf
from ctrforge.store import key_index
from ctrforge.store.model import SavedModel
from ctrforge.store.weights import ModelFiles, TableRows, Weights
from inference import Predictor, evaluate, export, predict
from preprocess import Categorify
from tests.ctrforge.hugectr.test_engine import install  # noqa: F401
from tests.support.helpers import make_schema
from tests.support.scored import ODD, SHOPS, shop, shop_model, shop_rows, spending, two_labels  # noqa: F401


@pytest.fixture
def scored(tmp_path):
    def run(model, data, **more):
        result = predict(model_dir=model, data=data, output=tmp_path / "scores.parquet", **more)
        table = pq.read_table(result["output"])
        assert result["rows"] == len(table)
        return table

    return run


@pytest.fixture
def run(cli, shop, tmp_path):
    def run(data, *more, output=tmp_path / "out.csv"):
        return cli("predict", "--model_dir", shop / "model", "--data", data, "--output", output, *more)

    return run


def test_raw_and_preprocessed_rows_get_the_same_scores_at_any_batch_size(shop, scored, monkeypatch):
    monkeypatch.setattr("preprocess.readers.lines.CHUNK_BYTES", 9000)
    monkeypatch.setattr("inference.scoring.feeds._PIECE_ROWS", 90)
    expected = scored(shop / "model", shop / "data/valid", keep_columns="row")
    assert expected["row"].to_pylist() == [f"{number:05}" for number in range(700)]
    assert scored(shop / "model", shop / "valid.csv", keep_columns="row") == expected
    for size in (1, 33):
        for data in ("valid.csv", "data/valid"):
            found = scored(shop / "model", shop / data, keep_columns="row", batch_size=size)
            assert found["row"] == expected["row"]
            assert found["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), abs=1e-6)


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl"])
def test_any_column_is_kept_as_written_and_changes_no_score(kind, shop, scored, tmp_path):
    rows = shop_rows(60, 3).assign(age=lambda frame: frame.age.map("{:03}".format))
    file = tmp_path / f"rows.{kind}"
    writers = {"csv": rows.to_csv, "parquet": rows.to_parquet}
    writers.get(kind, lambda path: rows.to_json(path, orient="records", lines=True))(file)
    found = scored(shop / "model", file, keep_columns=[ODD, "AGE", "clicked", "row"]).to_pandas()
    assert list(found) == [ODD, "AGE", "clicked", "row", "score"]
    assert (list(found[ODD]), list(found.AGE), list(found.row)) == (
        list(rows[ODD]),
        list(rows.age),
        list(rows.row),
    )
    assert list(found.clicked.astype(int)) == list(rows.clicked)
    assert list(found.score) == scored(shop / "model", file)["score"].to_pylist()


def test_a_file_without_a_header_may_lack_its_labels(cli, model, raw, scored, tmp_path):
    lines = (raw / "valid.tsv").read_text().splitlines(keepends=True)[:30]
    expected = scored(model, raw / "valid.tsv")["score"].to_numpy()[:30]
    (file := tmp_path / "rows.tsv").write_text("".join(line.partition("\t")[2] for line in lines))
    frame = pd.read_csv(file, sep="\t", header=None, dtype=str)
    for data in (file, frame):
        assert scored(model, data)["score"].to_numpy() == pytest.approx(expected, abs=1e-6)
    frame.iloc[:, ::-1].to_csv(file, sep="~", header=False, index=False)
    found = scored(model, file, names=criteo.COLUMNS[:0:-1], separator="~")
    assert found["score"].to_numpy() == pytest.approx(expected, abs=1e-6)
    # In these, every column would shift.
    command = ["predict", "--model_dir", model, "--data", file, "--output", tmp_path / "s.csv"]
    file.write_text("".join([*(line.rpartition("\t")[0] + "\n" for line in lines[:15]), *lines[15:]]))
    cli(*command).refused("39 of 40 fields")
    file.write_text("".join(line.partition("\t")[2].replace("\n", "\t\n") for line in lines))
    cli(*command).refused("not clear that they have the label", "--names")
    assert scored(model, file, names=criteo.COLUMNS[1:])["score"].to_numpy() == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("quoted", ["", ' "7", 1\n'])
def test_a_row_without_any_value_is_scored_and_an_empty_line_is_not(
    two_labels, scored, tmp_path, quoted, capsys
):
    (tmp_path / "rows.csv").write_text(f"user,stars\n3,2\n,\n\nNA,NA\n{quoted}")
    found = scored(two_labels / "model", tmp_path / "rows.csv").to_pandas()
    assert (list(found), len(found)) == (["score_bought", "score_clicked"], 3 + bool(quoted))
    assert "only separators were scored as rows: 1." in capsys.readouterr().err
    assert list(found.iloc[0]) != list(found.iloc[1]) == pytest.approx(list(found.iloc[2]))


def test_a_file_may_have_one_column(scored, tmp_path):
    shop_model(tmp_path, "user" >> Categorify(), max_iter=1)
    (rows := pd.DataFrame({"user": ["3", None, "5"]})).to_csv(tmp_path / "rows.csv", index=False)
    assert scored(tmp_path / "model", tmp_path / "rows.csv") == scored(tmp_path / "model", rows)


def test_no_field_of_a_csv_is_a_formula(run, tmp_path):
    notes = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1", "-5", "-1.5e3", 'a,"b"\n=', None]
    shop_rows(10, 3).assign(**{"=note": notes, "list": [["=é"]] * 10}).to_parquet(tmp_path / "rows.parquet")
    assert run(tmp_path / "rows.parquet", "--keep_columns", "=note", "list", "code").code == 0
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=note", "list", "code", "score"]
    assert [row[0] for row in rows] == [*(f"'{note}" for note in notes[:6]), *notes[6:9], ""]
    assert (rows[0][1], [int(row[2]) for row in rows]) == ('["=é"]', list(shop_rows(10, 3).code))


def test_a_failed_run_loses_nothing(run, shop, tmp_path, monkeypatch):
    monkeypatch.setattr("preprocess.readers.lines.CHUNK_BYTES", 2000)
    monkeypatch.setattr("inference.scoring.feeds._PIECE_ROWS", 10)
    rows = shop_rows(200, 3)
    rows.assign(age=[*rows.age[:-1], "old"]).to_csv(bad := tmp_path / "bad.csv", index=False)
    (tmp_path / "out.csv").write_text("earlier")
    run(bad, "--batch_size", 10).refused("bad.csv, line 201, column 'age'")
    run(bad, output=tmp_path / "new/out.parquet").refused("line 201")
    run(bad, output=bad).refused("is also an input")
    run(shop / "data/valid", output=shop / "data/valid/part_0.parquet").refused("is also an input")
    run(bad, output=tmp_path / "out.txt").refused("must end in .parquet or .csv")
    run(bad, output=bad / "out.csv").refused("can't be written")
    run(bad, "--keep_columns", "id").refused("has no column 'id'")
    run(bad, "--keep_columns", "score").refused("the scores' own column")
    run(bad, "--on_bad_rows", "skip").refused("Add --keep_columns")
    rows[:0].to_csv(tmp_path / "empty.csv")
    run(tmp_path / "empty.csv").refused("empty.csv is empty")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["bad.csv", "empty.csv", "out.csv"]
    assert (tmp_path / "out.csv").read_text() == "earlier"
    skipping = run(bad, "--on_bad_rows", "skip", "--keep_columns", "row", "--json").json
    assert (skipping["rows"], skipping["skipped_rows"]) == (199, 1)


def test_hugectr_scores_raw_rows_in_turns(install, shop, scored, tmp_path, monkeypatch):
    shop_rows(700, 1).drop(columns="clicked").to_csv(rows := tmp_path / "rows.csv")
    expected = scored(shop / "model", rows, keep_columns="row", engine="embedded")
    monkeypatch.setattr("ctrforge.engines.scorer.ROW_GROUP_ROWS", 100)
    monkeypatch.setattr("ctrforge.engines.scorer.GROUPS_STAGED", 4)
    calls = install()
    found = scored(shop / "model", rows, keep_columns="row", engine="hugectr", batch_size=128)
    assert (len(calls.of("predict")), found["row"]) == (2, expected["row"])
    assert found["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), abs=1e-6)
    assert not any((tmp_path / "scratch").iterdir())
    compared = evaluate(
        model_dir=shop / "model", data=shop / "valid.csv", compare_engines=True, slice_by="stars"
    )
    assert compared["max_score_difference"] < 1e-6


def test_everything_can_lie_in_a_bucket(bucket, shop, scored, tmp_path):
    bucket.put(shop, "shop")
    there = {"model_dir": bucket / "shop/model", "data": bucket / "shop/valid.csv"}
    assert predict(**there, output=bucket / "out/s.parquet")["output"] == bucket / "out/s.parquet"
    assert pq.read_table(pa.py_buffer(bucket.read("out/s.parquet"))) == scored(
        shop / "model", shop / "valid.csv"
    )
    evaluate(**there, report=bucket / "out/report.html")
    assert all(text in bucket.read("out/report.html").decode() for text in (there["data"], "AUC by step"))
    export(model_dir=there["model_dir"], output=bucket / "out/m.onnx")
    assert {"m.onnx", "m.assets/export.json", "m.assets/workflow/workflow.json"} <= set(bucket.names("out/"))


def test_a_predictor_scores_any_table_from_any_thread(shop, scored, tmp_path):
    expected = scored(shop / "model", shop / "valid.csv")["score"].to_numpy()
    predictor = Predictor(shutil.copytree(shop / "model", tmp_path / "gone"), batch_size=50)
    shutil.rmtree(tmp_path / "gone")
    rows = pd.read_csv(shop / "valid.csv").drop(columns="clicked")
    for table in (rows, pa.table(rows), polars.from_pandas(rows)):
        assert predictor.score(table) == pytest.approx(expected, abs=1e-6)
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(predictor.score, [rows[start : start + 100] for start in range(0, 800, 100)])
    assert np.concatenate(list(parts)) == pytest.approx(expected, abs=1e-6)
    assert predictor.embeddings("user", [1]).any()
    with pytest.raises(DataError, match="has no column 'age'"):
        predictor.score(rows.drop(columns="age"))


def test_embeddings_by_raw_value(spending):
    predictor, model = Predictor(spending / "model"), SavedModel.find(spending / "model")
    ids = pd.read_parquet(next(spending.glob("model/workflow/categories/2.*"))).set_index("value").id
    assert predictor.vocabulary(ODD) == list(ids.index)

    def stored(id):
        parts = []
        for rows, slots, offsets in zip(
            model.weights().tables, model.schema.sparse, model.schema.offsets, strict=True
        ):
            key = id + offsets[[slot.name for slot in slots].index(ODD)]
            parts.append(rows.vectors[rows.keys == key].sum(0))
        return np.concatenate(parts)

    found = predictor.embeddings(ODD, [SHOPS[1], 260, 260.0, None, "never seen"])
    assert np.array_equal(found, [stored(id) for id in (ids[SHOPS[1]], ids["260"], ids["260"], 1, 2)])
    assert (found.shape, list(found.any(1))) == ((5, 9), [True] * 3 + [False] * 2)
    young, also_young, old = predictor.embeddings("age", np.array([10, 17, 80]))
    assert list(young) == list(also_young) != list(old)
    assert predictor.embeddings("user", []).shape == (0, 9)
    with pytest.raises(SettingsError, match="no column 'usr' with embeddings. Did you mean user"):
        predictor.embeddings("usr", [1])
    with pytest.raises(DataError, match="item 2, column 'age'"):
        predictor.embeddings("age", [1, "old"])


@pytest.mark.parametrize(("count", "per_shard"), [(0, 9), (1, 9), (5000, 10**6), (5000, 700)])
def test_stored_keys_are_found_and_the_last_of_equal_ones_counts(count, per_shard, monkeypatch):
    monkeypatch.setattr(key_index, "KEYS_PER_SHARD", per_shard)
    monkeypatch.setattr(key_index, "_KEYS_PER_PIECE", 999)
    possible = np.r_[-(2**63), 2**63 - 1, np.arange(-2000, 2000), np.arange(2000) << 40]
    keys = np.random.default_rng(0).choice(possible, count)
    rows = {key: row for row, key in enumerate(keys.tolist())}
    assert key_index.StoredKeys(keys).find(possible).tolist() == [
        rows.get(key, -1) for key in possible.tolist()
    ]


def test_loading_a_model_leaves_its_tables_on_disk(tmp_path):
    model, count = declare(gmf, make_schema((10**6, 10**6), dense=0), factors=16), 100_000
    table = TableRows(np.arange(count), np.zeros(count), np.ones((count, 16)))
    Weights(np.ones(model.graph.dense_parameter_count), [], [table]).write(tmp_path, ModelFiles("m"))
    engine = choose_engine(EngineSettings(engine="embedded", device="cpu"), "score")

    def load():
        weights = Weights.read(tmp_path.joinpath, ModelFiles("m"), model.graph, mapped=True)
        engine.scorer(model.graph, model.schema, weights)

    load()  # compiles
    tracemalloc.start()
    load()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * count  # the files have 80 bytes a key
