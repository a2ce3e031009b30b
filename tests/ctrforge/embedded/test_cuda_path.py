"""The Triton path against the reference: on a GPU if there is one, else in Triton's interpreter."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import gpu
from ctrforge import SettingsError
from ctrforge import graph as g
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.embedded import precision
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.interface import Resume, TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.optimizer import Optimizer, Schedule
from tests.support.fitting import FILES, REGULARIZED, fit
from tests.support.graphs import CASES, declared_case
from tests.support.helpers import ROOT, make_dataset, make_schema, random_table
from tests.support.launching import assert_same_weights
from trainer import train

pytest.importorskip("triton")
from ctrforge.engines.embedded.cuda import dense_kernels, embedder, table_kernels
from tests.support.gpus import engine_on, standin_gpus

pytestmark = pytest.mark.slow


def engine(kernels):
    gpus = [[0]] if torch.cuda.is_available() else None
    return choose_engine(EngineSettings(engine="embedded", kernels=kernels, gpus=gpus))


def training_on(schema, folder, **choices):
    train_data, valid = (make_dataset(folder / str(n), random_table(schema, 90, n), schema) for n in (0, 1))
    return TrainConfig(train_data, valid, 9, schedule=Schedule(0.01, 3, 8, 20), max_eval_batches=2, **choices)


def assert_paths_agree(declared, training, folder, steps):
    ours, theirs = (
        fit(engine(name), declared, training, folder / name, steps) for name in ("triton", "reference")
    )
    assert ours[0] == pytest.approx(theirs[0], abs=1e-5)
    assert ours[1]["logloss"] == pytest.approx(theirs[1]["logloss"], abs=1e-5)
    assert_same_weights(ours[2], theirs[2])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="test_on_gpus.py does it on a stand-in GPU")
def test_it_equals_the_reference_path(tmp_path):
    for name in CASES:
        declared, schema = declared_case(name, 0.25)
        training = training_on(schema, tmp_path / name, optimizer=Optimizer("nesterov"))
        assert_paths_agree(declared, training, tmp_path / name, 8)


@pytest.mark.parametrize("update_type", ["global", "local"])
@pytest.mark.parametrize("kind", ["adam", "adagrad", "sgd", "momentum"])
def test_every_optimizer_agrees_on_wide_rows_that_wait(kind, update_type, tmp_path, monkeypatch):
    monkeypatch.setattr(embedder, "_FIRST_STEPS_RESERVED", 4)
    schema = make_schema((200, 3), lists=(1,))
    declared = declare(lambda x: g.linear(g.flatten(g.embedding(x.sparse, 70, combiner="mean")), 1), schema)
    assert_paths_agree(
        declared, training_on(schema, tmp_path, optimizer=Optimizer(kind, update_type)), tmp_path, 10
    )


@pytest.mark.parametrize(
    "optimizer",
    [Optimizer(**REGULARIZED), Optimizer("sgd", embedding_l2=40, ema_decay=0.9)],
    ids=["adam", "sgd, at the cap of its L2"],
)
def test_regularization_agrees_on_rows_that_wait(optimizer, tmp_path, monkeypatch):
    monkeypatch.setattr(embedder, "_FIRST_STEPS_RESERVED", 4)
    schema = make_schema((40, 3))
    declared = declare(lambda x: g.linear(g.flatten(g.embedding(x.sparse, 5)), 1), schema)
    training = training_on(schema, tmp_path, optimizer=optimizer, embedding_lr=0.02, embedding_init=0.3)
    assert_paths_agree(declared, training, tmp_path, 8)


@pytest.mark.parametrize("choices", [{}, REGULARIZED], ids=["plain", "regularized"])
def test_checkpoints_move_between_the_paths(choices, tmp_path):
    declared, schema = declared_case("two tables", 0.25)
    training, resume = training_on(schema, tmp_path, optimizer=Optimizer(**choices)), None
    for step, name in [(3, "triton"), (6, "reference"), (9, "triton")]:
        weights = fit(engine(name), declared, replace(training, resume=resume), tmp_path / str(step), 3)[2]
        resume = Resume(step, tmp_path / str(step), FILES)
    assert_same_weights(weights, fit(engine("reference"), declared, training, tmp_path / "unbroken", 9)[2])


def test_a_table_that_cant_be_reserved_is_refused(tmp_path):
    schema = make_schema((10**13,))
    declared = declare(CASES["deepfm"][0], schema, rate=0)
    with pytest.raises(SettingsError, match="reserves .* Leave --kernels out"):
        engine("triton").start(declared.graph, declared.schema, training_on(schema, tmp_path))


def test_the_gpu_benchmark_rehearses_with_the_engines_packages_alone():
    absent = dict.fromkeys(["yaml", "rich", "duckdb", "hypertune"])
    script = f"import sys; sys.modules.update({absent}); from benchmarks.gpu import main; sys.exit(main())"
    printed = subprocess.check_output([sys.executable, "-c", script, "--rehearse"], cwd=ROOT, text=True)
    assert [printed.count(text) for text in (": ok", "triton, fp32", "plain, reading, bf16")] == [8, 3, 3]
    assert "sustained from Parquet, bf16" in printed
    assert "reading threads" in printed
    assert "1.0 times one" in printed


def test_the_gpu_benchmarks_check_sees_rows_that_dont_move(tmp_path, monkeypatch):
    declared, schema = declared_case("dlrm", 0)
    monkeypatch.setattr(
        embedder.TritonEmbedder,
        "update",
        lambda self, g, size, real=embedder.TritonEmbedder.update: real(self, g * 0, size),
    )
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    assert not gpu.agrees(
        "dlrm", declared, training_on(schema, tmp_path, optimizer=Optimizer("sgd")), device, 2
    )


COMPILE = """
import importlib, json, sys, triton
from triton.backends.compiler import GPUTarget

