"""Model folders without ctrforge's manifest, as a HugeCTR script writes them."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from ctrforge import DataError, GraphError, ModelError, SettingsError
from ctrforge.compat import api as hugectr
from ctrforge.data.dataset import Dataset
from ctrforge.engines.hugectr.checks import check_scoring
from ctrforge.graph import linear
from ctrforge.store.bare_model import BareModel
from inference import evaluate
from tests.ctrforge.compat.pieces import finished
from tests.support.graphs import CASES, declared_case
from tests.support.helpers import (
    as_batch,
    make_dataset,
    make_network,
    make_schema,
    random_table,
    rewrite_column,
    save_network,
)
from tests.support.oracle import Oracle
from tests.support.scripts import DISTRIBUTED, LOCALIZED, SIZES, empty_model, save, small_model
from trainer import train

SCHEMA, ROWS = make_schema(), 120
TABLE = random_table(SCHEMA, ROWS)


@pytest.fixture
def rows(tmp_path):
    return make_dataset(tmp_path / "data", TABLE, SCHEMA).source


def trained_by_a_script(rows, folder, kind=LOCALIZED, **settings):
    """Trains and saves a model as a script would, and returns the AUC of the script's own evaluation."""
    model = small_model(str(rows / "_file_list.txt"), kind, batchsize_eval=ROWS, **settings)
    model.fit(max_iter=12)
    save(model, folder)
    model.eval()
    return dict(model.get_eval_metrics())["AUC"]


@pytest.mark.parametrize("kind", [LOCALIZED, DISTRIBUTED], ids=lambda kind: kind.name)
@pytest.mark.parametrize("gpus", [1, 2, 4])
@pytest.mark.parametrize("sizes", [SIZES, []], ids=["offsets", "none"])
@pytest.mark.slow
def test_a_model_is_scored_and_continued_as_it_was_trained(kind, gpus, sizes, rows, tmp_path):
    auc = trained_by_a_script(rows, tmp_path / "bare", kind, sizes=sizes, vvgpu=[list(range(gpus))])
    result = evaluate(model_dir=tmp_path / "bare", data=rows)
    assert (result["auc"], result["keys_found"], result["slot_offsets"]) == (
        pytest.approx(auc),
        1.0,
        bool(sizes),
    )

    folders = {
        "train_data": rows,
        "valid_data": rows,
        "init_from": tmp_path / "bare",
        "model_dir": tmp_path / "next",
    }
    assert train(**folders, lr=0, max_iter=1)["auc"] == pytest.approx(auc)
    assert train(**folders, lr=0.02, max_iter=50, per_gpu_batch_size=40)["auc"] > auc + 0.02
    assert (tmp_path / "next/m_dense_0.model").exists()


@pytest.mark.parametrize("sizes", [SIZES, []], ids=["offsets", "none"])
def test_a_script_may_add_its_embeddings_in_any_order(sizes, rows, tmp_path):
    model = empty_model(str(rows / "_file_list.txt"), sizes, batchsize_eval=ROWS)
    model.add(
        hugectr.Input(1, "label", 2, "dense", [hugectr.DataReaderSparseParam(n, 1, True, 1) for n in "abc"])
    )
    for name in "bca":
        model.add(hugectr.SparseEmbedding(LOCALIZED, 1, 2, "sum", f"of_{name}", name))
    finished(model, {f"of_{name}": 2 for name in "abc"}).fit(max_iter=3)
    bare = save(model, tmp_path / "bare")
    model.eval()
    expected = dict(model.get_eval_metrics())["AUC"]
    result = evaluate(model_dir=bare, data=rows)
    assert (result["auc"], result["keys_found"]) == (pytest.approx(expected), 1.0)
    train(train_data=rows, valid_data=rows, init_from=bare, model_dir=tmp_path / "next", lr=0, max_iter=1)
    assert evaluate(model_dir=tmp_path / "next", data=rows)["auc"] == pytest.approx(expected)
    with pytest.raises(ModelError, match="not in their inputs' order.*--engine embedded"):
        check_scoring(BareModel(bare, Dataset.open(rows)))


def test_columns_share_rows_only_on_one_gpu(rows, tmp_path):
    """Slots 0 and 2 are on the first of two GPUs."""
    trained_by_a_script(rows, tmp_path, sizes=[], vvgpu=[[0, 1]])
    keys, slots = (np.fromfile(tmp_path / "m0_sparse_0.model" / name, "<i8") for name in ("key", "slot_id"))
    first, second, third = (set(TABLE[name].to_pylist()) for name in ("c0", "c1", "c2"))
    assert sorted(keys[slots != 1]) == sorted(first | third)
    assert sorted(keys[slots == 1]) == sorted(second)
    assert list(slots % 2) == sorted(slots % 2)


def test_a_model_of_raw_ids_needs_no_sizes(rows, tmp_path):
    rewrite_column(rows / "part_0.parquet", "c1", lambda ids: [value * 99_991 - 2**31 for value in ids])
    (rows / "schema.pbtxt").unlink()
    auc = trained_by_a_script(rows, tmp_path / "bare", sizes=[], vvgpu=[[0, 1]])
    assert evaluate(model_dir=tmp_path / "bare", data=rows)["auc"] == pytest.approx(auc)


def test_sizes_come_from_the_flag_and_wrong_ones_are_refused(rows, tmp_path):
    auc = trained_by_a_script(rows, tmp_path / "bare", sizes=[1000, 2000, 3000])
    assert evaluate(model_dir=tmp_path / "bare", data=rows, slot_size_array="1000 2000 3000")[
        "auc"
    ] == pytest.approx(auc)
    with pytest.raises(DataError, match="--slot_size_array that the model was trained with"):
        evaluate(model_dir=tmp_path / "bare", data=rows)


