# ruff: noqa: F811
import importlib
import json
import runpy
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import inference
from ctrforge import DataError
from ctrforge.data import criteo
from ctrforge.metrics import spool
from inference import Predictor, evaluate
from preprocess import preprocess
from tests.support.scored import ODD, ranked, shop, shop_rows, spending, two_labels  # noqa: F401
from trainer import train

VALIDATION_METRICS = ("rows", "auc", "logloss", "accuracy")


def approx_metrics(metrics, names=VALIDATION_METRICS):
    return pytest.approx({name: metrics[name] for name in names}, rel=1e-5)


def recorded(model):
    return json.loads((model / "metrics.json").read_text())


@pytest.fixture
def run(cli, shop):
    return lambda *more, data=shop / "valid.csv": cli(
        "evaluate", "--model_dir", shop / "model", "--data", data, *more
    )


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(spool, "CHUNK_ROWS", 170)
    monkeypatch.setattr("inference.scoring.feeds._PIECE_ROWS", 90)


@pytest.mark.parametrize(
    "more", [[], ["--batch_size", 1], ["--batch-size", 1000], ["--kernels", "reference"]]
)
def test_it_repeats_the_trainers_result(cli, own_model, data, more):
    found = cli("evaluate", "--model_dir", own_model, "--data", data / "valid", "--json", *more).json
    assert {name: found[name] for name in VALIDATION_METRICS} == approx_metrics(recorded(own_model))


def test_file_lists_raw_files_and_frames_give_the_same(model, data, raw):
    frame = pd.read_csv(
        raw / "valid.tsv", sep="\t", names=criteo.COLUMNS, dtype=dict.fromkeys(criteo.CATEGORICAL, str)
    )
    # The dataset is shuffled, so its float64 sums run in another order.
    expected = pytest.approx(evaluate(model_dir=model, data=data / "valid"), rel=1e-13, abs=0)
    for source in (data / "valid/_file_list.txt", raw / "valid.tsv", frame, [frame[:7], frame[7:]]):
        assert evaluate(model_dir=model, data=source) == expected


def test_segments_and_groups_agree_with_scikit_learn(shop, short_chunks):
    rows = pd.read_csv(shop / "valid.csv")
    rows["score"] = Predictor(shop / "model").score(rows)
    columns = ["user", ODD, "stars", "price", "bought"]
    found = evaluate(
        model_dir=shop / "model", data=shop / "valid.csv", slice_by=columns, group_by="user", batch_size=64
    )
    mixed = [subset for _, subset in rows.groupby("user") if subset.clicked.nunique() == 2]
    aucs = [roc_auc_score(subset.clicked, subset.score) for subset in mixed]
    assert found["group_auc"] == pytest.approx(np.average(aucs, weights=list(map(len, mixed))))

    largest = [int(key[10:-1]) for key in found if key.startswith("rows[user=")]
    assert [found[f"rows[user={user}]"] for user in largest] == list(rows.user.value_counts()[:20])
    first, second = rows.price.quantile([0.2, 0.4], interpolation="higher")
    for segment, chosen in {
        f"user={largest[0]}": rows.user == largest[0],
        "user is other": ~rows.user.isin(largest),
        f"{ODD}==1+1": rows[ODD] == "=1+1",
        f"{ODD} is missing": rows[ODD].isna(),
        "stars=3": rows.stars == 3,
        f"price under {first}": rows.price < first,
        f"price from {first} to under {second}": (rows.price >= first) & (rows.price < second),
        "price is missing": rows.price.isna(),
        "bought=1": rows.bought == 1,
    }.items():
        subset = rows[chosen]
        assert [found[f"{name}[{segment}]"] for name in ("rows", "auc", "logloss")] == pytest.approx(
            [
                len(subset),
                roc_auc_score(subset.clicked, subset.score),
                log_loss(subset.clicked, subset.score),
            ],
            rel=1e-5,
        )
    for column in columns:
        assert sum(count for key, count in found.items() if key.startswith(f"rows[{column}")) == 700


