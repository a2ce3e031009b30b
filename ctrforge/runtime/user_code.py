"""Imports the user's own Python files and modules, as named by flags such as --model."""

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
_LIBRARY_PATHS = (
    *(os.path.join(Path(__file__).parents[2], package, "") for package in PACKAGES),
    os.path.join(os.path.dirname(importlib.__file__), ""),
    contextlib.__file__,
    "<string>",  # the methods that dataclasses generate
    "<frozen",
)


def split(given: str, default_name: str = "") -> tuple[str, str]:
    """Splits `location:name` into its two parts. Without a name, the second is `default_name`."""
    location, _, name = given.rpartition(":")
    return (location, name) if location and name.isidentifier() else (given, default_name)


def python_file(location: str) -> Path:
    """The local path of a Python file. From a bucket, the modules beside it are downloaded too."""
    path = local_path(location).absolute()
    if mirror.object_name(path):
        for file in mirror.sync_listing(path.parent).rglob("*.py"):
            mirror.fetch(file)
    return mirror.fetch(path)


def load(location: str, flag: str, error_type: type[CtrforgeError]) -> ModuleType:
    """Imports the user's `file.py` or `package.module`. `flag` names the flag that gave it, for messages."""
    path = python_file(location) if location.endswith(".py") else None
    if path and not path.is_file():
        raise SettingsError(f"{flag}: {location} does not exist. Check the path.")
    # The folder joins the path as under `python file.py` or `python -m`, but last, so it shadows nothing.
    folder = str(path.parent if path else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    with reporting(location, error_type):
        return _run_file(path, path.stat().st_mtime_ns) if path else importlib.import_module(location)


@functools.cache
def _run_file(path: Path, modified: int) -> ModuleType:
    """Runs a Python file as a module, once for each modification time.

    The result is cached because both the flag parser and the job load the model's file.
    """
    spec = importlib.util.spec_from_file_location(f"_ctrforge_user_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def reporting(name: str, error_type: type[CtrforgeError]) -> Iterator[None]:
    """Turns any exception from the user's code into an `error_type` that gives the user's file and line."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_PATHS)]
        place = f"{user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else name
        cause = str(error) if isinstance(error, CtrforgeError) else f"{type(error).__name__}: {error}"
        raise error_type(f"{place}: {cause}") from error
