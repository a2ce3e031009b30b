"""Checks and writes the output file of `evaluate`, `predict` or `export`."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ctrforge.errors import SettingsError
from ctrforge.io.output_file import replacing_file
from ctrforge.io.ownership import check_not_stored
from ctrforge.io.paths import local_path
from ctrforge.io.staging import removed_if_left_empty


def output_path(flag: str, given: str, suffixes: Sequence[str]) -> Path:
    """The local path for a flag's value, which must end in one of the suffixes."""
    path = local_path(given)
    if path.suffix.lower() not in suffixes:
        raise SettingsError(
            f"{flag} must end in {' or '.join(suffixes)}, and {given} does not.", "Rename the file."
        )
    return path


@contextlib.contextmanager
def writing_output(flag: str, path: Path, inputs: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """Opens a stream that replaces the file at `path` on success.

    It refuses a file that is one of `inputs`, or part of a stored folder such as a model.
    Enter it before any long work, so that a path that can't be written fails early.
    """
    if os.path.exists(path) and any(os.path.exists(file) and os.path.samefile(path, file) for file in inputs):
        raise SettingsError(f"{flag} {path} is also an input, and would be lost.", "Write to another place.")
    check_not_stored(path)
    with removed_if_left_empty(path.parent), replacing_file(path) as stream:
        yield stream
