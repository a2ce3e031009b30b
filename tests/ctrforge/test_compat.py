"""HugeCTR's Python API on the embedded engine, and `ctrforge run`."""

import importlib.util
import inspect
import json
import re
from enum import Enum
from functools import reduce

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ctrforge.compat import api as hugectr
from ctrforge.compat.arguments import REQUIRED
from ctrforge.compat.enums import ENUMS
from ctrforge.compat.limits import warn_once
from ctrforge.store.weights import dense_optimizer_count
from tests.standins import RELEASES
from tests.support.graphs import declared_case
from tests.support.helpers import (
    ROOT,
    make_dataset,
    make_network,
    make_schema,
    random_table,
    rewrite_column,
    save_network,
    weight_files,
)
from tests.support.oracle import Oracle
from tests.support.scripts import (
    DISTRIBUTED,
    LOCALIZED,
    PARQUET,
    SIZES,
    empty_model,
    layer,
    save,
    session,
    small_model,
)

SCHEMA, ROWS = make_schema(), 100
TABLE = random_table(SCHEMA, ROWS)
LABELS = TABLE["label"].to_numpy()
QUIET = {"display": 0, "eval_interval": 0, "snapshot": 0}


@pytest.fixture
def source(tmp_path):
    warn_once.cache_clear()
    return str(make_dataset(tmp_path / "data", TABLE, SCHEMA).source / "_file_list.txt")


def signatures(release, name):
    known = RELEASES[release]
    if name in known["functions"]:
        return known["functions"][name]["overloads"]
    return known["classes"].get(name, {}).get("constructors", [])


@pytest.mark.parametrize(
    "name",
    """CreateSolver CreateOptimizer DataReaderParams DataReaderSparseParam Input SparseEmbedding DenseLayer
    DenseLayerComputeConfig data.DataSourceParams inference.InferenceParams
    inference.VolatileDatabaseParams AsyncParam HybridEmbeddingParam EmbeddingTableConfig GroupDenseLayer
    tools.DataGeneratorParams""".split(),  # noqa: SIM905
)
def test_constructors_have_hugectrs_arguments_order_and_defaults(name):
    ours = reduce(getattr, name.split("."), hugectr)
    for signature in signatures("v23.08.00", f"hugectr.{name}"):
        (match,) = [
            s for s in ours.signatures if list(s) == [argument["name"] for argument in signature["args"]]
        ]
        for argument in signature["args"]:
            default = match[argument["name"]]
            if isinstance(default, Enum) and argument["name"] != "check_type":
                assert str(default) == argument["default"]
            elif "default_kind" not in argument and argument["name"] not in ("check_type", "keyset"):
                assert default == argument.get("default", REQUIRED)
    accepted = {*ours.tolerated, *(name for signature in ours.signatures for name in signature)}
    for release in RELEASES:
        assert {
            a["name"] for signature in signatures(release, f"hugectr.{name}") for a in signature["args"]
        } <= accepted


@pytest.mark.parametrize("release", ["v23.08.00", "v25.03.00"])
def test_methods_and_enums_are_hugectrs(release):
    known = RELEASES[release]
    for name, enum in ENUMS.items():
        assert set(known["enums"].get(f"hugectr.{name}", {}).get("members", ())) <= set(enum.__members__)
    for name in ("Model", "inference.InferenceSession", "inference.InferenceModel"):
        ours = reduce(getattr, name.split("."), hugectr)
        for method, overloads in known["classes"].get(f"hugectr.{name}", {}).get("methods", {}).items():
            for arguments in (overload["args"] for overload in overloads if hasattr(ours, method)):
                inspect.signature(getattr(ours, method)).bind(None, **{a["name"]: None for a in arguments})


def test_no_hugectr_package_is_installed():
    assert importlib.util.find_spec("hugectr") is None


def test_sessions_score_as_numpy_does_and_wrap_round(source, tmp_path):
    model = small_model(source)
    model.fit(max_iter=7, **QUIET)
    expected = Oracle(save(model, tmp_path)).run(TABLE, SCHEMA)[0][:, 0]
    rows = np.arange(120) % ROWS
    arguments = {"num_batches": 3, "source": source, **PARQUET, "slot_size_array": SIZES}
    np.testing.assert_allclose(session(tmp_path).predict(**arguments), expected[rows], atol=1e-6)
    assert session(tmp_path).evaluate(**arguments) == pytest.approx(
        roc_auc_score(LABELS[rows], expected[rows])
    )
    other = session(tmp_path, kind=hugectr.inference.InferenceModel)
    np.testing.assert_allclose(other.predict(**arguments), expected[rows, None], atol=1e-6)
    assert other.evaluate(**arguments) == session(tmp_path).evaluate(**arguments)


