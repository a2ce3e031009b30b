"""Implicit feedback: reading pairs, drawing negatives, and training and scoring ranking models."""

import itertools
import json
import pickle
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

from ctrforge import DataError, SettingsError
from ctrforge.data.dataset import Dataset
from ctrforge.data.sampling_reader import SamplingReader
from inference import Predictor, evaluate, predict
from preprocess import preprocess
from tests.support.helpers import contents, events, weight_files
from trainer import train

USERS, ITEMS = 60, 90


@pytest.fixture(scope="module")
def ratings():
    """Each user likes the items of one of three kinds."""
    random = np.random.default_rng(0)
    pairs = [(u, i) for u in range(USERS) for i in random.permutation(range(u % 3, ITEMS, 3))[:20]]
    frame = pd.DataFrame(pairs, columns=["user", "item"]).sample(frac=1, random_state=0, ignore_index=True)
    return frame.assign(rating=3, timestamp=random.permutation(len(frame)))


@pytest.fixture(scope="module")
def prepared(ratings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ncf")
    preprocess(preset="ncf", train=ratings, output=folder, valid_negatives=30)
    return folder


@pytest.fixture
def brief(prepared):
    folders = {"train_data": prepared / "train", "valid_data": prepared / "valid"}
    return {**folders, "model": "neumf", "factors": 4, "layers": [8, 4], "batch_size": 256, "lr": 0.05}


def raw_rows(folder, name):
    rows = pq.read_table(folder / name / "part_0.parquet").to_pandas()
    for column, file in zip(
        rows.columns, sorted((folder / "workflow" / "categories").iterdir()), strict=False
    ):
        rows[column] = rows[column].map(pq.read_table(file).to_pandas().set_index("id")["value"].astype(int))
    return list(rows.itertuples(index=False, name=None))


def test_each_users_latest_item_is_held_out_among_items_that_they_never_had(ratings, prepared):
    latest = ratings.sort_values("timestamp").groupby("user").last()["item"].to_dict()
    pairs, lists = set(zip(ratings.user, ratings.item, strict=True)), defaultdict(list)
    assert {row[:2] for row in raw_rows(prepared, "train")} == pairs - set(latest.items())
    for user, rows in itertools.groupby(raw_rows(prepared, "valid"), lambda row: row[0]):
        lists[user].append([row[1:] for row in rows])
    assert lists.keys() == latest.keys()
    for user, ((first, *negatives),) in lists.items():
        assert first == (latest[user], 1)
        assert len({item for item, label in negatives if not label and (user, item) not in pairs}) == 30


@pytest.mark.parametrize("form", ["tabs", "spaces", "colons", "header", "reordered", "parquet", "names"])
def test_every_form_of_a_ratings_file_gives_the_same(form, ratings, prepared, tmp_path):
    file, flags = tmp_path / "ratings", {}
    if form in ("tabs", "spaces", "colons"):
        separator = {"tabs": "\t", "spaces": " ", "colons": "::"}[form]
        file.write_text(ratings.to_csv(header=False, index=False).replace(",", separator))
    elif form == "header":
        ratings.set_axis(["userId", "movieId", "rating", "timestamp"], axis=1).to_csv(file, index=False)
    elif form == "parquet":
        ratings.to_parquet(file)
    else:
        ratings.iloc[:, ::-1].to_csv(file, index=False, sep=";", header=form == "reordered")
        flags = {"names": list(ratings.columns[::-1])} if form == "names" else {}
    preprocess(preset="ncf", train=file, output=tmp_path / "out", valid_negatives=30, **flags)
    for name in ("train", "valid"):
        assert raw_rows(tmp_path / "out", name) == raw_rows(prepared, name)


def test_given_negatives_count_once_from_text_or_tensors(tmp_path):
    pairs, held_out = [[0, 1], [0, 2], [1, 3], [1, 4], [1, 5]], [[0, 3], [1, 1]]
    negatives = [[4, 3, 4, 5], [2, 2, 2, 2]]
    for name, values in {
        "train_ratings": pairs,
        "test_ratings": held_out,
        "test_negatives": negatives,
    }.items():
        torch.save(torch.tensor(values), tmp_path / f"{name}.pt")
    (tmp_path / "pairs").write_text("".join(f"{user}\t{item}\n" for user, item in pairs))
    (tmp_path / "lists").write_text("(0,3)\t4\t3\t4\t5\r\n\r\n(1, 1) 2 2 2 2.0")
    preprocess(preset="ncf", train=tmp_path / "pairs", valid=tmp_path / "lists", output=tmp_path / "a")
    preprocess(
        preset="ncf", train=tmp_path / "train_ratings.pt", valid=tmp_path / "test_*.pt", output=tmp_path / "b"
    )
    assert raw_rows(tmp_path / "a", "valid") == [(0, 3, 1), (0, 4, 0), (0, 5, 0), (1, 1, 1), (1, 2, 0)]
    assert contents(tmp_path / "a", "*.parquet") == contents(tmp_path / "b", "*.parquet")
    preprocess(workflow=tmp_path / "a", valid=tmp_path / "lists", output=tmp_path / "c")
    assert raw_rows(tmp_path / "c", "valid") == raw_rows(tmp_path / "a", "valid")


class Payload:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_a_tensor_file_runs_no_code(tmp_path):
    torch.save(Payload(tmp_path / "ran"), tmp_path / "pairs.pt", pickle_module=pickle)
    with pytest.raises(DataError, match="no plain tensor"):
        preprocess(preset="ncf", train=tmp_path / "pairs.pt", output=tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("pairs", "lists", "message"),
    [
        ("0\t1\n0\t2\n", None, "needs one column of times"),
        ("0,1,5,9\n1,1,5,9\n", None, "no user has two items"),
        ("0,1\n,2\n", "(0,2) 1", "line 2, column 'user': the id is missing"),
        ("user,item,label\n0,1,0\n", "(0,2) 1", "every pair would be a positive"),
        ("a,b,c\n0,1,0\n", "(0,2) 1", "one column `user` and one `item`"),
        ("0,1\n1,2\n", "(0,2) 1 3\n(1,1) 2", "line 2: it has 1 negatives, and the first line 2"),
        ("0,1\n1,2\n", "(0,2) 1 NA", "line 1: 'NA' is no id"),
        ("0,1\n1,2\n", "(0,2) 1 3\n1 1 2", "line 2: '1 1 2' is not"),
    ],
)
def test_bad_feedback_is_refused(pairs, lists, message, cli, tmp_path):
    (tmp_path / "pairs").write_text(pairs)
    (tmp_path / "lists").write_text(lists or "")
    valid = ["--valid", tmp_path / "lists"] if lists else []
    cli(
        "preprocess", "--preset=ncf", "--train", tmp_path / "pairs", *valid, "--output", tmp_path / "o"
    ).refused(message)


def stream(prepared, seed, start, rows):
    data = Dataset.open(prepared / "train")
    batch = next(SamplingReader(data, data.schema(), 1, 3, seed).forever(rows, seed, start))
    keys = batch.sparse[0].values.reshape(-1, 2) - data.schema().offsets[0]
    return [(*pair, label) for pair, label in zip(keys.tolist(), batch.labels[:, 0].tolist(), strict=True)]


def test_each_epoch_has_every_pair_and_fresh_uniform_negatives(prepared):
    pairs = pq.read_table(prepared / "train" / "part_0.parquet").to_pandas()
    pairs, epoch = sorted(zip(pairs.user, pairs.item, strict=True)), 4 * len(pairs)
    rows = stream(prepared, 0, 0, 40 * epoch)
    first, second = rows[:epoch], rows[epoch : 2 * epoch]
    for epoch_rows in (first, second):
        assert sorted(row[:2] for row in epoch_rows if row[2]) == pairs
        assert Counter(row[0] for row in epoch_rows if not row[2]) == Counter(3 * [user for user, _ in pairs])
    assert sorted(first) != sorted(second) != sorted(stream(prepared, 1, epoch, epoch))
    assert stream(prepared, 0, epoch + 77, 500) == rows[epoch + 77 : epoch + 577]
    drawn = Counter(item for user, item, label in rows if user == 3 and not label)
    assert drawn.keys() == set(range(3, 3 + ITEMS)) - {item for user, item in pairs if user == 3}
    assert max(drawn.values()) < 2 * drawn.total() / len(drawn)


@pytest.mark.parametrize("model", ["neumf", "gmf"])
def test_it_learns_whom_items_suit(model, brief, tmp_path):
    if model == "gmf":
        del brief["layers"]
    result = train(**{**brief, "model": model}, model_dir=tmp_path, metric="NDCG@5", num_epochs=8)
    assert result["hr@5"] > 0.7  # by chance 0.16
    assert result["ndcg@5"] == max(event["ndcg@5"] for event in events(tmp_path, "validation"))
    assert events(tmp_path, "train")[-1]["lr"] < 0.001
    assert evaluate(model_dir=tmp_path, data=brief["valid_data"])["hr@5"] == pytest.approx(result["hr@5"])


def test_a_resumed_run_draws_the_same_negatives(brief, tmp_path):
    brief |= {"decay_start": 0, "keep": "last", "snapshot_interval": 25}
    train(**brief, model_dir=tmp_path / "whole", max_iter=50)
    train(**brief, model_dir=tmp_path / "broken", max_iter=25)
    train(**brief, model_dir=tmp_path / "broken", max_iter=50)
    assert [event["step"] for event in events(tmp_path / "broken", "start")][-1] == 25
    assert weight_files(tmp_path / "broken") == weight_files(tmp_path / "whole")
    with pytest.raises(SettingsError, match="--negative_samples"):
        train(**brief, model_dir=tmp_path / "broken", max_iter=75, negative_samples=2)


def test_what_does_not_fit_ranking_is_refused(brief, small, tmp_path):
    with pytest.raises(SettingsError, match="HugeCTR has no --negative_samples"):
        train(**brief, engine="hugectr", dry_run=True)
    with pytest.raises(DataError, match="has negatives"):
        train(**{**brief, "train_data": brief["valid_data"]}, model_dir=tmp_path)
    with pytest.raises(SettingsError, match="--topk applies to ranking"):
        train(**small, topk=5, model_dir=tmp_path)


def test_items_without_an_id_of_their_own_are_refused(ratings, prepared, tmp_path):
    with pytest.raises(SettingsError, match="--freq_threshold does not apply"):
        preprocess(preset="ncf", train=ratings, output=tmp_path, freq_threshold=10)
    data = preprocess(workflow=prepared, train=ratings.assign(item=ratings.item + 1), output=tmp_path)
    with pytest.raises(DataError, match="--extend"):
        train(train_data=data["train"], valid_data=data["valid"], model="gmf", model_dir=tmp_path / "m")


def test_a_header_of_any_names_is_no_pair(tmp_path):
    (tmp_path / "pairs").write_text("col1,col2\n0,1\n1,2\n")
    (tmp_path / "lists").write_text("(0,2) 1")
    files = {"train": tmp_path / "pairs", "valid": tmp_path / "lists"}
    assert preprocess(preset="ncf", **files, output=tmp_path / "out")["train_rows"] == 2


@pytest.mark.parametrize("header", ["user,item\n", ""])
@pytest.mark.parametrize("footer", ["END", "End of file", "(2 rows)"])
def test_a_footer_is_blamed_and_not_the_columns(tmp_path, header, footer):
    (tmp_path / "pairs").write_text(f"{header}0,1\n1,2\n{footer}\n")
    (tmp_path / "lists").write_text("(0,2) 1")
    files = {"train": tmp_path / "pairs", "valid": tmp_path / "lists", "output": tmp_path / "out"}
    with pytest.raises(DataError, match=f"line {4 if header else 3}: it has 1 of 2 fields"):
        preprocess(preset="ncf", **files)
    assert preprocess(preset="ncf", **files, on_bad_rows="skip")["train_rows"] == 2


@pytest.mark.parametrize(
    "text",
    [
        "user;item;rating\n0;1;4,5\n1;2;3,5\n1;1;2,5\n2;3;2\n",
        "0;1;4,5\n1;2;3,5\n1;1;2,5\n2;3;2\n",
        "user|item|title\n0|1|Net, The\n1|2|Rock, The\n1|1|Net, The\n2|3|Heat\n",
        "A title, with a comma\n" * 6 + "user;item\n0;1\n1;2\n1;1\n2;3\n",
    ],
)
def test_commas_in_most_lines_need_not_be_the_separator(tmp_path, text):
    (tmp_path / "pairs").write_text(text)
    (tmp_path / "lists").write_text("(0,2) 3")
    files = {"train": tmp_path / "pairs", "valid": tmp_path / "lists", "output": tmp_path / "out"}
    assert preprocess(preset="ncf", **files)["train_rows"] == 4


@pytest.mark.parametrize(
    ("line", "header"),
    [
        ("{};{};4,5", ""),
        ("{};{};4,5", "Ratings, May\nuser;item;rating\n"),
        ("{}|{}|Net, The", ""),
        ("{};{};a,b,c,d", ""),
        ("{},{},a|b|c|d", ""),
        ("{}\t{}\ta,b,c,d", ""),
        ("{}::{}::a,b,c,d", ""),
        ("{},{},a b c d", ""),
    ],
)
def test_another_separator_in_every_row_does_not_change_the_ids(line, header, tmp_path):
    pairs = [(0, 1), (1, 1), (1, 2), (2, 3)]
    (tmp_path / "pairs").write_text(header + "".join(line.format(*pair) + "\n" for pair in pairs))
    (tmp_path / "lists").write_text("(0,2) 3")
    preprocess(preset="ncf", train=tmp_path / "pairs", valid=tmp_path / "lists", output=tmp_path / "out")
    assert sorted(row[:2] for row in raw_rows(tmp_path / "out", "train")) == pairs


def test_the_files_of_training_can_be_scored(ratings, brief, tmp_path):
    train(**brief, model_dir=tmp_path / "m", max_iter=2)
    expected, files = (
        Predictor(tmp_path / "m").score(ratings),
        {"data": tmp_path / "raw", "output": tmp_path / "s.csv"},
    )
    for separator in ("\t", "::"):
        files["data"].write_text(ratings.to_csv(header=False, index=False).replace(",", separator))
        predict(model_dir=tmp_path / "m", **files)
        np.testing.assert_allclose(pd.read_csv(files["output"])["score"], expected, atol=1e-6)
    files["data"].write_text("who,what\n1,2\n")
    with pytest.raises(DataError, match=r"has the columns .*who.*what.*, but the model's are"):
        predict(model_dir=tmp_path / "m", **files)
    files["data"].write_text("(0,2) 1 3\n")
    with pytest.raises(DataError, match="lists of candidates"):
        predict(model_dir=tmp_path / "m", **files)


def test_the_papers_file_keeps_every_distinct_candidate(shared, tmp_path):
    folder = shared / "data" / "movielens-1m-ncf"
    lists = pd.read_csv(folder / "ml-1m.test.negative.gz", sep=r"[\t,()]", header=None, engine="python")
    pairs = pd.read_csv(folder / "train.pairs.tsv.gz", sep="\t", header=None, nrows=5000)
    result = preprocess(preset="ncf", train=pairs, valid=folder / "ml-1m.test.negative.gz", output=tmp_path)
    assert result["valid_rows"] == lists.iloc[:, 2:].nunique(axis=1).sum() < 604_000
    assert json.loads((tmp_path / "valid" / "_manifest.json").read_text())["task"] == "ranking"
