"""Lists, ids and times are never silently taken for something else."""

import numpy as np
import pandas as pd
import pytest

from preprocess import preprocess
from tests.support.tables import row_numbers, rows_of

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(2, size=300)
PRICES = np.round(RANDOM.uniform(5, 15, 300), 1)


def id_lists(longest, low=1, high=60):
    random = np.random.default_rng(longest)
    return [list(map(str, random.integers(low, high, random.integers(1, longest + 1)))) for _ in LABELS]


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(columns, *flags, **options):
        pd.DataFrame({"click": LABELS, **columns}).to_csv("log.csv", index=False, **options)
        words = ["--train", "log.csv", "--label", "click", "--shuffle=false", "--output", "out", "--json"]
        return cli("preprocess", *words, *flags)

    return run


def lengths():
    return rows_of("out/train")["seen"].map(len).tolist()


@pytest.mark.parametrize("others", [{"price": PRICES}, {}])
@pytest.mark.parametrize("one_of_three", [False, True])
def test_pairs_of_ids_are_not_taken_for_numbers_with_a_decimal_comma(others, one_of_three, run):
    lists = [*id_lists(2)[:-1], ["1", "2", "3"] if one_of_three else ["7"]]
    columns = {**others, "seen": list(map(",".join, lists))}
    run(columns).refused("column 'seen'", "may be a list or a number", "--multi_hot seen", "--decimal comma")
    assert run(columns, "--multi_hot", "seen").code == 0
    assert lengths() == list(map(len, lists))


def test_many_lists_of_three_show_that_the_pairs_are_lists_too(run):
    lists = [["1", "2", str(n)] for n in range(10)] + [["8", "32"], ["9"]] * 145
    assert run({"seen": list(map(",".join, lists))}).code == 0
    assert lengths() == list(map(len, lists))


@pytest.mark.parametrize("form", ["{:.2f}", "{:g}", "{:.1f}"])
def test_numbers_with_a_decimal_comma_are_still_numbers(form, run):
    values = np.round(np.random.default_rng(0).uniform(0, 20, 300), 2)
    outcome = run({"x": [form.format(value).replace(".", ",") for value in values]}, sep=";")
    assert outcome.json["columns"]["x"]["role"] == "continuous"
    assert np.corrcoef(rows_of("out/train")["x"], values)[0, 1] > 0.999


@pytest.mark.parametrize("separator", [",", ", ", ";", "^", " ", "\x02"])
@pytest.mark.parametrize("prefix", ["", "tag"])
def test_lists_are_split_whatever_their_separator(separator, prefix, run):
    lists = id_lists(4, 1, 30)
    column = [separator.join(prefix + item for item in items) for items in lists]
    # Words with spaces between them are more often one name than a list.
    flags = ["--multi_hot", "seen"] * (separator == " " and bool(prefix))
    assert run({"seen": column}, *flags).json["columns"]["seen"]["cardinality"] == 3 + 29
    assert lengths() == list(map(len, lists))


def test_names_with_punctuation_are_not_lists(run):
    columns = {
        "town": ["Paris, France", "Paris", "Paris, Texas"] * 100,
        "agent": ["X11; Linux", "iPhone; OS"] * 150,
    }
    assert {column["role"] for column in run(columns).json["columns"].values()} == {"categorical"}


def test_a_given_list_separator_splits_or_is_reported_as_absent(run):
    lists = id_lists(3, 100, 130)
    columns = {"seen": list(map("/".join, lists))}
    assert "warning" not in run(columns, "--list_separator", "/").err
    assert lengths() == list(map(len, lists))
    assert (
        "warning: log.csv: the list separator '|' never occurs in seen"
        in run(columns, "--multi_hot", "seen").err
    )
    assert "'^' never occurs in seen" in run(columns, "--multi_hot", "seen", "--list_separator", "^").err
    assert "--list_separator '^' occurs in no column" in run(columns, "--list_separator", "^").err


@pytest.mark.parametrize("spelling", ["1.2349{}E+11", "1,2349{}E+11", "1.2349{}e+18"])
@pytest.mark.parametrize("name", ["user_id", "c7"])
def test_ids_that_a_spreadsheet_rounded_get_a_warning(spelling, name, run):
    outcome = run({name: [spelling.format(7 + label) for label in LABELS]})
    assert f"warning: log.csv: {name} has ids such as 1.23457E+11. A spreadsheet" in outcome.err


NANOSECONDS = 1624843756147000000 + np.random.default_rng(0).permutation(1000)


@pytest.mark.parametrize(
    "times",
    [
        NANOSECONDS,
        NANOSECONDS.astype(str),
        pd.to_datetime(NANOSECONDS, utc=True),
        [f"2021-06-28T01:29:16.{time % 10**9:09}Z" for time in NANOSECONDS],
    ],
    ids=["integers", "text", "timestamps", "ISO text"],
)
def test_a_split_by_time_tells_nanoseconds_apart(times, tmp_path):
    rank = NANOSECONDS - NANOSECONDS.min()
    frame = pd.DataFrame({"click": rank % 2, "app": rank % 7, "row": rank, "t": times})
    preprocess(
        train=frame, label="click", keep_columns="row", split_by="t", valid_fraction=0.1, output=tmp_path
    )
    assert sorted(row_numbers(tmp_path / "valid")) == list(range(900, 1000))


def test_the_latest_pair_is_found_by_the_nanosecond(tmp_path):
    pairs = pd.DataFrame({"user": [1, 1, 2, 2], "item": list("abcd"), "time": 2**62 + np.array([2, 1, 3, 4])})
    preprocess(train=pairs, preset="ncf", valid_negatives=1, output=tmp_path)
    kept = pd.read_parquet(tmp_path / "workflow/categories/1.item.parquet")["value"]
    assert sorted(kept) == ["b", "c"]
