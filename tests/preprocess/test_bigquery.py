"""bq:// tables as raw input and as the output of `predict`, through Google's clients and a stand-in."""

# ruff: noqa: F811 (the fixture is imported)
import decimal
import os
import tempfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge import DataError, OutputError, SettingsError
from inference import Predictor, evaluate, predict
from preprocess import preprocess
from tests.standins.bigquery import bigquery  # noqa: F401
from tests.support import derived
from tests.support.scored import shop  # noqa: F401

URL = "bq://example.com:my-project.ads.log"


def test_a_table_gives_the_features_of_its_rows_in_a_file_and_is_read_once(bigquery, tmp_path, monkeypatch):
    rows = derived.log(900)
    table = pa.table(
        {
            "row": range(900),
            **{name: rows[name] for name in ("click", "user", "device", "vec")},
            "price": pa.array([decimal.Decimal(str(price)) for price in rows.price], pa.decimal128(38, 9)),
            "big": pa.array([decimal.Decimal(int(item)) for item in rows.item], pa.decimal256(76, 38)),
            "time": pa.array(rows.time * 10**6, pa.timestamp("us", "UTC")),
            "seen": rows.seen.str.split("|"),
        }
    )
    bigquery.tables[URL[5:]] = table
    bigquery.tables["my-project.ads.users"] = pa.table(derived.USERS)
    monkeypatch.setenv("CLOUD_ML_PROJECT_ID", "payer")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    pq.write_table(table[100:], tmp_path / "log.parquet")
    derived.USERS.to_parquet(tmp_path / "users.parquet")

    def features(log, users, folder):
        settings = {"label": "click", "keep_columns": "row", "categorical": "user", "join": f"{users}:user"}
        made = preprocess(train=log, valid=log, **settings, output=tmp_path / folder)
        return pd.read_parquet(f"{made['train']}/part_0.parquet").set_index("row").sort_index()

    found = features(f"{URL}?where=row >= 100 AND 'a&b' != ''", "bq://my-project.ads.users", "table")
    expected = features(tmp_path / "log.parquet", tmp_path / "users.parquet", "file")
    pd.testing.assert_frame_equal(found, expected, check_like=True, atol=1e-5)
    assert {"device.os", "time_hour", "seen", "city", "big"} <= set(found)
    assert [session.parent for session in bigquery.sessions] == ["projects/payer"] * 2
    assert bigquery.cut
    assert not os.listdir(tmp_path / "temporary")


def test_scores_go_to_a_table_of_their_own(bigquery, shop):
    rows = pd.read_csv(shop / "valid.csv")
    bigquery.tables[URL[5:]] = pa.table(rows)
    model = {"model_dir": shop / "model"}
    assert evaluate(**model, data=URL, baseline=shop / "model")["auc"] == pytest.approx(
        evaluate(**model, data=rows)["auc"]
    )
    assert len(bigquery.sessions) == 1
    for last in (700, 300):
        assert (
            predict(**model, data=f"{URL}?where=row < {last}", keep_columns="row", output=f"{URL}_scores")[
                "rows"
            ]
            == last
        )
        scores = bigquery.tables[f"{URL[5:]}_scores"].sort_by("row")["score"].to_numpy()
        assert scores == pytest.approx(Predictor(shop / "model").score(rows[:last]), abs=1e-6)
    for settings, error, message in [
        ({"data": rows, "output": URL}, OutputError, "a table that ctrforge didn't write"),
        ({"data": f"{URL}?where=true", "output": URL}, SettingsError, "is also an input"),
        ({"data": rows, "output": "bq://my-project.absent.scores"}, OutputError, "Not found"),
        ({"data": URL, "output": "scores.csv", "keep_columns": ()}, SettingsError, "Add --keep_columns"),
    ]:
        with pytest.raises(error, match=message):
            predict(**model, **{"keep_columns": "row", **settings})
    assert bigquery.tables[URL[5:]].equals(pa.table(rows))


@pytest.mark.parametrize(
    ("url", "error", "message"),
    [
        ("bq://ads.log", SettingsError, "names no BigQuery table"),
        (f"{URL}?filter=x", SettingsError, "names no BigQuery table"),
        (f"{URL}s", DataError, "BigQuery failed to read .*logs: Not found"),
        (f"{URL}?where=nothing = 1", DataError, "Unrecognized name. Check the names, the filter"),
        (f"{URL}?where=click > 1", DataError, "click > 1 is empty"),
        (f"{URL}?columns=user", DataError, "has no column 'click'"),
    ],
)
def test_a_mistake_is_named(bigquery, tmp_path, url, error, message):
    bigquery.tables[URL[5:]] = pa.table({"click": [0, 1], "user": [1, 2]})
    with pytest.raises(error, match=message):
        preprocess(train=url, label="click", output=tmp_path)
