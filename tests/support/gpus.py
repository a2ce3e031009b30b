"""Runs the embedded engine on stand-in GPUs, in this process and in the ranks that it starts."""

import contextlib
import os

import pytest

from ctrforge.engines.choice import choose_engine
from ctrforge.engines.embedded.multiprocess import follower, rendezvous
from ctrforge.engines.settings import EngineSettings
from ctrforge.runtime import forking
from ctrforge.runtime.processes import python_command
from tests.standins import gpu
from tests.support import triton_interpreter

_FAULTS_FILE = "STANDIN_GPU_FAULTS"

triton_interpreter.speed_up()


@contextlib.contextmanager
def standin_gpus(folder):
    """Gives this process and its ranks stand-in GPUs within a block, and returns this process's machine."""
    with pytest.MonkeyPatch.context() as patch, gpu.installed(folder / "faults") as machine:
        patch.setenv(_FAULTS_FILE, str(folder / "faults"))
        patch.setattr(rendezvous, "python_command", lambda *_: python_command(__name__, "follow"))
        patch.setattr(forking, "_gpu_process", None)  # so that later tests may fork
        patch.setattr(follower.RankWorker, "use_kernels", _use_kernels, raising=False)
        yield machine


def _use_kernels(worker, kernels):
    worker._engine._kernels = kernels


@contextlib.contextmanager
def unchecked(ranks):
    """Makes running ranks act as with --kernels triton, which saves starting others."""
    ranks.call_all("use_kernels", "triton")
    yield ranks
    ranks.call_all("use_kernels", "auto")


def follow():
    follower.RankWorker.use_kernels = _use_kernels
    with gpu.installed(os.environ[_FAULTS_FILE]):
        follower.main()


def engine_on(gpus, kernels="auto", purpose="train"):
    """Returns an engine on the GPUs with these numbers. Without any, it is on the CPU."""
    choices = {"gpus": [list(gpus)]} if gpus else {"device": "cpu"}
    return choose_engine(EngineSettings(engine="embedded", kernels=kernels, **choices), purpose)
