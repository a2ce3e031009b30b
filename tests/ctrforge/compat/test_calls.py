"""HugeCTR's fused layers and array embeddings, its smaller calls, and a script's threads."""

import json
import re
import threading
from pathlib import Path

import numpy as np
import pytest

from ctrforge.compat import api as hugectr
from ctrforge.compat import step_runner
from ctrforge.compat.run import standing_in
from tests.ctrforge.compat.pieces import EVALUATE, TRAIN, finished, saved_table, started, write_raw
from tests.support.scripts import DISTRIBUTED, layer, save, session

ROWS = [(1, 0.5, -1, 0, 0), (0, 2, 1, 1, 2), (0, -3, 2, 2, 1), (1, 1, 1, 0, 1)]
READER = {"float_label_dense": True}
DENSE = np.array([row[1:3] for row in ROWS[:2]])


@pytest.fixture(autouse=True)
def data(in_empty_folder):
    write_raw("3f2I", ROWS)


def with_table(kind=DISTRIBUTED, sizes=(), **settings):
    model = started("Raw", {"keys": [1, 1]}, READER, **settings)
    model.add(hugectr.SparseEmbedding(kind, 1, 2, "sum", "vectors", "keys", list(sizes)))
    return model


def test_the_hybrid_embedding_adds_offsets_and_untrained_rows_have_their_initial_vectors():
    model = finished(
        with_table(hugectr.Embedding_t.HybridSparseEmbedding, [4, 100], batchsize_eval=4), {"vectors": 4}
    )
    model.train()
    model.eval()
    model.save_params_to_files("m")
    table = saved_table("m0_sparse_0.model")
    assert set(table) == {0, 1, 2, 4, 5, 6}
    vectors = model.check_out_tensor("vectors", EVALUATE)
    np.testing.assert_array_equal(vectors, [[table[row[3]], table[4 + row[4]]] for row in ROWS])
    assert 0 < np.abs(table[5]).max() <= 0.1

    with pytest.raises(
        RuntimeError, match="slot 1 of 'keys' has the key 2, but its table takes keys from 0 to 1"
    ):
        finished(with_table(hugectr.Embedding_t.HybridSparseEmbedding, [3, 2]), {"vectors": 4}).train()


def test_the_one_hot_embedding_takes_keys_as_they_are_and_needs_slot_sizes():
    write_raw("3f2I", [(1, 0, 0, 1, 3), (0, 0, 0, 2, 5)])
    model = finished(
        with_table(hugectr.LocalizedSlotSparseEmbeddingOneHot, [3, 3], vvgpu=[[0, 1]]), {"vectors": 4}
    )
    model.train()
    model.save_params_to_files("m")
    assert list(saved_table("m0_sparse_0.model")) == [1, 2, 3, 5]
    with pytest.raises(RuntimeError, match="Give it slot_size_array"):
        with_table(hugectr.LocalizedSlotSparseEmbeddingOneHot)


def add_fused_layers(model):
    fused, scratch = hugectr.Layer_t.FusedInnerProduct, ["hidden", "mask", "relu", "bias"]
    model.add(hugectr.DenseLayer(fused, ["dense"], scratch, num_output=3, pos_type=hugectr.Head))
    model.add(hugectr.DenseLayer(fused, scratch, ["out"], num_output=2, act_type=hugectr.Activation_t.Non))


def add_group(model):
    kind, last = hugectr.GroupLayer_t.GroupFusedInnerProduct, hugectr.Activation_t.Non
    model.add(hugectr.GroupDenseLayer(kind, ["dense"], ["hidden", "out"], [3, 2], last))