def test_a_datasets_ids_are_named_and_its_unseen_ones_form_no_group(shop):
    rows = pd.read_csv(shop / "valid.csv")
    flags = {"model_dir": shop / "model", "slice_by": ODD, "group_by": "user"}
    raw, stored = evaluate(**flags, data=rows), evaluate(**flags, data=shop / "data/valid")
    assert {k: x for k, x in stored.items() if "group" not in k} == {
        k: x for k, x in raw.items() if "group" not in k
    }
    assert stored["group_auc"] == pytest.approx(evaluate(**flags, data=rows[rows.user < 40])["group_auc"])


def test_the_text_has_intervals_and_segments_and_no_control_characters(run, tmp_path):
    shop_rows(200, 3).assign(note=["\x1b[2J", "b"] * 100).to_csv(tmp_path / "rows.csv")
    printed = run("--slice_by", "note,clicked", data=tmp_path / "rows.csv").out
    found = run("--json", data=tmp_path / "rows.csv").json
    assert f"{found['auc']:.6g} ({found['auc_low']:.5g} to {found['auc_high']:.5g})" in printed
    assert all(segment in printed for segment in ("note=\\x1b[2J", "note=b", "clicked=0"))


def test_unseen_shares_and_their_warning(run, tmp_path):
    usual = run("--json")
    assert "warning" not in usual.err
    (rows := shop_rows(300, 3, users=100)).to_csv(tmp_path / "later.csv")
    later = run("--json", data=tmp_path / "later.csv")
    share = (rows.user >= 40).mean()
    assert later.json["unseen/user"] == pytest.approx(share)
    assert f"in user ({share:.0%} against {usual.json['unseen/user']:.0%})." in later.err
    rows[:4].assign(clicked=[0, 1, 0, 1]).to_csv(tmp_path / "few.csv")
    assert "unseen" not in run("--json", data=tmp_path / "few.csv").err


def test_the_text_leads_with_metrics_and_lists_only_columns_with_many_unseen_values(run, tmp_path):
    assert run("--json").json["unseen/user"] > 0
    usual = run().out
    assert [line.split()[0] for line in usual.splitlines()[:2]] == ["rows", "auc"]
    assert "unseen" not in usual
    (rows := shop_rows(300, 3, users=100)).to_csv(tmp_path / "later.csv")
    table = run(data=tmp_path / "later.csv").out.split("\n\n")[-1].splitlines()
    share = (rows.user >= 40).mean()
    assert [line.split()[:2] for line in table] == [["column", "unseen"], ["user", f"{share:.1%}"]]


def test_the_text_lists_five_columns_with_unseen_values_at_most(cli, model, raw, tmp_path):
    rows = [line.split("\t") for line in (raw / "valid.tsv").read_text().splitlines()]
    (tmp_path / "new.tsv").write_text("".join("\t".join(row[:14] + ["new"] * 26) + "\n" for row in rows))
    command = ["evaluate", "--model_dir", model, "--data", tmp_path / "new.tsv"]
    _, *columns, note = cli(*command).out.split("\n\n")[-1].splitlines()
    assert [line.split()[1] for line in columns] == ["100.0%"] * 5
    assert "more; --json has every column" in note
    assert sum(key.startswith("unseen/") for key in cli(*command, "--json").json) == 26


def test_a_baseline_with_its_own_workflow_and_the_gates(run, shop, two_labels, short_chunks):
    found = run("--baseline", two_labels / "model", "--json").json
    other = recorded(two_labels / "model")["auc/clicked"]
    assert (found["baseline_auc"], found["auc_difference"]) == pytest.approx((other, found["auc"] - other))
    assert found["auc_difference_low"] < found["auc_difference"] < found["auc_difference_high"]
    assert "passed" not in found
    for margin, code in ((1e-6, 0), (-1e-6, 3)):
        drop = ["--baseline", two_labels / "model", f"--max_auc_drop={margin - found['auc_difference']}"]
        for gate in (["--min_auc", found["auc"] - margin], drop):
            outcome = run(*gate, "--json")
            assert (outcome.code, json.loads(outcome.out)["passed"]) == (code, not code)
            assert ("the gate is not passed" in outcome.err) == bool(code)
    same = run("--baseline", shop / "model", "--max_auc_drop", 0, "--json", data=shop / "data/valid").json
    assert (same["auc_difference_low"], same["auc_difference_high"], same["passed"]) == (0, 0, True)
    run("--baseline", two_labels / "model", data=shop / "data/valid").refused(
        "--baseline", "Give the raw files"
    )


