# ruff: noqa: F811
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import mean_squared_error, roc_auc_score

from ctrforge import DataError
from ctrforge.data.schema import Schema
from inference import Predictor, evaluate
from inference.evaluation.importance import RowSample
from tests.standins import TARGET, install  # noqa: F401
from tests.support.scored import ODD, ranked, shop, spending, two_labels  # noqa: F401

COLUMNS = ["user", "tags", ODD, "word", "code", "age", "price", "stars"]


def importances(result):
    return {key.partition("/")[2]: value for key, value in result.items() if key.startswith("importance/")}


def by_shuffling_raw_rows(folder, quality, columns=COLUMNS, seed=0):
    """How much `quality(rows, scores)` falls when pandas shuffles each raw column."""
    rows, predictor = pd.read_csv(folder / "valid.csv"), Predictor(folder / "model")
    order = np.random.default_rng([seed, 1]).permutation(len(rows))
    usual = quality(rows, predictor.score(rows))
    shuffled = {name: rows.assign(**{name: rows[name].to_numpy()[order]}) for name in columns}
    return {name: usual - quality(rows, predictor.score(table)) for name, table in shuffled.items()}


def test_it_is_the_drop_in_auc_when_the_raw_column_is_shuffled(shop):
    expected = by_shuffling_raw_rows(shop, lambda rows, scores: roc_auc_score(rows.clicked, scores), seed=4)
    for data in (shop / "valid.csv", shop / "data/valid"):
        found = evaluate(model_dir=shop / "model", data=data, importance=True, seed=4, batch_size=300)
        assert importances(found) == pytest.approx(expected, abs=1e-4)
        assert list(importances(found).values()) == sorted(importances(found).values(), reverse=True)
        assert (next(iter(importances(found))), found["importance_rows"]) == ("user", 700)
        assert 0 < found["importance_low/user"] < found["importance/user"] < found["importance_high/user"]


def test_for_regression_it_is_the_rise_in_rmse(spending):
    expected = by_shuffling_raw_rows(spending, lambda rows, x: -(mean_squared_error(rows.spent, x) ** 0.5))
    found = evaluate(model_dir=spending / "model", data=spending / "valid.csv", importance=True)
    assert importances(found) == pytest.approx(expected, abs=1e-3)
    assert 0 < found["importance_low/user"] < found["importance/user"] < found["importance_high/user"]


def test_several_labels_give_their_mean(two_labels, tmp_path):
    def quality(rows, scores):
        return roc_auc_score(rows[["bought", "clicked"]], scores)

    flags = {"model_dir": two_labels / "model", "data": two_labels / "valid.csv"}
    found = evaluate(**flags, importance=True, report=tmp_path / "report.html")
    expected = by_shuffling_raw_rows(two_labels, quality, ["user", "stars"])
    assert importances(found) == pytest.approx(expected, abs=1e-4)


def test_ranking_samples_whole_lists(ranked):
    found = evaluate(
        model_dir=ranked / "model", data=ranked / "lists.txt", importance=True, importance_rows=210
    )
    assert (found["importance_rows"], set(importances(found))) == (200, {"user", "item"})


@pytest.mark.slow
def test_hugectr_gives_the_same(model, data, install):
    install(TARGET)
    flags = {"model_dir": model, "data": data / "valid", "importance": True, "importance_rows": 300}
    theirs, ours = (importances(evaluate(**flags, engine=engine)) for engine in ("hugectr", "embedded"))
    assert len(ours) == 39
    assert theirs == pytest.approx(ours, abs=2e-4)


def test_the_seed_alone_decides_the_sample(shop):
    flags = {"model_dir": shop / "model", "data": shop / "valid.csv", "importance": True}
    first, again, other = (evaluate(**flags, importance_rows=200, seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert first["importance_rows"] == 200
    assert importances(first) != importances(other)
    rows = pd.read_csv(shop / "valid.csv").assign(clicked=[1] + [0] * 699)
    with pytest.raises(DataError, match="Raise --importance_rows"):
        evaluate(**{**flags, "data": rows}, importance_rows=2)


@pytest.mark.parametrize("block_rows", [70, 20_000])
def test_the_sample_is_uniform_and_bounded_however_the_rows_arrive(block_rows):
    sample = RowSample(Schema(("label",), ("row",), ()), 500, seed=3)
    for block in pa.table({"row": np.arange(20_000), "label": np.zeros(20_000)}).to_batches(block_rows):
        sample.add(pa.Table.from_batches([block]))
        assert sum(map(len, sample._tables)) <= 1000
    lowest_draws = np.random.default_rng([3, 0]).random(20_000).argsort()[:500]
    assert sample.table()["row"].to_pylist() == sorted(lowest_draws)


def test_the_text_and_the_report_rank_the_columns(cli, shop, tmp_path):
    command = ["evaluate", "--model_dir", shop / "model", "--data", shop / "valid.csv", "--importance"]
    ranking = list(importances(cli(*command, "--json").json))
    heading, *lines = cli(*command, "--report", tmp_path / "report.html").out.split("\n\n")[1].splitlines()
    assert "drop in AUC when shuffled, on 700 rows" in heading
    assert [line.split("  ")[0] for line in lines] == ranking
    section = (tmp_path / "report.html").read_text().partition("Importance of columns")[2]
    places = [section.index(f'<th scope="row">{name.replace("<", "&lt;")[:7]}') for name in ranking]
    assert places == sorted(places)
    assert "<img" not in section