def add_json(model):
    fused = {"type": "FusedInnerProduct"}
    data = {
        "label": {"top": "label", "label_dim": 1},
        "dense": {"top": "dense", "dense_dim": 2},
        "sparse": [{"top": "keys", "slot_num": 2, "nnz_per_slot": 1}],
    }
    layers = [
        {**fused, "bottom": "dense", "top": ["hidden", "a", "b", "c"], "fc_param": {"num_output": 3}},
        {
            **fused,
            "bottom": ["hidden", "a", "b", "c"],
            "top": "out",
            "fc_param": {"num_output": 2},
            "activation": "None",
        },
    ]
    Path("graph.json").write_text(json.dumps({"layers": [data, *layers]}))
    model.construct_from_json("graph.json", True)


@pytest.mark.parametrize("add", [add_fused_layers, add_group, add_json])
def test_fused_layers_compute_relu_of_a_linear_layer(add):
    model = with_table()
    add(model)
    model.add(hugectr.DenseLayer(hugectr.Layer_t.Interaction, ["out", "vectors"], ["pairs", "gradient"]))
    model.add(layer("MLP", ["pairs", "gradient"], "top", num_outputs=[2]))
    finished(model, {"top": 2}).save_params_to_files("m")
    weights = np.fromfile("m_dense_0.model", "<f4")
    weights[:17] = np.cos(np.arange(17))
    weights.tofile("m_dense_0.model")
    model.load_dense_weights("m_dense_0.model")
    model.eval()
    linear = DENSE @ weights[:6].reshape(2, 3) + weights[6:9]
    expected = np.maximum(linear, 0) @ weights[9:15].reshape(3, 2) + weights[15:17]
    assert max(linear.min(), expected.min()) < 0
    np.testing.assert_allclose(model.check_out_tensor("out", EVALUATE), expected, atol=1e-6)


@pytest.mark.parametrize("release", ["23.08", "25.03"])
def test_attention_is_written_in_either_releases_form(release):
    write_raw("3f2I", [(1, 2, 0, 0, 1), (0, 1, 0, 2, 3)])
    model = with_table(hugectr.LocalizedSlotSparseEmbeddingOneHot, [2, 2])
    model.add(
        hugectr.DenseLayer(hugectr.Layer_t.Slice, ["dense"], ["length", "rest"], ranges=[(0, 1), (1, 2)])
    )
    model.add(layer("SequenceMask", ["length"] * 2, "mask", max_sequence_len_from=2, max_sequence_len_to=2))
    attention, inputs = hugectr.Layer_t.MultiHeadAttention, ["vectors"] * 3
    if release == "25.03":
        model.add(hugectr.DenseLayer(attention, [*inputs, "mask"], ["attended"], transpose_b=True))
    else:
        model.add(hugectr.DenseLayer(attention, inputs, ["scores", "values"], transpose_b=True))
        model.add(layer("Softmax", ["scores", "mask"], "shares"))
        model.add(hugectr.DenseLayer(attention, ["shares", "values"], ["attended"]))
    finished(model, {"attended": 4}).train()
    model.eval()
    (whole, padded), attended = (model.check_out_tensor(name, EVALUATE) for name in ("vectors", "attended"))
    shares = np.exp(whole @ whole.T / np.sqrt(2))
    np.testing.assert_allclose(attended[0], shares @ whole / shares.sum(axis=1)[:, None], atol=1e-5)
    np.testing.assert_allclose(attended[1, 0], padded[0], atol=1e-5)


def test_embeddings_in_any_order_are_saved_in_that_order_and_score_the_same_again(tmp_path):
    model = started("Raw", {"first": [1], "second": [1]}, READER)
    model.add(hugectr.SparseEmbedding(DISTRIBUTED, 1, 3, "sum", "wide", "second"))
    model.add(hugectr.SparseEmbedding(DISTRIBUTED, 1, 2, "sum", "narrow", "first"))
    finished(model, {"wide": 3, "narrow": 2}).train()
    model.eval()
    save(model, tmp_path)
    assert {key: len(row) for key, row in saved_table("m0_sparse_0.model").items()} == {0: 3, 2: 3}
    assert {key: len(row) for key, row in saved_table("m1_sparse_0.model").items()} == {0: 2, 1: 2}
    scores = session(tmp_path, tables=2).predict(DENSE.ravel(), [0, 0, 1, 2], [0, 1, 2, 0, 1, 2])
    np.testing.assert_allclose(scores, model.check_out_tensor("logit", EVALUATE)[:, 0], atol=1e-6)


