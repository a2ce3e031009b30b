"""Tells what a forked process has inherited that it can't use: thread pools, and a GPU's context.

A fork copies only the calling thread. GNU OpenMP, on which PyTorch and numba run, would wait for the others
forever, so a forked process computes on one thread.
"""

import os
import sys

from ctrforge.errors import SettingsError

_has_stale_numba_threads = False
_has_stale_threads = False
# The id of the process that first used a GPU, which a forked process inherits.
_gpu_process: int | None = None


def _after_fork() -> None:
    global _has_stale_numba_threads, _has_stale_threads
    _has_stale_numba_threads = _has_started_numba_threads()
    # PyTorch doesn't tell whether it has started its threads.
    _has_stale_threads = _has_stale_numba_threads or "torch" in sys.modules


def _has_started_numba_threads() -> bool:
    try:
        return bool(sys.modules["numba"].threading_layer())
    except (KeyError, AttributeError, ValueError):  # numba is not imported, or has started no threads
        return False


os.register_at_fork(after_in_child=_after_fork)


def has_stale_threads() -> bool:
    """Whether this process was forked from one that may have started PyTorch's or numba's threads."""
    return _has_stale_threads


def has_stale_numba_threads() -> bool:
    """Whether this process was forked from one that had started numba's threads."""
    return _has_stale_numba_threads


def claim_gpu() -> None:
    """Records that this process uses a GPU. Raises SettingsError if it was forked from one that did."""
    global _gpu_process
    _gpu_process = _gpu_process or os.getpid()
    if _gpu_process != os.getpid():
        raise SettingsError(
            "this process was forked from one that had used a GPU, and CUDA doesn't work after a fork.",
            "Start the process with multiprocessing's spawn method, and load the model in it.",
        )