def test_predict_takes_rows_from_memory(tmp_path):
    declared, schema = declared_case("two tables", 0)
    table, network = random_table(schema, 5), make_network(declared, tuned=True)
    for position, count in enumerate([60, 53]):
        network.state.tables[position].find_or_add(np.arange(count) + 60 * position, np.zeros(count, int), 0)
    save_network(network, declared.schema, tmp_path)
    rows = table.to_pylist()
    bags = [
        [[[r["c0"]], [7 + k for k in r["c1"]], [57 + r["c2"]]], [[60 + r["c2"]], [63 + k for k in r["c1"]]]]
        for r in rows
    ]
    keys = [key for row in bags for group in row for bag in group for key in bag]
    pointers = [int(p) for n in (0, 1) for p in np.cumsum([0, *(len(bag) for row in bags for bag in row[n])])]
    dense = [row[name] for row in rows for name in schema.dense]
    expected = Oracle(tmp_path).run(table, declared.schema)[0][:, 0]
    np.testing.assert_allclose(
        session(tmp_path, tables=2).predict(dense, keys, pointers), expected, atol=1e-6
    )
    with pytest.raises(RuntimeError, match="row_ptrs"):
        session(tmp_path, tables=2).predict(dense, keys[:-1], pointers)


def test_evaluation_carries_on_from_where_it_stopped(source, tmp_path):
    kinds = {
        hugectr.MetricsType.HitRate: 0.8,
        hugectr.MetricsType.AverageLoss: 0.0,
        hugectr.MetricsType.AUC: 1.0,
    }
    model = small_model(source, metrics_spec=kinds, lr=0.3)
    model.fit(max_iter=30, **QUIET)
    scores = Oracle(save(model, tmp_path)).run(TABLE, SCHEMA)[0][:, 0]
    for rows in np.arange(160).reshape(2, 80) % ROWS:
        assert [model.eval(), model.eval()] == [True, True]
        names, values = zip(*model.get_eval_metrics(), strict=True)
        labels, chosen = LABELS[rows], scores[rows]
        assert names == ("AUC", "AverageLoss", "HitRate")
        expected = roc_auc_score(labels, chosen), log_loss(labels, chosen), labels[chosen > 0.8].mean()
        assert values == pytest.approx(expected, abs=1e-5)


def test_low_level_calls_equal_fit(source, tmp_path):
    schedule = {"warmup_steps": 3, "decay_start": 4, "decay_steps": 9}
    fitted, manual = small_model(source, **schedule), small_model(source, **schedule)
    fitted.fit(max_iter=5, **QUIET)
    fitted.fit(max_iter=4, **QUIET)
    manual.start_data_reading()
    for _ in range(9):
        manual.set_learning_rate(manual.get_learning_rate_scheduler().get_next())
        assert manual.train()
    assert manual.get_current_loss() == fitted.get_current_loss()
    assert weight_files(save(manual, tmp_path / "a")) == weight_files(save(fitted, tmp_path / "b"))


class Recorder(hugectr.TrainingCallback):
    def __init__(self):
        self.events = []

    def on_training_start(self):
        self.events.append("start")

    def on_training_end(self, current_iter):
        self.events.append(f"end {current_iter}")

    def on_eval_start(self, current_iter):
        self.events.append(f"eval {current_iter}")

    def on_eval_end(self, current_iter, eval_results):
        self.events.append(*eval_results)
        return current_iter == 5


def test_fit_logs_snapshots_and_calls_back_when_hugectr_does(source, tmp_path, capsys):
    recorder = Recorder()
    model = small_model(source, training_callbacks=[recorder])
    model.fit(max_iter=20, display=2, eval_interval=3, snapshot=2, snapshot_prefix=str(tmp_path / "s"))
    assert recorder.events == ["start", "eval 2", "AUC", "eval 5", "AUC", "end 5"]
    assert sorted(file.name for file in tmp_path.glob("s_dense*")) == ["s_dense_2.model", "s_dense_4.model"]
    pattern = r"^\[HCTR\]\[\d\d:\d\d:\d\d\.\d{3}\]\[INFO\]\[RK0\]\[main\]: "
    pattern += r"Iter: (\d+) Time\(2 iters\): \S+s Loss: \S+ lr:0.01$"
    assert re.findall(pattern, capsys.readouterr().out, re.MULTILINE) == ["2", "4", "6"]