def test_each_of_several_labels_is_measured_and_gated(two_labels):
    flags = {"model_dir": two_labels / "model", "data": two_labels / "valid.csv"}
    found, names = evaluate(**flags, slice_by="stars"), [*VALIDATION_METRICS, "auc/bought", "auc/clicked"]
    assert {name: found[name] for name in names} == approx_metrics(recorded(two_labels / "model"), names)
    assert {"auc_low", "auc_low/bought", "auc/bought[stars=1]"} - set(found) == {"auc_low"}
    assert not evaluate(**flags, min_auc=found["auc"] - 1e-6)["passed"]


def test_regression(cli, spending, shop):
    command = ["evaluate", "--model_dir", spending / "model", "--data", spending / "valid.csv"]
    found, names = cli(*command, "--slice_by", "bought", "--json").json, ("rows", "rmse", "rmspe")
    assert {name: found[name] for name in names} == approx_metrics(recorded(spending / "model"), names)
    rows = pd.read_csv(spending / "valid.csv").query("bought == 1")
    errors = Predictor(spending / "model").score(rows) - rows.spent
    assert found["mae[bought=1]"] == pytest.approx(errors.abs().mean(), rel=1e-5)
    for flags in (["--min_auc", 0.5], ["--group_by", "user"], ["--max_auc_drop", 0, "--baseline", "x"]):
        cli(*command, *flags).refused(f"{flags[0]} is about AUC")
    cli(*command, "--baseline", shop / "model").refused("clicked (binary)", "spent (regression)")


def test_ranking_takes_lists_datasets_and_labelled_rows(ranked, short_chunks):
    flags, names = {"model_dir": ranked / "model", "slice_by": "item"}, ("groups", "hr@10", "ndcg@10", "auc")
    found = evaluate(**flags, data=ranked / "lists.txt")
    assert {name: found[name] for name in names} == approx_metrics(recorded(ranked / "model"), names)
    assert evaluate(**flags, data=ranked / "data/valid")["ndcg@10"] == found["ndcg@10"]

    lists = np.array(
        (ranked / "lists.txt").read_text().translate({40: 32, 41: 32, 44: 32}).split(), int
    ).reshape(30, 21)
    rows = pd.DataFrame(
        {"user": lists[:, 0].repeat(20), "item": lists[:, 1:].ravel(), "label": [1, *[0] * 19] * 30}
    )
    assert evaluate(**flags, data=rows) == found
    with pytest.raises(DataError, match="row 21, column 'label': a user's rows must begin with label 1"):
        evaluate(**flags, data=rows.drop(20))
    scores = Predictor(ranked / "model").score(rows[["user", "item"]]).reshape(30, 20)
    hits, commonest = (scores[:, 1:] >= scores[:, :1]).sum(1) < 10, np.bincount(lists[:, 1]).argmax()
    chosen = lists[:, 1] == commonest
    assert [found[f"{name}[item={commonest}]"] for name in ("rows", "hr@10")] == [
        20 * chosen.sum(),
        hits[chosen].mean(),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--slice_by", "usr"], "has no column 'usr'"),
        (["--group_by", "row"], "column 'row': no value has rows of both classes"),
        (["--max_auc_drop", 0.01], "Add --baseline"),
        (["--min_auc", 75], "from 0 to 1"),
        (["--report", "report.pdf"], "--report must end in .html"),
        (["--baseline", "nowhere"], "nowhere is not a folder"),
        (["--slot_size_array", 3], "differs from the sizes recorded"),
    ],
)
def test_mistakes_are_named(run, flags, message):
    run(*flags).refused(message)


