"""Command lines that start several ranks on loopback, and a comparison of the weights that they train."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from ctrforge.store.model import SavedModel

BIN = Path(sys.executable).parent
# Brings the loopback interface up (SIOCSIFFLAGS), and then runs the command in its arguments.
_WITH_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))
os.execv(sys.argv[1], sys.argv[1:])
"""


@functools.cache
def without_a_network():
    """Returns a command prefix that leaves a process only loopback, or [] if the system forbids that.

    torchrun and mpirun would otherwise listen on every address.
    """
    prefix = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _WITH_LOOPBACK_UP]
    works = (
        shutil.which("unshare")
        and not subprocess.run([*prefix, sys.executable, "-V"], capture_output=True).returncode
    )
    return prefix if works else []


def mpirun(count):
    """Returns the start of a command that runs `count` processes under mpirun."""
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
    """Returns the start of a command that runs `count` processes under torchrun."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [
        *without_a_network(),
        sys.executable,
        "-m",
        "torch.distributed.run",
        *rendezvous,
        f"--nproc-per-node={count}",
    ]


def as_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def assert_same_weights(ours, theirs, tolerance=1e-5):
    """Asserts that two model folders or `Weights` are equal, whatever the order of their tables' rows."""
    ours, theirs = (SavedModel.find(w).weights() if isinstance(w, Path) else w for w in (ours, theirs))
    np.testing.assert_allclose(ours.dense, theirs.dense, atol=tolerance, rtol=0)
    for first, second in zip(ours.tables, theirs.tables, strict=True):
        first_order, second_order = first.keys.argsort(), second.keys.argsort()
        assert first.keys[first_order].tolist() == second.keys[second_order].tolist()
        assert first.slots is None or first.slots[first_order].tolist() == second.slots[second_order].tolist()
        np.testing.assert_allclose(
            first.vectors[first_order], second.vectors[second_order], atol=tolerance, rtol=0
        )
