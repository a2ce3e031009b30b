"""Copies and reads several files at a time, because a bucket mount makes each one wait for the network."""

import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")
_FILES_AT_ONCE = 16


def for_each_file(function: Callable[[str], _T], names: Iterable[str]) -> dict[str, _T]:
    """Calls `function` on each file name in a thread pool, and returns the results by name.

    If several calls fail, the error of the earliest name is raised.
    """
    names = list(names)
    with ThreadPoolExecutor(_FILES_AT_ONCE, thread_name_prefix="ctrforge-files") as pool:
        return dict(zip(names, pool.map(function, names), strict=True))


def file_names(folder: Path) -> list[str]:
    """The paths of all files below a folder, relative to it."""
    return [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if file.is_file()]


def copy_file(source: Path, target: Path) -> None:
    """Copies a file's content without its mode and times, which a bucket mount may refuse to set."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def link_file(source: Path, target: Path) -> None:
    """Makes a hard link, or a copy where that is not possible. `source` must not be written to afterwards."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