def test_mistakes_in_the_data_are_named(run, shop, tmp_path):
    stored = shop / "data/valid"
    run("--slice_by", "tags", data=stored).refused("column 'tags': it holds lists")
    run("--slice_by", "bought", data=stored).refused("no column 'bought'", "--keep_columns")
    run("--separator", ";", data=stored).refused("--separator applies to raw files")
    run("--data", stored).refused("one dataset or several raw files")
    run(data=tmp_path / "absent.csv").refused("absent.csv does not exist. Give raw files")
    rows = shop_rows(50, 3)
    rows.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    assert "no row has a value for usr" in run("--slice_by", "usr", data=tmp_path / "rows.jsonl").err
    rows.drop(columns="clicked").to_csv(file := tmp_path / "rows.csv")
    run(data=file).refused("has no column 'clicked'")
    rows.assign(clicked=1).to_csv(file)
    run(data=file).refused("all 50 evaluated rows have label 1")
    rows.assign(age=["old", *rows.age[1:]]).to_csv(file)
    run(data=file).refused("line 2, column 'age'")
    skipping = run("--on_bad_rows", "skip", "--json", data=file).json
    assert (skipping["rows"], skipping["skipped_rows"]) == (49, 1)


def test_the_script_is_the_command_and_importing_it_keeps_the_function(shop, capsys, monkeypatch):
    flags = {"model_dir": shop / "model", "data": shop / "valid.csv"}
    monkeypatch.setattr(sys, "argv", ["", "--json", "--min_auc=1", *(f"--{k}={x}" for k, x in flags.items())])
    with pytest.raises(SystemExit, match="3"):
        runpy.run_module("inference.evaluate", run_name="__main__")
    monkeypatch.setattr(inference, "evaluate", evaluate)
    importlib.import_module("inference.evaluate")
    assert inference.evaluate(**flags, min_auc=1) == json.loads(capsys.readouterr().out)
    del sys.modules["inference.evaluate"]


def test_data_of_another_workflow_is_refused_even_at_equal_sizes(cli, model, raw, tmp_path):
    rows = [line.split("\t") for line in (raw / "train.tsv").read_text().splitlines()]
    rows[0][1] = "123456"
    (tmp_path / "other.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    preprocess(train=tmp_path / "other.tsv", output=tmp_path, preset="criteo")
    cli("evaluate", "--model_dir", model, "--data", tmp_path / "train").refused(
        "another workflow", "fingerprint"
    )


def test_transformed_rows_dont_pass_for_raw_ones(cli, model, data, tmp_path):
    shutil.copy(data / "valid/part_0.parquet", tmp_path)
    for source in (tmp_path / "part_0.parquet", tmp_path):
        cli("evaluate", "--model_dir", model, "--data", source).refused(
            "part_0.parquet is already preprocessed"
        )
    pd.read_parquet(tmp_path / "part_0.parquet").to_csv(tmp_path / "rows.csv")
    assert "no value of C1, C2" in cli("evaluate", "--model_dir", model, "--data", tmp_path / "rows.csv").err


def test_a_model_without_its_workflow_takes_datasets_only(cli, small, own_data, raw, tmp_path):
    shutil.rmtree(own_data / "workflow")
    train(**{**small, "train_data": own_data / "train"}, model_dir=tmp_path / "model")
    command = ["evaluate", "--model_dir", tmp_path / "model", "--json", "--data"]
    assert cli(*command, own_data / "valid").json["rows"] == 1111
    cli(*command, raw / "valid.tsv").refused("has no workflow for raw rows")


def flip(content):
    return content[:40] + bytes([content[40] ^ 1]) + content[41:]


@pytest.mark.parametrize("damage", [None, lambda content: content[:-4], flip], ids=["gone", "cut", "flipped"])
@pytest.mark.parametrize(
    "name",
    [
        "manifest.json",
        "deepfm.json",
        "deepfm_dense_0.model",
        "deepfm0_sparse_0.model/key",
        "deepfm0_sparse_0.model/slot_id",
        "deepfm0_sparse_0.model/emb_vector",
        "workflow/workflow.json",
        "workflow/categories/0.C1.parquet",
    ],
)
def test_a_damaged_model_file_is_named(cli, own_model, raw, name, damage):
    file = own_model / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    cli("evaluate", "--model_dir", own_model, "--data", raw / "valid.tsv").refused(own_model, name)
