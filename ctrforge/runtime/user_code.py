"""Imports the Python files and modules that flags name."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from ctrforge.errors import CtrforgeError, SettingsError
from ctrforge.io import mirror
from ctrforge.io.paths import local_path

PACKAGES = ("ctrforge", "inference", "preprocess", "trainer", "vertex")
_NOT_THE_USERS = (
    *(os.path.join(Path(__file__).parents[2], package, "") for package in PACKAGES),
    os.path.join(os.path.dirname(importlib.__file__), ""),
    contextlib.__file__,
    "<frozen",
)


def split(given: str, default_name: str = "") -> tuple[str, str]:
    """The two parts of `location:name`."""
    location, _, name = given.rpartition(":")
    return (location, name) if location and name.isidentifier() else (given, default_name)


def python_file(location: str) -> Path:
    """From a bucket, the modules beside it come too."""
    path = local_path(location).absolute()
    if mirror.object_name(path):
        for file in mirror.sync_listing(path.parent).rglob("*.py"):
            mirror.fetch(file)
    return mirror.fetch(path)


def load(location: str, flag: str, fault: type[CtrforgeError]) -> ModuleType:
    """`location` is `file.py` or `package.module`."""
    path = python_file(location) if location.endswith(".py") else None
    if path and not path.is_file():
        raise SettingsError(f"{flag}: {location} does not exist. Check the path.")
    # As under `python file.py` or `python -m`, but last, so that nothing installed is shadowed.
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    with reporting(location, fault):
        return _run_file(path, path.stat().st_mtime_ns) if path else importlib.import_module(location)


@functools.cache
def _run_file(path: Path, modified: int) -> ModuleType:
    """Cached, because both the flags and the job ask for a model."""
    spec = importlib.util.spec_from_file_location(f"_ctrforge_user_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def reporting(name: str, fault: type[CtrforgeError]) -> Iterator[None]:
    """Reports a fault with the user's own file and line."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        place = f"{theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else name
        cause = str(error) if isinstance(error, CtrforgeError) else f"{type(error).__name__}: {error}"
        raise fault(f"{place}: {cause}") from error