def test_fit_stops_at_the_target_and_on_nan(source, capsys):
    small_model(source, metrics_spec={hugectr.MetricsType.AUC: 0.01}).fit(max_iter=50, eval_interval=4)
    assert "Hit target accuracy AUC 0.01000 at 3 " in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="Loss cannot converge"):
        small_model(source, lr=1e30).fit(max_iter=50, display=5)


@pytest.mark.parametrize(("drop", "iterations", "steps"), [(True, 9, 6), (False, 12, 9)])
def test_an_epoch_ends_with_an_empty_iteration_and_has_no_callbacks(source, drop, iterations, steps, capsys):
    recorder = Recorder()
    model = small_model(
        source, repeat_dataset=False, drop_incomplete_batch=drop, training_callbacks=[recorder]
    )
    model.fit(num_epochs=3, max_iter=1, eval_interval=2)
    out, err = capsys.readouterr()
    assert f"Finish 3 epochs {iterations} global iterations" in out
    assert (model._compiled.state.step, recorder.events) == (steps, [])
    assert "never calls training_callbacks" in err

    model.get_data_reader_train().set_source(source)
    model.get_data_reader_eval().set_source()
    assert [model.train() for _ in range(4)] == [True, True, not drop, False]
    assert [model.eval() for _ in range(4)] == [True, True, True, False]


