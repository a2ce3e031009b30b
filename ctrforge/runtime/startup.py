"""Shortcuts that shorten start-up.

numba and pyarrow each spend half a second importing libraries only to see whether they are installed.
"""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def hiding(module: str) -> Iterator[None]:
    """Makes importing `module` fail on this thread during the block, unless it is already imported."""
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
    """Makes pyarrow conclude that pandas is absent, which saves importing it.

    Afterwards pyarrow doesn't recognise a DataFrame, so call this only in a process that ctrforge owns.
    """
    if pyarrow := sys.modules.get("pyarrow"):
        with hiding("pandas"):
            pyarrow.array([0])


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector during a large import, which creates many objects and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
