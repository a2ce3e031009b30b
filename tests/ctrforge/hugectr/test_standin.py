"""The stand-in for HugeCTR itself: its independence, gradients, files and refusals."""

# ruff: noqa: F811 (the `install` fixture is imported)
import ast
import functools
import importlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from tests.standins import FOLDER, LATEST, TARGET, environment, install  # noqa: F401

ROWS = 8


def write_data(folder, ids=(range(ROWS),), key_type=np.int64, stated_rows=None, **options):
    """A file list with a file for each range of `ids`. Both key columns hold the id."""
    folder.mkdir()
    stats = []
    for number, keys in enumerate(ids):
        keys, random = np.array(keys, key_type), np.random.default_rng(number)
        floats = {name: random.standard_normal(len(keys), np.float32) for name in ("d0", "d1")}
        table = pa.table({"c0": keys, "c1": keys, **floats, "y": (keys % 3 == 0).astype(np.float32)})
        pq.write_table(table, folder / f"{number}.parquet", **{"data_page_version": "1.0", **options})
        stats.append({"file_name": f"{number}.parquet", "num_rows": stated_rows or len(keys)})
    columns = [{"col_name": name, "index": index} for index, name in enumerate(table.column_names)]
    metadata = {"file_stats": stats, "cats": columns[:2], "conts": columns[2:4], "labels": columns[4:]}
    (folder / "_metadata.json").write_text(json.dumps(metadata))
    (folder / "list").write_text("\n".join([str(len(ids)), *(str(folder / s["file_name"]) for s in stats)]))
    return str(folder / "list")


def layer(kind, bottoms, tops, **arguments):
    return kind, bottoms.split(), tops.split(), arguments


PLAIN = [layer("Reshape", "vectors", "flat", leading_dim=4), layer("Concat", "flat dense", "last")]
INTERACTION = [layer("Interaction", "dense vectors", "last")]
EVERY_LAYER = [
    layer("InnerProduct", "dense", "bottom", num_output=2),
    layer("LayerNorm", "bottom", "normed", eps=0.5),
    layer("Interaction", "normed vectors", "pairs"),
    layer("Reshape", "vectors", "flat", leading_dim=4),
    layer("WeightMultiply", "flat", "scaled", weight_dims=[4, 3]),
    layer("FmOrder2", "scaled", "fm", out_dim=6),
    layer("Sub", "pairs fm", "difference"),
    layer("BatchNorm", "difference", "batch", eps=0.1),
    layer("MultiCross", "batch", "cross", num_layers=2),
    layer("MultiCross", "cross", "cross2", num_layers=2, projection_dim=3),
    layer("ELU", "cross2", "elu", elu_alpha=0.5),
    layer("MLP", "elu", "mlp", num_outputs=[7, 6], num_output=6),
    layer("Softmax", "mlp", "softmax"),
    layer("Sigmoid", "cross", "sigmoid"),
    layer("ElementwiseMultiply", "softmax sigmoid", "product"),
    layer("ReLU", "batch", "relu"),
    layer("Add", "product relu cross2", "sum"),
    layer("Slice", "sum", "left right", ranges=[(0, 4), (2, 6)]),
    layer("ReduceSum", "left", "total"),
    layer("ReduceMean", "right", "mean"),
    layer("Concat", "total mean", "last"),
]


def build(source, layers=PLAIN, gpus=1, solver=(), reader=(), optimizer=(), embedding=(), loss=()):
    """A compiled model that ends in a linear layer on the tensor "last". Enum members are given by name."""
    h = importlib.import_module("hugectr")
    enums = {"optimizer_type": h.Optimizer_t, "update_type": h.Update_t, "regularizer_type": h.Regularizer_t}

    def merged(usual, given):
        return {k: enums[k][v] if k in enums else v for k, v in {**usual, **dict(given)}.items()}

    sizes = {"batchsize": ROWS, "batchsize_eval": ROWS, "max_eval_batches": 1, "vvgpu": [list(range(gpus))]}
    parquet = {"data_reader_type": h.DataReaderType_t.Parquet, "check_type": h.Check_t.Non}
    model = h.Model(
        h.CreateSolver(**merged({**sizes, "seed": 1, "i64_input_key": True}, solver)),
        h.DataReaderParams(
            source=[source], eval_source=source, **merged({**parquet, "slot_size_array": [10**6] * 2}, reader)
        ),
        h.CreateOptimizer(**merged({}, optimizer)),
    )
    model.add(h.Input(1, "label", 2, "dense", [h.DataReaderSparseParam("keys", 1, True, 2)]))
    table = {
        "workspace_size_per_gpu_in_mb": 1,
        "embedding_vec_size": 2,
        "combiner": "sum",
        "bottom_name": "keys",
    }
    model.add(
        h.SparseEmbedding(
            h.Embedding_t.LocalizedSlotSparseEmbeddingHash,
            sparse_embedding_name="vectors",
            **merged(table, embedding),
        )
    )
    head = [
        layer("InnerProduct", "last", "logit"),
        layer("BinaryCrossEntropyLoss", "logit label", "loss", **dict(loss)),
    ]
    for kind, bottoms, tops, arguments in [*layers, *head]:
        model.add(h.DenseLayer(h.Layer_t[kind], bottoms, tops, **merged({}, arguments)))
    model.compile()
    return model