@pytest.mark.parametrize("kind", [LOCALIZED, DISTRIBUTED], ids=lambda kind: kind.name)
@pytest.mark.parametrize("sizes", [SIZES, []], ids=["offsets", "none"])
def test_a_model_rebuilt_from_its_files_has_its_weights_and_optimizer_state(kind, sizes, source, tmp_path):
    settings = {"vvgpu": [[0, 1]], "sizes": sizes}
    first = small_model(source, kind, {"workspace_size_per_gpu_in_mb": 1}, **settings)
    first.fit(max_iter=6, **QUIET)
    folder = save(first, tmp_path / "a")
    assert (folder / "m0_opt_sparse_0.model").stat().st_size == 2 * 2 * (2**20 // 48) * 16

    second = empty_model(source, **settings)
    second.construct_from_json(str(folder / "m.json"), include_dense_network=True)
    second.compile()
    second.load_dense_weights(str(folder / "m_dense_0.model"))
    second.load_dense_optimizer_states(str(folder / "m_opt_dense_0.model"))
    second.load_sparse_weights({"vectors": str(folder / "m0_sparse_0.model")})
    second.load_sparse_optimizer_states([str(folder / "m0_opt_sparse_0.model")])
    assert weight_files(save(second, tmp_path / "b")) == weight_files(folder)
    assert np.fromfile(folder / "m0_opt_sparse_0.model", "<f4").any()
    for model in (first, second):
        model.eval()
    assert first.get_eval_metrics() == second.get_eval_metrics()


def test_adams_second_moment_is_dumped_on_a_256_byte_boundary_and_older_dumps_load(source, tmp_path):
    # The first release wrote this after six steps of `small_model`: 23 first moments, then 23 second ones.
    stored = ROOT / "tests/data/script-dumps/adam_without_gap.model"
    model = small_model(source)
    model.load_dense_optimizer_states(str(stored))
    dump = save(model, tmp_path / "a") / "m_opt_dense_0.model"
    first, second = stored.read_bytes()[:92], stored.read_bytes()[92:]
    assert dump.read_bytes() == first.ljust(256, b"\0") + second

    dump.write_bytes(first.ljust(256, b"\xff") + second)  # HugeCTR never clears the gap
    model = small_model(source)
    model.load_dense_optimizer_states(str(dump))
    assert model._compiled.state.dense[1:].numpy().tobytes() == first + second
    dump.write_bytes(first)
    with pytest.raises(RuntimeError, match="has 92 bytes, but the model needs 348"):
        model.load_dense_optimizer_states(str(dump))


@pytest.mark.parametrize(
    ("parameters", "states", "size"), [(477_744, 2, 3_822_016), (128, 2, 1024), (23, 1, 92), (23, 0, 0)]
)
def test_only_a_second_state_makes_a_gap_in_the_dense_optimizer_dump(parameters, states, size):
    assert 4 * dense_optimizer_count(parameters, states) == size


def test_loading_mistakes_and_overflow_of_a_sized_table_raise(source, tmp_path):
    model = small_model(source)
    with pytest.raises(RuntimeError, match="one file for each"):
        model.load_sparse_weights([])
    with pytest.raises(RuntimeError, match="Call load_sparse_weights first"):
        model.load_sparse_optimizer_states(["states"])
    with pytest.raises(RuntimeError, match="has room for 6"):
        small_model(source, table={"slot_size_array": [2, 2, 2]}).train()


def test_freezing_and_a_tables_own_optimizer(source, tmp_path):
    sgd = hugectr.CreateOptimizer(hugectr.Optimizer_t.SGD)
    model = small_model(source, table={"optimizer": sgd})

    def changed_by_training():
        before = weight_files(save(model, tmp_path / "m"))
        model.fit(max_iter=5, **QUIET)
        after = weight_files(save(model, tmp_path / "m"))
        return [before[name] != after[name] for name in ("m_dense_0.model", "m0_sparse_0.model/emb_vector")]

    assert changed_by_training() == [True, True]
    model.freeze_dense()
    assert changed_by_training() == [False, True]
    model.unfreeze_dense()
    model.freeze_embedding("vectors")
    assert changed_by_training() == [True, False]
    assert not (tmp_path / "m/m0_opt_sparse_0.model").exists()


def test_32_bit_keys_are_unsigned(source, tmp_path):
    rewrite_column(tmp_path / "data/part_0.parquet", "c0", lambda values: np.full(ROWS, -1, np.int32))
    model = small_model(source, sizes=[], i64_input_key=False)
    model.train()
    assert 2**32 - 1 in np.fromfile(save(model, tmp_path) / "m0_sparse_0.model/key", "<i8")


def test_a_full_workspace_is_an_error(source):
    model = empty_model(source)
    model.add(hugectr.Input(1, "label", 2, "dense", [hugectr.DataReaderSparseParam("keys", 1, True, 3)]))
    model.add(hugectr.SparseEmbedding(DISTRIBUTED, 1, 1024, "sum", "vectors", "keys"))
    model.add(layer("Reshape", ["vectors"], "flat", shape=[-1, 3072]))
    model.add(layer("MLP", ["flat"], "logit", num_outputs=[1], act_type=hugectr.Activation_t.Non))
    model.add(layer("BinaryCrossEntropyLoss", ["logit", "label"], "loss"))
    model.compile()
    rewrite_column(source.replace("_file_list.txt", "part_0.parquet"), "c1", lambda _: np.arange(ROWS) + 10)
    with pytest.raises(RuntimeError, match="has room for 85"):
        model.fit(max_iter=3)


def test_labels_take_columns_by_name_and_weights_scale_only_the_loss(tmp_path, capsys):
    schema = make_schema(dense=0, labels=("first", "second"))
    source = str(
        make_dataset(tmp_path / "data", random_table(schema, ROWS), schema).source / "_file_list.txt"
    )

    def trained(weights):
        model = empty_model(source)
        model.add(
            hugectr.Input([1, 1], ["z", "a"], 0, "dense", [hugectr.DataReaderSparseParam("keys", 1, True, 3)])
        )
        model.add(hugectr.SparseEmbedding(LOCALIZED, 1, 2, "sum", "vectors", "keys"))
        model.add(layer("Reshape", ["vectors"], "flat", leading_dim=6))
        for name in "za":
            model.add(layer("InnerProduct", ["flat"], f"logit_{name}"))
            model.add(layer("BinaryCrossEntropyLoss", [f"logit_{name}", name], f"loss_{name}"))
        model.compile(loss_names=["a", "z"], loss_weights=weights)
        model.fit(max_iter=4, **QUIET)
        return model.get_current_loss(), weight_files(save(model, tmp_path / "m"))

    (whole, files), (half, same) = trained([1, 1]), trained([0.5, 0.5])
    assert (half, same) == (pytest.approx(whole / 2), files)
    assert json.loads((tmp_path / "m/m.json").read_text())["layers"][0]["label"]["top"] == ["a", "z"]
    assert "in the order ['a', 'z']" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda source: hugectr.CreateETC, "hugectr.CreateETC"),
        (lambda source: hugectr.inference.HPS, "hugectr.inference.HPS"),
        (lambda source: small_model(source).get_incremental_model, "Model.get_incremental_model"),
        (lambda source: empty_model(source).add(layer("GRU", ["a"], "b")), "Layer_t.GRU"),
        (lambda source: empty_model(source).add(layer("Select", ["a"], "b")), "Layer_t.Select"),
        (lambda source: empty_model(source).add(layer("Gather", ["a"], "b")), "Layer_t.Gather"),
        (
            lambda source: empty_model(source, optimizer=hugectr.CreateOptimizer(hugectr.RMSProp)),
            "Optimizer_t.RMSProp",
        ),
        (lambda source: empty_model(source, metrics_spec={hugectr.NDCG: 1.0}), "MetricsType.NDCG"),
    ],
)
def test_what_is_not_supported_raises_by_name(use, name, source):
    with pytest.raises(RuntimeError, match=f"{name} is not supported"):
        use(source)


