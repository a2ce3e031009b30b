"""Writes a command's file, and never over one that it reads."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ctrforge.errors import SettingsError
from ctrforge.io.paths import local_path, replacing_file
from ctrforge.io.staging import removed_if_left_empty


def output_path(flag: str, given: str, suffixes: Sequence[str]) -> Path:
    path = local_path(given)
    if path.suffix.lower() not in suffixes:
        raise SettingsError(f"{flag} must end in {' or '.join(suffixes)}, and {given} does not. Rename it.")
    return path


@contextlib.contextmanager
def writing_output(flag: str, path: Path, inputs: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """Enter it before the work, which a place that can't be written would waste."""
    if os.path.exists(path) and any(os.path.exists(file) and os.path.samefile(path, file) for file in inputs):
        raise SettingsError(f"{flag} {path} is also an input, and would be lost. Write to another place.")
    with removed_if_left_empty(path.parent), replacing_file(path) as stream:
        yield stream