def test_slightly_wrong_sizes_dont_pass_for_no_offsets(rows, tmp_path):
    trained_by_a_script(rows, tmp_path / "bare")
    with pytest.raises(DataError, match="don't fit the slot sizes"):
        evaluate(model_dir=tmp_path / "bare", data=rows, slot_size_array=[10, 900, 3])


@pytest.mark.parametrize("offsets", [True, False])
def test_the_data_decides_when_the_keys_allow_both_readings(offsets, tmp_path):
    """Without offsets, the last column's ids reach into every slot's range."""
    sizes = [3, 7, 500]
    schema = make_schema(sizes)
    table = random_table(make_schema([3, 7, 400]), ROWS)
    rows = make_dataset(tmp_path / "data", table, schema).source
    auc = trained_by_a_script(rows, tmp_path / "bare", DISTRIBUTED, sizes=sizes if offsets else [])
    result = evaluate(model_dir=tmp_path / "bare", data=rows)
    assert (result["auc"], result["slot_offsets"]) == (pytest.approx(auc), offsets)


def test_offsets_for_only_some_slots_are_refused(tmp_path):
    table = TABLE.set_column(1, "c1", [np.arange(ROWS) % 50])
    rows = make_dataset(tmp_path / "data", table, SCHEMA).source
    trained_by_a_script(rows, tmp_path / "bare", sizes=SIZES[:2])
    with pytest.raises(ModelError, match="offsets for only some slots"):
        evaluate(model_dir=tmp_path / "bare", data=rows)


def test_hugectrs_files_are_not_overwritten_by_their_continuation(rows, tmp_path):
    trained_by_a_script(rows, tmp_path / "bare")
    folders = {"train_data": rows, "valid_data": rows, "init_from": tmp_path / "bare"}
    with pytest.raises(SettingsError, match="would overwrite"):
        train(**folders, model_dir=tmp_path / "bare")
    with pytest.raises(GraphError, match="aborts on selected slots"):
        train(**folders, engine="hugectr", dry_run=True)


def test_the_share_of_keys_found_and_a_lost_projection_dim(tmp_path):
    declared, schema = declared_case("dcnv2", 0)
    seen, table, network = (
        random_table(schema, 4),
        random_table(schema, 90, seed=1),
        make_network(declared, True),
    )
    network.train(as_batch(seen, declared.schema), 0.1)
    folder = save_network(network, declared.schema, tmp_path / "bare")
    expected = roc_auc_score(table["label"], Oracle(folder).run(table, declared.schema)[0])
    graph = json.loads((folder / "m.json").read_text())
    assert [layer["mc_param"].pop("projection_dim") for layer in graph["layers"] if "mc_param" in layer] == [
        3
    ]
    (folder / "m.json").unlink()
    (folder / "network.json").write_text(json.dumps(graph))

    result = evaluate(model_dir=folder, data=make_dataset(tmp_path / "data", table, schema).source)
    found = np.mean([np.isin(table[name], seen[name]) for name in ("c0", "c1", "c2")])
    assert (result["auc"], result["keys_found"]) == pytest.approx((expected, found))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "m_dense_0.model",
            lambda content: content[:-4],
            "m_dense_0.model has 88 bytes, but the model needs 92",
        ),
        ("m0_sparse_0.model/emb_vector", lambda content: content + b"0000", "emb_vector has"),
        ("m0_sparse_0.model/key", lambda content: content[:-3], "key has .* a multiple of 8"),
        (
            "m0_sparse_0.model/slot_id",
            lambda content: b"\x09" + content[1:],
            "names a slot that the graph lacks",
        ),
        ("m.json", lambda content: content.replace(b"Concat", b"Gather"), "m.json: the layer type Gather"),
        ("m.json", lambda content: content[:99], "m.json is damaged"),
    ],
)
def test_a_damaged_file_is_named(name, damage, message, rows, tmp_path):
    trained_by_a_script(rows, tmp_path / "bare")
    (tmp_path / "bare" / name).write_bytes(damage((tmp_path / "bare" / name).read_bytes()))
    with pytest.raises(ModelError, match=message):
        evaluate(model_dir=tmp_path / "bare", data=rows)


def test_data_with_other_columns_is_refused(rows, data, tmp_path):
    trained_by_a_script(rows, tmp_path / "bare")
    with pytest.raises(
        DataError, match="takes 1 label, 2 continuous and 3 categorical columns, but .* 13 continuous"
    ):
        evaluate(model_dir=tmp_path / "bare", data=data / "valid")


@pytest.mark.parametrize("name", ["two tables", "normalised", "experts"])
@pytest.mark.slow
def test_init_from_continues_our_own_models(name, tmp_path):
    function, schema = CASES[name]
    rows = make_dataset(tmp_path / "data", random_table(schema, ROWS), schema).source
    folders = {
        "train_data": rows,
        "valid_data": rows,
        "model_dir": tmp_path / "model",
        "max_iter": 30,
        "lr": 0.01,
    }
    first = train(**folders, model=function, rate=0)
    assert train(**folders, init_from=tmp_path / "model")["logloss"] < first["logloss"]
    assert train(**folders, init_from=tmp_path / "model", model=function, rate=0.1)["auc"] > first["auc"]
    with pytest.raises(SettingsError, match="other weights or columns"):
        train(**folders, init_from=tmp_path / "model", model=lambda x: {x.labels[0]: linear(x.dense, 1)})
