"""Shortens the start. numba and pyarrow make imports only to see what is installed, half a second each."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def hiding(module: str) -> Iterator[None]:
    """Meanwhile this thread can't import the module, unless it already has been."""
    thread = threading.get_ident()

    class Finder:
        def find_spec(self, name: str, *details: Any) -> None:
            if name == module and threading.get_ident() == thread:
                raise ModuleNotFoundError(name)

    finder: Any = Finder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def skip_pandas() -> None:
    """For a process of our own: afterwards, pyarrow doesn't recognise a DataFrame."""
    if pyarrow := sys.modules.get("pyarrow"):
        with hiding("pandas"):
            pyarrow.array([0])


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For a large import, whose objects all last, and would be walked again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