def test_tensors_and_predictions_are_those_of_the_latest_batch():
    model = finished(with_table(repeat_dataset=False), {"vectors": 4})
    with pytest.raises(RuntimeError, match="Call fit or train first"):
        model.check_out_tensor("dense", TRAIN)
    model.train()
    model.save_params_to_files("m")
    weights = np.fromfile("m_dense_0.model", "<f4")
    expected = []
    while model.eval():
        expected += [
            *1 / (1 + np.exp(-model.check_out_tensor("joined", EVALUATE) @ weights[:6] - weights[6]))
        ]
        model.export_predictions("scores", "labels")
    model.export_predictions("scores", "labels")
    assert Path("labels").read_text() == "1 0 0 1 "
    np.testing.assert_allclose(np.loadtxt("scores"), expected, atol=1e-6)
    np.testing.assert_allclose(model.check_out_tensor("logit", EVALUATE)[:, 0], expected[2:], atol=1e-6)
    assert model.check_out_tensor("dense", TRAIN).tolist() == DENSE.tolist()
    with pytest.raises(RuntimeError, match=r"no dense tensor 'joind'.*joined"):
        model.check_out_tensor("joind", TRAIN)


def test_a_large_evaluation_batch_is_scored_in_pieces_with_the_same_result(monkeypatch):
    metrics = {hugectr.MetricsType.AUC: 1.0, hugectr.MetricsType.AverageLoss: 0.0}
    model = finished(with_table(batchsize_eval=4, metrics_spec=metrics), {"vectors": 4})
    model.eval()
    whole = dict(model.get_eval_metrics())
    monkeypatch.setattr(step_runner, "_ROWS_SCORED_AT_ONCE", 3)
    model.eval()
    assert dict(model.get_eval_metrics()) == pytest.approx(whole)


def test_the_solvers_type_has_a_name_and_a_decay_may_take_no_steps():
    assert isinstance(hugectr.CreateSolver(), hugectr.Solver)
    scheduler = with_table(
        warmup_steps=0, decay_start=1, decay_steps=0, end_lr=0.01
    ).get_learning_rate_scheduler()
    assert [scheduler.get_next(), scheduler.get_next()] == [0.1, 0.01]


THREADED = """
import sys, threading, time
from concurrent.futures import ThreadPoolExecutor

pool = ThreadPoolExecutor(1)
pool.submit(int).result()

def work():
    time.sleep(0.05)
    import hugectr
    from tests.ctrforge.compat.test_calls import finished, with_table
    {}

threading.Thread(target=work, name="trainer").start()
"""


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("hugectr.CreateETC()", 2, "hugectr.CreateETC is not supported"),
        ("1 / 0", 1, "thread 'trainer' ended with ZeroDivisionError: division by zero"),
        ("sys.exit(3)", 1, "thread 'trainer' ended with SystemExit: 3"),
        ("sys.exit()", 0, ""),
        ("model = finished(with_table(), dict(vectors=4))\n    while True: model.train()", 0, ""),
    ],
)
def test_run_waits_for_a_scripts_threads_and_fails_with_them(line, code, message, cli):
    Path("script.py").write_text(THREADED.format(line))
    hook = threading.excepthook
    outcome = cli("run", "--max_iter", 2, "script.py")
    assert (outcome.code, threading.excepthook) == (code, hook)
    assert message in outcome.err
    assert bool(re.match(r"last_loss +\d", outcome.out)) == ("train" in line)


def test_the_substitute_for_mpi_sums_over_its_one_process():
    with standing_in():
        from mpi4py import MPI

        total = np.zeros(2)
        MPI.COMM_WORLD.Allreduce(np.array([1, 2]), total)
    assert total.tolist() == [1, 2]
