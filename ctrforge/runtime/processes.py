"""Helpers for starting child processes and for handling SIGTERM."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


def end_with_parent(number: int = signal.SIGTERM) -> None:
    """Asks Linux to send this process the signal `number` when its parent dies, even of SIGKILL.

    Pass it as a subprocess's `preexec_fn`. On other systems it does nothing.
    """
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, int(number))


def python_command(module: str, function: str) -> list[str]:
    """The command line that calls `module.function()` in a new Python process.

    The current folder is left off its path, where a user's trainer/ or preprocess.py would shadow ours.
    """
    path = [entry for entry in sys.path if entry and entry != os.getcwd()]
    if not any(Path(entry, "ctrforge") == Path(__file__).parents[1] for entry in path):
        path.append(str(Path(__file__).parents[2]))
    return [sys.executable, "-c", f"import sys; sys.path = {path!r}; import {module}; {module}.{function}()"]


@contextlib.contextmanager
def on_sigterm(action: Callable[[], Any]) -> Iterator[None]:
    """Calls `action` if SIGTERM arrives during the block.

    It does nothing outside the main thread, because only that thread may handle signals.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, frame: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def deferring_sigterm() -> Iterator[None]:
    """Holds back a SIGTERM that arrives during the block, and raises the signal again afterwards."""
    arrived = threading.Event()
    with on_sigterm(arrived.set):
        yield
    if arrived.is_set():
        signal.raise_signal(signal.SIGTERM)