def test_the_graphs_that_hugectr_ships_load(shared, source):
    files = sorted((shared / "reference/hugectr-graphs").glob("*.json"))
    assert len(files) == 6
    for file in files:
        model = empty_model(source)
        model.construct_from_json(str(file), True)
        model.compile()
        graph, layers = model._compiled.state.graph, json.loads(file.read_text())["layers"]
        assert [node.layer.type for node in [*graph.tables, *graph.nodes]] == [
            layer["type"] for layer in layers[1:]
        ]


SCRIPT = """
import sys
from mpi4py import MPI
import hugectr
from hugectr.inference import CreateInferenceSession
from tests.support.scripts import *

assert __name__ == "__main__" and MPI.COMM_WORLD.Get_rank() == 0
source, folder, mode = sys.argv[1], __import__("pathlib").Path(sys.argv[2]), sys.argv[3]
model = small_model(source, sizes=[], vvgpu=[[0, 1], [0, 1]], max_eval_batches=10**6)
while mode == "--own_loop":
    model.train()
if mode == "--mistake":
    model.load_dense_weights(source)
model.fit(max_iter=10**6, display=1, eval_interval=2)
cache = dict(use_gpu_embedding_cache=True, hit_rate_threshold=0.6, cache_size_percentage=0.6)
cached = session(save(model, folder), **cache)
print("AUC", cached.evaluate(10**6, source, slot_size_array=SIZES, **PARQUET))
"""


@pytest.mark.parametrize(("own", "evaluations"), [(1000, 2), (1, 4), (0, 0)])
def test_a_short_run_can_reach_an_evaluation(cli, source, tmp_path, own, evaluations):
    (tmp_path / "script.py").write_text(
        f"from tests.support.scripts import *\nsmall_model({str(source)!r}).fit(eval_interval={own})"
    )
    outcome = cli("run", "--max_iter", 4, "--eval_interval", 2, tmp_path / "script.py")
    assert (outcome.code, outcome.out.count("Evaluation, AUC")) == (0, evaluations)


def test_run_caps_a_script_and_warns_of_its_pitfalls(cli, source, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(mode):
        return cli(
            "run", "--max_iter", 3, "--max-eval-batches=2", tmp_path / "script.py", source, tmp_path, mode
        )

    outcome = run("--json")
    losses = re.findall(r"Loss: (\S+)", outcome.out)
    assert (outcome.code, len(losses), outcome.out.splitlines()[-1].split()) == (
        0,
        3,
        ["last_loss", losses[-1]],
    )
    for notice in [
        "folded onto one device",
        "0 sizes for 3 slots",
        "not trained with those offsets",
        "miss the GPU cache",
    ]:
        assert notice in outcome.err
    assert run("--own_loop").out.split() == ["last_loss", losses[-1]]
    run("--mistake").refused("script.py, line 14", "_file_list.txt has", "bytes")
    assert importlib.util.find_spec("hugectr") is None


@pytest.mark.parametrize("update", ["Global", "Local"])
@pytest.mark.parametrize(("kind", "name"), [("Adam", "beta1"), ("MomentumSGD", "momentum_factor")])
def test_a_decay_of_zero_trains_with_a_warning_where_hugectr_divides_by_it(
    kind, name, update, source, capsys
):
    choice = getattr(hugectr.Optimizer_t, kind), getattr(hugectr.Update_t, update)
    model = small_model(source, optimizer=hugectr.CreateOptimizer(*choice, **{name: 0}))
    model.fit(max_iter=4, **QUIET)
    assert 0 < model.get_current_loss() < 2
    assert (f"{name} 0 gives NaN" in capsys.readouterr().err) == (update == "Global")


def test_a_model_name_that_hugectrs_inference_aborts_on_gets_a_warning(source, tmp_path, capsys):
    folder = save(small_model(source), tmp_path / "a")
    for name, is_bad in [("deep-fm_2", False), ("deepfm.v2", True), ("modèle", True), ("m" * 121, True)]:
        parameters = hugectr.inference.InferenceParams(
            name,
            40,
            1.0,
            str(folder / "m_dense_0.model"),
            [str(folder / "m0_sparse_0.model")],
            0,
            False,
            1,
            True,
        )
        hugectr.inference.CreateInferenceSession(str(folder / "m.json"), parameters)
        assert ("inference aborts" in capsys.readouterr().err) == is_bad
