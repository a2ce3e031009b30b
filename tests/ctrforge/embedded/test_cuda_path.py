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
from torch.utils._python_dispatch import TorchDispatchMode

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
from ctrforge.engines.embedded.cuda import backend, embedder, recording

pytestmark = pytest.mark.slow


def engine(kernels):
    gpus = [[0]] if torch.cuda.is_available() else None
    return choose_engine(EngineSettings(engine="embedded", kernels=kernels, gpus=gpus))


def training_on(schema, folder, **choices):
    train_data, valid = (make_dataset(folder / str(n), random_table(schema, 90, n), schema) for n in (0, 1))
    return TrainConfig(train_data, valid, 9, schedule=Schedule(0.01, 3, 8, 20), max_eval_batches=4, **choices)


def assert_paths_agree(declared, training, folder, steps):
    ours, theirs = (
        fit(engine(name), declared, training, folder / name, steps) for name in ("triton", "reference")
    )
    assert ours[0] == pytest.approx(theirs[0], abs=1e-5)
    assert ours[1]["logloss"] == pytest.approx(theirs[1]["logloss"], abs=1e-5)
    assert_same_weights(ours[2], theirs[2])


@pytest.mark.parametrize(
    "name", ["deepfm, multi-hot", "dlrm", "dlrm, no sparse", "two tables", "normalised", "weightless"]
)
def test_it_equals_the_reference_path(name, tmp_path):
    declared, schema = declared_case(name, 0.25)
    assert_paths_agree(declared, training_on(schema, tmp_path, optimizer=Optimizer("nesterov")), tmp_path, 8)


@pytest.mark.parametrize("update_type", ["global", "local"])
@pytest.mark.parametrize("kind", ["adam", "adagrad", "sgd", "momentum"])
def test_every_optimizer_agrees_on_wide_rows_that_wait(kind, update_type, tmp_path, monkeypatch):
    monkeypatch.setattr(embedder, "_FIRST_STEPS_RESERVED", 4)
    schema = make_schema((200, 3), lists=(1,))
    declared = declare(lambda x: g.linear(g.flatten(g.embedding(x.sparse, 70, combiner="mean")), 1), schema)
    assert_paths_agree(
        declared, training_on(schema, tmp_path, optimizer=Optimizer(kind, update_type)), tmp_path, 14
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


class Trace(TorchDispatchMode):
    """What a CUDA graph would record. A tensor from before the step is known by its address."""

    def __init__(self):
        super().__init__()
        self.calls, self._made = [], {}

    def describe(self, value):
        if isinstance(value, list | tuple):
            return list(map(self.describe, value))
        if not isinstance(value, torch.Tensor):
            return repr(value)
        is_new = value.untyped_storage().data_ptr() in self._made or not value.numel()
        return value.shape, value.dtype, None if is_new else value.data_ptr()

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        self.calls.append((str(function), self.describe([*arguments, *(named or {}).values()])))
        old = {value.untyped_storage().data_ptr() for value in arguments if isinstance(value, torch.Tensor)}
        result = function(*arguments, **(named or {}))
        for value in result if isinstance(result, list | tuple) else [result]:
            if isinstance(value, torch.Tensor) and value.untyped_storage().data_ptr() not in old:
                self._made[value.untyped_storage().data_ptr()] = value
        return result


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the other tests record the step for real")
@pytest.mark.parametrize(
    ("name", "choices"),
    [
        *((name, {}) for name in CASES),
        ("normalised", {"precision": "fp16"}),
        ("normalised", {"optimizer": Optimizer(**REGULARIZED)}),
    ],
)
def test_a_step_could_be_recorded_and_replayed(name, choices, tmp_path, monkeypatch):
    traces, real = [], recording.RecordedStep.device_step

    def launch(kernel, count, per_program, *arguments, **constants):
        if traces:
            traces[-1].calls.append((kernel.fn.__name__, traces[-1].describe([count, *arguments, constants])))

    def traced(*arguments):
        traces.append(Trace())
        with traces[-1]:
            return real(*arguments)

    monkeypatch.setattr(recording.RecordedStep, "device_step", traced)
    for module in (backend, embedder, recording):
        monkeypatch.setattr(module, "launch", launch)
    declared, schema = declared_case(name, 0.25)
    training = training_on(schema, tmp_path, **choices)
    with contextlib.closing(engine("triton").start(declared.graph, declared.schema, training)) as learner:
        learner.train(3)
    assert traces[1].calls == traces[2].calls
    waiting_or_from_the_host = {
        "_local_scalar_dense",
        "nonzero",
        "masked_select",
        "lift_fresh",
        "_unique2",
        "equal",
    }
    assert not waiting_or_from_the_host & {part for name, _ in traces[1].calls for part in name.split(".")}


def test_the_gpu_benchmark_rehearses_with_the_engines_packages_alone():
    absent = dict.fromkeys(["yaml", "rich", "duckdb", "hypertune"])
    script = f"import sys; sys.modules.update({absent}); from benchmarks.gpu import main; sys.exit(main())"
    printed = subprocess.check_output([sys.executable, "-c", script, "--rehearse"], cwd=ROOT, text=True)
    assert (printed.count(": ok"), printed.count("triton, fp32")) == (8, 2)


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
import json, sys, triton
from triton.backends.compiler import GPUTarget
from ctrforge.engines.embedded.cuda import kernels

for name, types, constants in json.load(sys.stdin):
    kernel = getattr(kernels, name)
    signature = dict(zip(kernel.arg_names, types)) | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32))
    print(name, len(compiled.asm["cubin"]) > 0 and "sm_90" in compiled.asm["ptx"])
"""


def test_the_kernels_compile_for_an_h100(tmp_path, monkeypatch):
    names = {
        torch.float32: "*fp32",
        torch.float64: "*fp64",
        torch.int32: "*i32",
        torch.int64: "*i64",
        torch.bool: "*u1",
    }
    launches = set()

    def launch(kernel, count, per_program, *arguments, **constants):
        types = [names[value.dtype] if isinstance(value, torch.Tensor) else "i32" for value in arguments]
        taken = {name: value for name, value in constants.items() if name in kernel.arg_names}
        launches.add(json.dumps([kernel.fn.__name__, types, taken]))

    for module in (backend, embedder, recording):
        monkeypatch.setattr(module, "launch", launch)
    cases = [("deepfm, multi-hot", Optimizer()), ("dlrm", Optimizer("nesterov", **REGULARIZED))]
    cases += [("dlrm", Optimizer(kind)) for kind in ("sgd", "nesterov", "adagrad")]
    for number, (name, optimizer) in enumerate(cases):
        declared, schema = declared_case(name, 0.25)
        training = training_on(schema, tmp_path / str(number), optimizer=optimizer)
        with contextlib.closing(engine("triton").start(declared.graph, declared.schema, training)) as learner:
            learner.train(1)
            learner._network._scoring_step.logits(next(learner._batches))
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", COMPILE], input=f"[{','.join(launches)}]", env=environment, text=True, cwd=ROOT
    )
    kernels = ["look_up", "merge_gradients", "update_rows", "update_dense", "draw_mask"]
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