def saved(model, prefix, name="_dense_0.model", dtype=np.float32):
    model.save_params_to_files(str(prefix))
    return np.fromfile(f"{prefix}{name}", dtype)


def session(prefix, name="m"):
    inference = importlib.import_module("hugectr.inference")
    files = f"{prefix}_dense_0.model", [f"{prefix}0_sparse_0.model"]
    params = inference.InferenceParams(name, 5, 1.0, *files, 0, False, 1.0, True)
    return inference.CreateInferenceSession(f"{prefix}.json", params)


@pytest.fixture
def source(tmp_path):
    return write_data(tmp_path / "data")


def test_it_imports_only_the_standard_library_numpy_and_pyarrow():
    imported = set()
    for file in (FOLDER / "hugectr").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                imported.add("." * node.level + (node.module or ""))
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"numpy", "pyarrow"}


@pytest.mark.parametrize("release", [TARGET, LATEST])
@pytest.mark.parametrize(
    "mistake",
    [
        lambda h: h.CreateSolver(batch_size=1),
        lambda h: h.CreateSolver(vvgpu=[0]),
        lambda h: h.CreateSolver(seed=-1),
        lambda h: h.CreateOptimizer(optimizer_type=h.Update_t.Local),
        lambda h: h.DenseLayer(h.Layer_t.ReLU, ["a"]),
        lambda h: h.Layer_t.Relu,
        lambda h: h.CreateModel,
    ],
)
def test_a_wrong_call_fails_the_check(release, mistake, install):
    calls = install(release)
    with pytest.raises((calls.WrongCall, AttributeError)):
        mistake(sys.modules["hugectr"])
    assert hasattr(sys.modules["hugectr"], "inference") == (release == TARGET)


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.slow
def test_gradients_match_finite_differences(gpus, install, source, tmp_path):
    install()
    random, sgd = np.random.default_rng(0), {"optimizer_type": "SGD"}
    files = tmp_path / "m_dense_0.model", tmp_path / "m0_sparse_0.model/emb_vector"

    def model_with(vectors, lr):
        model = build(source, EVERY_LAYER, gpus, {"lr": lr}, optimizer=sgd)
        vectors.astype(np.float32).tofile(files[1])
        model.load_sparse_weights([str(files[1].parent)])
        return model

    def loss(model, weights):
        weights.astype(np.float32).tofile(files[0])
        model.load_dense_weights(str(files[0]))
        model.train()
        return model.get_current_loss()

    def slopes(function, point, directions):
        return [(function(point + 5e-4 * way) - function(point - 5e-4 * way)) / 1e-3 for way in directions]

    first = build(source, EVERY_LAYER, gpus, optimizer=sgd)
    first.train()
    first.save_params_to_files(str(tmp_path / "m"))
    weights, vectors = (random.uniform(-0.7, 0.7, file.stat().st_size // 4) for file in files)
    # One step of SGD at a rate of 1 subtracts the gradient.
    loss(model := model_with(vectors, 1.0), weights)
    model.save_params_to_files(str(tmp_path / "m"))
    by_weight, by_vector = weights - np.fromfile(files[0], "f4"), vectors - np.fromfile(files[1], "f4")

    expected = slopes(functools.partial(loss, model_with(vectors, 0.0)), weights, np.eye(len(weights)))
    assert np.median(np.abs(expected)) > 1e-3
    np.testing.assert_allclose(by_weight, expected, atol=2e-4, rtol=1e-2)
    directions = random.uniform(-1, 1, (4, len(vectors)))
    expected = slopes(lambda moved: loss(model_with(moved, 0.0), weights), vectors, directions)
    assert np.abs(expected).min() > 1e-3
    np.testing.assert_allclose(directions @ by_vector, expected, atol=2e-4, rtol=1e-2)


def test_each_gpu_adds_the_regularizer_for_its_own_share(install, source, tmp_path):
    install()
    weights = []
    for strength in (0.0, 0.5):
        loss = {"use_regularizer": True, "regularizer_type": "L2", "lambda": strength}
        solver = {"lr": 1.0, "use_cuda_graph": False}
        model = build(source, gpus=4, solver=solver, optimizer={"optimizer_type": "SGD"}, loss=loss)
        start = saved(model, tmp_path / "m")
        model.train()
        weights.append(saved(model, tmp_path / "m"))
    np.testing.assert_allclose(weights[0] - weights[1], 4 * 0.5 / (ROWS / 4) * start, atol=1e-6)


@pytest.mark.parametrize("release", [TARGET, LATEST])
def test_the_files_have_hugectrs_layout(release, install, source, tmp_path):
    install(release)
    model, prefix = build(source, gpus=2), tmp_path / "m"
    model.train()
    states = saved(model, prefix, "_opt_dense_0.model")
    assert (len(saved(model, prefix)), len(states), states[7:64].any()) == (7, 64 + 7, False)
    np.testing.assert_allclose(states[64:] / 0.001, (states[:7] / 0.1) ** 2, rtol=1e-4)
    keys = saved(model, prefix, "0_sparse_0.model/key", np.int64)
    assert keys.tolist() == [*range(ROWS), *range(10**6, 10**6 + ROWS)]
    assert saved(model, prefix, "0_sparse_0.model/slot_id", np.int64).tolist() == [0] * ROWS + [1] * ROWS
    by_row = saved(model, prefix, "0_opt_sparse_0.model").reshape(2, 2, 2**20 // 24, 2)
    assert (by_row[:, :, :ROWS].all(), by_row[:, :, ROWS:].any()) == (True, False)

    # An untrained model has no keys, and its save leaves the old ones in the folder.
    assert saved(build(source), prefix, "0_sparse_0.model/key", np.int64).tolist() == keys.tolist()


def test_a_failed_load_is_only_logged_but_a_missing_file_aborts(install, source, tmp_path, capsys):
    calls = install(faults="save_params_to_files:1:short=emb_vector")
    model = build(source)
    model.train()
    model.save_params_to_files(str(tmp_path / "m"))
    build(source).load_sparse_weights([str(tmp_path / "m0_sparse_0.model")])
    assert "file size is not correct" in capsys.readouterr().err
    with pytest.raises(calls.Aborted, match="File not open"):
        model.load_dense_weights(str(tmp_path / "missing"))


def test_the_graph_file_has_automatic_slices_and_no_projection(install, source, tmp_path):
    install()
    build(source, EVERY_LAYER).graph_to_json(str(tmp_path / "m.json"))
    layers = json.loads((tmp_path / "m.json").read_text())["layers"]
    tops = ["vectors_slice0", "vectors_slice1"]
    assert layers[4] == {"type": "Slice", "bottom": "vectors", "top": tops, "ranges": [[0, 2], [0, 2]]}
    assert [entry["mc_param"] for entry in layers if "mc_param" in entry] == [{"num_layers": 2}] * 2


@pytest.mark.parametrize(
    ("in_sequence", "expected"), [(True, [*range(10), *range(20, 26)]), (False, [*range(8), *range(20, 26)])]
)
def test_workers_share_one_stream_or_go_round_their_own_files(in_sequence, expected, install, tmp_path):
    install()
    source = write_data(tmp_path / "data", [range(10), range(20, 26)], row_group_size=3)
    model = build(source, gpus=2, reader={"read_file_sequentially": in_sequence})
    model.fit(max_iter=2)
    keys = saved(model, tmp_path / "m", "0_sparse_0.model/key", np.int64)
    assert keys[keys < 10**6].tolist() == expected


def test_the_session_wraps_round_and_checks_its_name(install, source, tmp_path):
    calls = install()
    h, model = sys.modules["hugectr"], build(source)
    model.fit(max_iter=3)
    model.eval()
    model.save_params_to_files(str(tmp_path / "m"))
    model.graph_to_json(str(tmp_path / "m.json"))
    arguments = 2, source, h.DataReaderType_t.Parquet, h.Check_t.Non, [10**6] * 2
    scores, labels = session(tmp_path / "m").predict(*arguments), np.arange(10) % ROWS % 3 == 0
    assert scores[ROWS:].tolist() == scores[:2].tolist()
    assert session(tmp_path / "m").evaluate(*arguments) == pytest.approx(roc_auc_score(labels, scores))
    assert model.get_eval_metrics() == [("AUC", pytest.approx(roc_auc_score(labels[:ROWS], scores[:ROWS])))]
    with pytest.raises(calls.Aborted, match="'model_name' is invalid"):
        session(tmp_path / "m", "deepfm.v2")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gpus": 3}, "batch_size%total_gpu_count"),
        ({"gpus": 2, "solver": {"batchsize_eval": 7}}, "batchsize_ % total_gpu_count"),
        ({"gpus": 8}, "Invalid device id: 4"),
        ({"solver": {"vvgpu": [[0], [0]]}}, "MPI total rank"),
        ({"solver": {"decay_power": 0.5}}, "decay_power"),
        ({"embedding": {"embedding_vec_size": 1025}}, "more than 1024"),
        ({"layers": [layer("Add", "dense " * 6, "last")]}, "5-way"),
        ({"layers": [layer("ReLU", "dense", "vectors")]}, "already exists"),
        ({"layers": [layer("ReLU", "nothing", "last")]}, "does not exists"),
        ({"layers": [layer("Add", "dense vectors", "last")]}, "same dims"),
        ({"layers": [layer("Slice", "dense", "last", ranges=[(0, 3)])]}, "bigger than the input"),
        ({"layers": [layer("FmOrder2", "dense", "last", out_dim=3)]}, "out_shape"),
        ({"layers": [layer("Reshape", "vectors", "last", leading_dim=2)]}, "should have the same shape"),
    ],
)
def test_what_hugectr_raises_on_raises(change, message, install, source):
    install()
    with pytest.raises(RuntimeError, match=message):
        build(source, **change)


@pytest.mark.parametrize(
    ("data", "change", "message"),
    [
        ({}, {"loss": {"use_regularizer": True}}, "stream is capturing"),
        ({}, {"embedding": {"slot_size_array": [7, 8]}}, "vocabulary size 16 exceeds"),
        (
            {},
            {"optimizer": {"optimizer_type": "AdaGrad", "update_type": "LazyGlobal"}},
            "only implemented for Adam",
        ),
        ({"ids": [range(2**14)]}, {"layers": INTERACTION, "solver": {"batchsize": 2**16}}, "gridDim.z"),
        ({"stated_rows": 9}, {}, "number of rows mismatch"),
        ({"key_type": np.int32}, {}, "key type error.*would hang"),
        ({"compression": "lz4"}, {}, "Unsupported compression"),
        ({"use_dictionary": False, "column_encoding": {"c0": "DELTA_BINARY_PACKED"}}, {}, "page encoding"),
        # Recent releases of pyarrow store a V2 page as it is when compression would not shrink it.
        ({"data_page_version": "2.0"}, {}, "Error during decompression"),
    ],
)
def test_what_hugectr_aborts_on_aborts(data, change, message, install, tmp_path):
    calls = install()
    with pytest.raises(calls.Aborted, match=message):
        build(write_data(tmp_path / "data", **data), **change).fit(max_iter=2)


@pytest.mark.parametrize(
    "options", [{"compression": "zstd"}, {"compression": "none", "data_page_version": "2.0"}]
)
def test_cudf_reads_other_codecs_and_uncompressed_v2_pages(options, install, tmp_path):
    install()
    model = build(write_data(tmp_path / "data", **options))
    model.train()
    assert 0 < model.get_current_loss() < 5


@pytest.mark.parametrize("optimizer", [{"beta1": 0.0}, {"beta2": 0.0}, {"optimizer_type": "MomentumSGD"}])
def test_a_decay_rate_of_zero_gives_nan_under_global_updates_only(optimizer, install, source):
    install()
    build(source, optimizer={**optimizer, "update_type": "Local"}).fit(max_iter=2, display=1)
    with pytest.raises(RuntimeError, match="Loss cannot converge"):
        build(source, optimizer=optimizer).fit(max_iter=2, display=1)


def test_a_fault_is_planted_in_the_chosen_occurrences(install, source, tmp_path):
    install(faults="train:2-2:raise,graph_to_json:2:skip")
    model = build(source)
    model.train()
    with pytest.raises(RuntimeError, match="planted in train"):
        model.train()
    model.train()
    for name in "abc":
        model.graph_to_json(str(tmp_path / f"{name}.json"))
    assert [file.name for file in tmp_path.glob("*.json")] == ["a.json"]


def test_a_subprocess_finds_the_driver_and_really_aborts(source):
    script = """
import ctypes, sys, hugectr as h
from mpi4py import MPI
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
results = driver.cuInit(0), driver.cuDeviceGetCount(ctypes.byref(count))
print(*results, count.value, MPI.COMM_WORLD.size, flush=True)
reader = h.DataReaderParams(h.DataReaderType_t.Parquet, [sys.argv[1]], [], sys.argv[1], h.Check_t.Non)
model = h.Model(h.CreateSolver(), reader, h.CreateOptimizer())
del model
print("survived")
"""
    done = subprocess.run(
        [sys.executable, "-c", script, source],
        env=environment(gpus=3, faults="free:1:abort"),
        cwd=Path(source).parent,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout.splitlines()[0]) == (-signal.SIGABRT, "0 0 3 1")
    assert ("planted in free" in done.stderr, "survived" in done.stdout) == (True, False)
