"""What the embedded engine checks before it trains. The driver and PyTorch's view of it are stand-ins."""

import subprocess
import sysconfig

import numba
import pytest
import torch

from ctrforge.engines.choice import choose_engine
from ctrforge.engines.embedded.engine import choose_kernels
from ctrforge.engines.interface import TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import EngineError, NoGpuError, SettingsError
from tests.standins import install  # noqa: F401
from tests.support.helpers import events
from trainer import train

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins replace an absent GPU")
# What torch.cuda.get_arch_list() gives for the two builds.
CU130 = "13.0", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CU126 = "12.6", ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def start(install, monkeypatch):  # noqa: F811
    """Starts the engine on one GPU. `count` is how many GPUs PyTorch sees."""

    def start(build, capability, driver_version, count=1, gpus=1, error=None):
        install(gpus=gpus, capability="{}.{}".format(*capability), driver_version=driver_version)
        real_ones = torch.ones

        def ones(shape, device):
            if error:
                raise RuntimeError(error)
            return real_ones(shape)

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.version, "cuda", build[0])
        answers = {"get_arch_list": build[1], "get_device_capability": capability, "get_device_name": "Tesla"}
        for name, answer in {**answers, "device_count": count, "set_device": None}.items():
            monkeypatch.setattr(torch.cuda, name, lambda *device, answer=answer: answer)
        return choose_engine(EngineSettings(engine="embedded", device="cuda"))

    return start


@pytest.mark.parametrize(
    ("build", "capability", "driver"),
    [(CU130, (8, 9), 13000), (CU130, (13, 0), 13000), (CU126, (6, 1), 12020), (CU126, (9, 0), 13000)],
)
def test_a_gpu_that_the_build_covers_starts_and_the_driver_is_logged(
    build, capability, driver, start, capsys
):
    version = f"{driver // 1000}.{driver % 1000 // 10}"
    assert start(build, capability, driver).hardware()["driver_cuda"] == version
    assert f"driver supports CUDA {version}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("machine", "kind", "message"),
    [
        ((CU130, (7, 0), 13000), SettingsError, r"no code for the Tesla \(sm_70\).*whl/cu126"),
        ((CU126, (10, 0), 13000), SettingsError, r"no code for the Tesla \(sm_100\).*whl/cu130"),
        # With a driver that is too old, PyTorch counts the GPUs if it can ask NVML, and otherwise none.
        ((CU130, (8, 0), 12020, 1), SettingsError, "supports CUDA 12.2, .* built for CUDA 13.0.*whl/cu126"),
        ((CU130, (8, 0), 12020, 0), SettingsError, "supports CUDA 12.2, .* built for CUDA 13.0.*whl/cu126"),
        ((CU126, (8, 0), 11040), SettingsError, r"supports CUDA 11.4, .* Update the driver\.$"),
        (((None, []), (8, 0), 12020, 0), SettingsError, "built without CUDA.*whl/cu126"),
        ((CU130, (8, 0), 12020, 0, 0), NoGpuError, "sees no GPUs"),
        (
            (CU130, (8, 0), 13000, 1, 1, "CUDA error: busy\nmore"),
            EngineError,
            "computation: CUDA error: busy. ",
        ),
    ],
)
def test_a_gpu_that_cant_be_used_is_refused_with_the_remedy(machine, kind, message, start):
    with pytest.raises(kind, match=message) as caught:
        start(*machine)
    assert caught.type is kind


GPU_SETTINGS = [{"gpus": [[0, 1, 2, 3]]}, {"device": "cuda"}, {"kernels": "triton"}, {"precision": "tf32"}]


@pytest.mark.parametrize("more", GPU_SETTINGS, ids=str)
def test_a_dry_run_needs_no_gpu_and_a_real_run_names_its_absence(more, small, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: pytest.fail("a process was started"))
    settings = {**small, "engine": "embedded", "model_dir": tmp_path / "model", **more}
    for gpus in ({}, GPU_SETTINGS[0]):
        assert train(**{**settings, **gpus}, dry_run=True)["engine"] == "embedded"
    assert "(embedded engine, 4 ranks on cuda)" in capsys.readouterr().err
    assert not (tmp_path / "model").exists()
    with pytest.raises(NoGpuError):
        train(**settings)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"gpus": [[0, 1, 2]], "per_gpu_batch_size": None, "batch_size": 8}, "does not divide among 3"),
        ({"device": "cuda", "kernels": "triton", "compile": True}, "--compile applies to the reference path"),
        ({"device": "cuda", "compression": "fp16"}, "only one"),
        ({"device": "cpu", "precision": "tf32"}, "NVIDIA's GPUs"),
    ],
)
def test_a_dry_run_still_checks_the_settings(more, message, small, tmp_path):
    with pytest.raises(SettingsError, match=message):
        train(**{**small, **more}, engine="embedded", model_dir=tmp_path, dry_run=True)


@pytest.mark.parametrize(
    ("kernels", "device", "compiler"),
    [("triton", "cuda", "gcc"), ("auto", "cuda", "gcc"), ("auto", "cpu", "g++")],
)
def test_compiled_kernels_need_a_compiler_and_pythons_headers(
    kernels, device, compiler, tmp_path, monkeypatch
):
    pytest.importorskip("triton")
    for name in ("TRITON_INTERPRET", "CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda name, scheme: str(tmp_path))
    choices = kernels, torch.device(device), TrainConfig(None, None, 8, compiles=kernels == "auto"), 1
    with pytest.raises(SettingsError, match=r"needs a C(\+\+)? compiler"):
        choose_kernels(*choices)
    (tmp_path / compiler).touch(0o755)
    with pytest.raises(SettingsError, match="needs Python's headers"):
        choose_kernels(*choices)
    (tmp_path / "Python.h").touch()
    assert choose_kernels(*choices) == kernels.replace("auto", "reference")


@pytest.mark.parametrize(("layer", "threads"), [("omp", 2), ("workqueue", 1), ("workqueue", 2)])
def test_numbas_threading_layer_is_recorded_and_a_second_pool_gets_a_warning(
    layer, threads, small, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(numba, "threading_layer", lambda: layer)
    monkeypatch.setattr(numba, "get_num_threads", lambda: threads)
    train(**{**small, "max_iter": 1}, kernels="reference", model_dir=tmp_path)
    assert events(tmp_path, "start")[0]["hardware"]["numba_threading_layer"] == layer
    assert ("libgomp1" in capsys.readouterr().err) == ((layer, threads) == ("workqueue", 2))
