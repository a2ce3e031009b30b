"""Starts ranks as their launchers do, on loopback."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from ctrforge.store.model import SavedModel

BIN = Path(sys.executable).parent
_WITH_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))
os.execv(sys.argv[1], sys.argv[1:])
"""


@functools.cache
def without_a_network():
    """torchrun and mpirun listen on every address, so where the system allows it they get loopback alone."""
    prefix = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _WITH_LOOPBACK_UP]
    works = (
        shutil.which("unshare")
        and not subprocess.run([*prefix, sys.executable, "-V"], capture_output=True).returncode
    )
    return prefix if works else []


def mpirun(count):
    return [
        *without_a_network(),
        BIN / "mpirun",
        "-launcher",
        "fork",
        "-localhost",
        "127.0.0.1",
        "-n",
        str(count),
    ]


def torchrun(count):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [
        *without_a_network(),
        sys.executable,
        "-m",
        "torch.distributed.run",
        *meeting,
        f"--nproc-per-node={count}",
    ]


def as_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def assert_same_weights(ours, theirs, tolerance=1e-5):
    """Of two model folders or `Weights`, whatever the order of their rows."""
    ours, theirs = (SavedModel.find(w).weights() if isinstance(w, Path) else w for w in (ours, theirs))
    np.testing.assert_allclose(ours.dense, theirs.dense, atol=tolerance, rtol=0)
    for first, second in zip(ours.tables, theirs.tables, strict=True):
        one, other = first.keys.argsort(), second.keys.argsort()
        assert first.keys[one].tolist() == second.keys[other].tolist()
        assert first.slots is None or first.slots[one].tolist() == second.slots[other].tolist()
        np.testing.assert_allclose(first.vectors[one], second.vectors[other], atol=tolerance, rtol=0)
