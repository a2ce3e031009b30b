"""Embedding collections, and their dumps."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

from ctrforge.compat import api as hugectr
from tests.ctrforge.compat.pieces import EVALUATE, SGD, finished, norm_bytes, saved_table, started, write_norm
from tests.support.scripts import DISTRIBUTED

INPUTS = {"user": [1], "history": [3], "item": [2]}
ROWS = [(1, [0.5, 1], [[2], [0, 4], [4, 1]]), (0, [-1, 2], [[9], [], [3]])]
ITEMS = np.arange(10, dtype=np.float32).reshape(5, 2) / 10
USERS = {2: [0.1, 0.2, 0.3], 9: [-0.4, 0.5, -0.6]}
LOOKUPS = [
    ("items", "history", "concat", 6),
    ("users", "user", "sum", 3),
    ("items", "history", "average", 2),
    ("items", "item", "sum", 2),
]
JOINED = [
    [*ITEMS[0], *ITEMS[4], 0, 0, *USERS[2], *(ITEMS[0] + ITEMS[4]) / 2, *ITEMS[4] + ITEMS[1]],
    [0] * 6 + [*USERS[9], 0, 0, *ITEMS[3]],
]
SHARDING = [["items", "users"], ["items"]], [("mp", ["items"]), ("mp", ["users"])]


@pytest.fixture(autouse=True)
def data(in_empty_folder):
    write_norm(norm_bytes(ROWS, False))


def head(kind, number):
    return struct.pack("<2i120x", kind, number)


def write_dump(folder="given", items=ITEMS):
    folder = Path(folder, "embedding_collection_0")
    folder.mkdir(parents=True)
    (folder / "meta_data").write_bytes(
        struct.pack("<5i2i2Q2i", 2, 1, 0, 0, 0, 0, 1, len(items), 2, items.shape[1], 3)
    )
    (folder / "key0").write_bytes(head(1, 0) + struct.pack(f"<{len(items)}q", *reversed(range(len(items)))))
    (folder / "weight0").write_bytes(head(2, 0) + items[::-1].tobytes())
    (folder / "key1").write_bytes(head(1, 1) + struct.pack("<2q", 2, 9))
    (folder / "weight1").write_bytes(head(2, 1) + struct.pack("<6f", *USERS[2], *USERS[9]))
    return folder


def read_dump(number, width, folder="dump"):
    keys, weights = (
        Path(folder, "embedding_collection_0", f"{n}{number}").read_bytes() for n in ("key", "weight")
    )
    assert (keys[:128], weights[:128]) == (head(1, number), head(2, number))
    rows = np.frombuffer(weights[128:], "<f4").reshape(-1, width)
    return dict(zip(np.frombuffer(keys[128:], "<u4").tolist(), rows, strict=True))


def collection_model(as_lists=False, size=5, sharding=SHARDING, own=None, lookups=LOOKUPS, **settings):
    model = started("Norm", INPUTS, vvgpu=[[0, 1]], **settings)
    tables = {
        "items": hugectr.EmbeddingTableConfig("items", size, 2, own),
        "users": hugectr.EmbeddingTableConfig("users", -1, 3),
    }
    config = hugectr.EmbeddingCollectionConfig()
    names, bottoms, combiners, widths = map(list, zip(*lookups, strict=True))
    if as_lists:
        config.embedding_lookup([tables[name] for name in names], bottoms, "all", combiners)
    else:
        for number, (name, bottom, combiner, _) in enumerate(lookups):
            config.embedding_lookup(tables[name], bottom, f"top{number}", combiner)
    config.shard(*sharding)
    model.add(config)
    return finished(model, {"all": sum(widths)} if as_lists else {f"top{n}": w for n, w in enumerate(widths)})


@pytest.mark.parametrize("as_lists", [False, True])
def test_lookups_share_a_table_whatever_their_combiners(as_lists):
    write_dump()
    model = collection_model(as_lists)
    model.embedding_load("given")
    model.eval()
    np.testing.assert_allclose(model.check_out_tensor("joined", EVALUATE)[:, :13], JOINED, atol=1e-6)
    name, shape = ("all", (2, 13)) if as_lists else ("top0", (2, 1, 6))
    assert model.check_out_tensor(name, EVALUATE).shape == shape


def first_ftrl_step(w, g, rate=0.1):
    z = g - w * (np.sqrt(g * g + 2.0**-23) - 2**-11.5) / rate
    return -np.sign(z) * np.maximum(abs(z) - 0.01, 0) / ((np.sqrt(g * g + 2.0**-23) + 0.5) / rate + 0.3)


@pytest.mark.parametrize("is_own", [False, True])
def test_a_shared_row_gets_the_sum_of_its_lookups_gradients_and_only_the_batchs_rows_move(is_own):
    ftrl = hugectr.CreateOptimizer(hugectr.Optimizer_t.Ftrl, beta=0.5, lambda1=0.01, lambda2=0.3)
    model = collection_model(own=ftrl) if is_own else collection_model(optimizer=ftrl)
    write_dump()
    model.embedding_load("given")
    dense = np.linspace(-1, 1, 16, dtype=np.float32)
    dense.tofile("dense")
    model.load_dense_weights("dense")
    model.train()
    model.embedding_dump("dump")
    model.save_params_to_files("m")

    x = np.hstack([JOINED, [ROWS[0][1], ROWS[1][1]], np.ones((2, 1))])
    errors = (1 / (1 + np.exp(-x @ dense)) - [1, 0]) / 2
    first, second = errors[:, None] * dense
    gradients = {
        0: first[0:2] + first[9:11] / 2,
        1: first[11:13],
        3: second[11:13],
        4: first[2:4] + first[9:11] / 2 + first[11:13],
    }
    items = read_dump(0, 2)
    for key, gradient in gradients.items():
        np.testing.assert_allclose(items[key], first_ftrl_step(ITEMS[key], gradient), atol=1e-6)
    assert items[2].tolist() == ITEMS[2].tolist()
    step = (lambda w, g: w - 0.1 * g) if is_own else first_ftrl_step
    np.testing.assert_allclose(read_dump(1, 3)[9], step(np.array(USERS[9]), second[6:9]), atol=1e-6)
    np.testing.assert_allclose(np.fromfile("m_dense_0.model", "<f4"), step(dense, errors @ x), atol=1e-6)


def test_a_dump_lists_every_row_of_a_sized_table_shard_by_shard_as_evaluation_sees_it():
    model = collection_model(size=400)
    model.embedding_dump("dump")
    items = read_dump(0, 2)
    assert list(items) == [*range(0, 400, 2), *range(1, 400, 2)]
    assert 0.049 < np.abs(list(items.values())).max() <= 400**-0.5
    model.eval()
    assert model.check_out_tensor("top3", EVALUATE)[1, 0].tolist() == items[3].tolist()

    model.train()
    model.embedding_dump("dump")
    meta = Path("dump/embedding_collection_0/meta_data")
    assert meta.read_bytes() == struct.pack("<5i2i2Q2i", 2, 0, 0, 0, 0, 0, 1, 400, 2, 2, 3)
    other = collection_model(
        size=400, seed=2, sharding=([["items", "users"]] * 2, [("dp", ["items"]), ("mp", [("users", 3)])])
    )
    other.embedding_load("dump")
    other.embedding_dump("again")
    assert list(read_dump(0, 2, "again")) == list(range(400))
    for number, width in enumerate([2, 3]):
        np.testing.assert_equal(read_dump(number, width, "again"), read_dump(number, width))


def test_named_tables_are_dumped_and_loaded_under_their_own_numbers():
    model = collection_model()
    write_dump()
    model.embedding_load("given", ["users"])
    Path("dump").mkdir()
    Path("dump/notes").write_text("kept")
    model.embedding_dump("dump", ["users"])
    assert {path.name for path in Path("dump").rglob("*") if path.is_file()} == {
        "notes",
        "meta_data",
        "key1",
        "weight1",
    }
    np.testing.assert_allclose(read_dump(1, 3)[9], USERS[9])
    with pytest.raises(RuntimeError, match="lacks table number 0, which is 'items'"):
        model.embedding_load("dump")
    with pytest.raises(RuntimeError, match=r"names among \['items', 'users'\]"):
        model.embedding_dump("dump", ["films"])


@pytest.mark.parametrize(
    ("items", "file", "change", "message"),
    [
        (ITEMS, "weight1", lambda content: content[:-4], "weight1 has 148 bytes, but the model needs 152"),
        (ITEMS, "key1", lambda content: b"\7" + content[1:], "key1 is damaged"),
        (ITEMS, "meta_data", lambda content: content[:5], "meta_data is damaged"),
        (ITEMS[:, :1], "key0", bytes, "vectors of 1 values for the table 'items', whose ev_size is 2"),
        (np.vstack([ITEMS, ITEMS]), "key0", bytes, "keys from 0 to 9 for the table 'items'"),
    ],
)
def test_a_bad_dump_loads_nothing(items, file, change, message):
    path = write_dump(items=items) / file
    path.write_bytes(change(path.read_bytes()))
    model = collection_model()
    with pytest.raises(RuntimeError, match=message):
        model.embedding_load("given")
    assert not any(map(len, model._compiled.state.tables))


def test_snapshots_and_the_json_leave_collections_out():
    model = collection_model()
    model.train()
    model.save_params_to_files("saved/m")
    model.graph_to_json("m.json")
    assert {path.name for path in Path("saved").iterdir()} == {"m_dense_0.model", "m_opt_dense_0.model"}
    data, *layers = json.loads(Path("m.json").read_text())["layers"]
    assert [source["top"] for source in data["sparse"]] == list(INPUTS)
    assert [entry["bottom"] for entry in layers[:4]] == ["top0", "top1", "top2", "top3"]


def test_one_growing_table_makes_its_whole_pair_grow():
    model = collection_model(size=2, sharding=(SHARDING[0], [("mp", ["items", "users"])]))
    model.train()
    model.embedding_dump("dump")
    assert list(read_dump(0, 2)) == [0, 4, 1, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 4}, "'history' has the key 4, but its table takes keys from 0 to 3"),
        ({"size": 0}, "max_vocabulary_size of table 'items'"),
        ({"sharding": ([["items"]], SHARDING[1])}, "'users' is on no GPU"),
        ({"sharding": ([["items", "films"]], SHARDING[1])}, "shard names the table 'films'"),
        ({"lookups": [*LOOKUPS, ("items", "item", "mean", 2)]}, "no combiner 'mean'"),
        ({"lookups": [*LOOKUPS, ("items", "film", "sum", 2)]}, "reads 'film', but the sparse inputs are"),
        ({"lookups": LOOKUPS[:3]}, "no embedding reads the sparse input 'item'"),
    ],
)
def test_mistakes_in_a_collection_are_named(settings, message):
    with pytest.raises(RuntimeError, match=message):
        collection_model(**settings).train()


def test_concat_refuses_more_keys_than_it_has_room_for():
    write_norm(norm_bytes([(1, [0, 0], [[1], [1, 2, 3, 4], [1]])], False))
    with pytest.raises(RuntimeError, match="4 keys for 'history', whose nnz_per_slot is 3"):
        collection_model().train()


def test_what_hugectr_would_refuse_gets_a_warning(capsys):
    collection_model(own=SGD, optimizer=hugectr.CreateOptimizer())
    assert "warning" not in capsys.readouterr().err
    collection_model(optimizer=hugectr.CreateOptimizer(), use_embedding_collection=False)
    warnings = capsys.readouterr().err
    assert "refuses Adam for a collection's table that has a size" in warnings
    assert "needs use_embedding_collection=True" in warnings


def test_each_collection_has_its_own_folder_and_a_sparse_embedding_may_come_between_them():
    model = started("Norm", INPUTS)
    for name, size in [("user", 10), ("history", None), ("item", 5)]:
        if size is None:
            model.add(hugectr.SparseEmbedding(DISTRIBUTED, 1, 2, "sum", f"of_{name}", name))
            continue
        config = hugectr.EmbeddingCollectionConfig()
        config.embedding_lookup([hugectr.EmbeddingTableConfig(name, size, 2)], [name], f"of_{name}", ["sum"])
        config.shard([[name]], [("mp", [name])])
        model.add(config)
    finished(model, {f"of_{name}": 2 for name in INPUTS}).train()
    model.embedding_dump("dump")
    model.save_params_to_files("m")
    assert list(saved_table("m0_sparse_0.model")) == [0, 4]
    sizes = [Path(f"dump/embedding_collection_{number}/key0").stat().st_size for number in (0, 1)]
    assert sizes == [128 + 4 * 10, 128 + 4 * 5]