for module, name, types, constants in json.load(sys.stdin):
    kernel = getattr(importlib.import_module(module), name)
    signature, attributes = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for position, (parameter, (kind, special)) in enumerate(zip(kernel.params, types)):
        is_specialised = not parameter.do_not_specialize
        if special == "one" and is_specialised:
            constants[parameter.name] = 1
            continue
        signature[parameter.name] = kind
        if special is True and is_specialised and not parameter.do_not_specialize_on_alignment:
            attributes[position,] = [["tt.divisibility", 16]]
    options = {"num_warps": constants.pop("num_warps", 4)}
    source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    print(name, len(compiled.asm["cubin"]) > 0 and "sm_90" in compiled.asm["ptx"])
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the other tests compile the kernels")
def test_the_kernels_compile_for_an_h100(tmp_path):
    """It compiles the first and the last form in which some jobs launch each kernel."""
    cases = [
        ("deepfm, multi-hot", {}),
        ("residual", {"optimizer": Optimizer("nesterov", **REGULARIZED), "precision": "bf16"}),
    ]
    with standin_gpus(tmp_path) as machine, machine.planting("skip all"):
        for number, (name, choices) in enumerate(cases):
            declared, schema = declared_case(name, 0.25)
            training = training_on(schema, tmp_path / str(number), **choices)
            started = engine_on([0], "triton").start(declared.graph, declared.schema, training)
            with contextlib.closing(started) as learner:
                learner.train(1)
                learner._network._scoring_step.logits(next(learner._batches))
        rows = torch.empty(9, device="cuda")
        sizes = dict.fromkeys(["SLOTS", "LOCAL_SLOTS", "RANKS", "WIDTH", "ROWS", "COLUMNS"], 4)
        table_kernels.regroup_bags[(1,)](rows, rows, 2, TO_RANKS=True, **sizes)
        forms = {}
        for form in machine.compiled:
            forms.setdefault(json.loads(form)[1], []).append(form)
    chosen = {form for each in forms.values() for form in (each[0], each[-1])}
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", COMPILE], input=f"[{','.join(chosen)}]", env=environment, text=True, cwd=ROOT
    )
    members = {**vars(table_kernels), **vars(dense_kernels)}
    kernels = [name for name, value in members.items() if hasattr(value, "arg_names") and name[0] != "_"]
    assert set(printed.splitlines()) == {f"{name} True" for name in kernels}


@pytest.mark.parametrize(
    "choice",
    [{"precision": "bf16"}, {"precision": "fp16"}, {"precision": "fp16", "loss_scale": 128}],
    ids=str,
)
def test_mixed_precision_learns_what_float32_does(choice, small, model, tmp_path):
    result, expected = (
        train(**small, **choice, model_dir=tmp_path),
        json.loads((model / "metrics.json").read_text()),
    )
    assert result["auc"] == pytest.approx(expected["auc"], abs=0.01)
    assert 1e-7 < abs(result["logloss"] - expected["logloss"]) < 0.01
    assert result.get("loss_scale") == choice.get("loss_scale", result.get("loss_scale"))


@pytest.mark.parametrize("number_format", ["bf16", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_every_graph_trains_in_mixed_precision(name, number_format, tmp_path):
    declared, schema = declared_case(name, 0)
    training = training_on(schema, tmp_path, optimizer=Optimizer("sgd"), loss_scale=64)
    half, full = (
        fit(engine("reference"), declared, replace(training, precision=p), tmp_path / p, 3)
        for p in (number_format, "fp32")
    )
    assert half[0] == pytest.approx(full[0], rel=0.03)
    assert_same_weights(half[2], full[2], 3e-3)


def test_a_dynamic_scale_halves_on_overflow_and_doubles_after_good_steps(monkeypatch):
    monkeypatch.setattr(precision, "_GOOD_STEPS_TO_DOUBLE", 2)
    scaler, seen = precision.Precision("fp16", None, torch.device("cpu")), []
    for value in [np.inf, np.nan, 1, np.inf, 1, 1, 1, 1]:
        scale = scaler.statistics()["loss_scale"]
        gradients = scaler.unscaled(
            [scaler.scaled(torch.tensor([value])), torch.tensor([scale * 3])], Communicator()
        )
        assert torch.cat(gradients).tolist() == ([1, 3] if value == 1 else [0, 0])
        seen.append(np.log2(scaler.statistics()["loss_scale"]))
    assert (seen, scaler.statistics()["overflowed_steps"]) == ([15, 14, 14, 13, 13, 14, 14, 15], 3)
