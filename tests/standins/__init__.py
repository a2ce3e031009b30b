"""Stand-ins for a machine with GPUs: NVIDIA's `hugectr` module, the CUDA driver and mpi4py.

`environment` gives them to a subprocess, and the `install` fixture gives them to the test's own process.
The docstring of the `hugectr` package in this folder says what it simulates and how to plant faults.
"""

import atexit
import ctypes
import functools
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
TARGET, LATEST = "v23.08.00", "v25.03.00"
RELEASES = json.loads((FOLDER / "hugectr/hugectr-api.json").read_text())["releases"]
_WITHOUT_MPIRUN = FOLDER / "without_mpirun"
# Read at import, because tests point `tempfile` at folders that they expect to stay empty.
_TEMPORARY = tempfile.gettempdir()


@functools.cache
def driver():
    """The path of the stand-in libcuda.so.1, which is compiled at the first call."""
    if not shutil.which("cc"):
        pytest.skip("the stand-in CUDA driver needs a C compiler, cc")
    folder = tempfile.mkdtemp(prefix="standin-cuda-", dir=_TEMPORARY)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    library = Path(folder) / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, FOLDER / "libcuda.c"], check=True)
    return library


def _settings(gpus=4, release=TARGET, *, faults="", capability="8.0", driver_version=12020, memory_mb=40960):
    return {
        "STANDIN_GPUS": str(gpus),
        "STANDIN_CAPABILITY": capability,
        "STANDIN_DRIVER_VERSION": str(driver_version),
        "STANDIN_GPU_MEMORY_MB": str(memory_mb),
        "STANDIN_HUGECTR_RELEASE": release,
        "STANDIN_HUGECTR_FAULTS": faults,
    }


def environment(gpus=4, release=TARGET, *, real_mpi=False, **more):
    """This process's environment variables, plus those with which a subprocess finds the stand-ins.

    `more` may hold `faults`, `capability`, `driver_version` and `memory_mb`. Pass `real_mpi` under mpirun.
    """
    searched = {
        "PYTHONPATH": [FOLDER] if real_mpi else [FOLDER, _WITHOUT_MPIRUN],
        "LD_LIBRARY_PATH": [driver().parent],
    }
    paths = {
        name: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
        for name, folders in searched.items()
    }
    return {**os.environ, **_settings(gpus, release, **more), **paths}


def _take_modules(*packages):
    names = [name for name in sys.modules if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def install(monkeypatch, tmp_path):
    """A function that makes `import hugectr` give a fresh stand-in, and returns its record of calls.

    The function takes `release`, then by name what `environment` takes. An abort raises the record's
    `Aborted`, a BaseException. Temporary files go to `tmp_path / "scratch"`.
    """
    library, load = str(driver()), ctypes.CDLL
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setattr(
        ctypes,
        "CDLL",
        lambda name, *more, **named: load(library if name == "libcuda.so.1" else name, *more, **named),
    )
    hidden = _take_modules("hugectr", "mpi4py")

    def install(release=TARGET, **more):
        for name, value in _settings(release=release, **more).items():
            monkeypatch.setenv(name, value)
        _take_modules("hugectr")
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(FOLDER), str(_WITHOUT_MPIRUN), *sys.path])
            importlib.import_module("mpi4py.MPI")
            process = importlib.import_module("hugectr._process")
        process.raises_on_abort = True
        return process.calls

    yield install
    _take_modules("hugectr", "mpi4py")
    sys.modules.update(hidden)
