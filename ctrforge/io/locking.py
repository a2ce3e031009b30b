"""Keeps a second process out of a folder, where the file system has locks."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from ctrforge.errors import OutputError
from ctrforge.io.staging import check_writable, removed_if_left_empty


@contextlib.contextmanager
def exclusive(folder: Path, flags: str) -> Iterator[None]:
    """Creates a folder, checks that it is writable, and locks it against other runs until the block ends.

    `flags` names the flags that choose the folder, for the message if another run holds the lock.
    """
    with removed_if_left_empty(folder):
        check_writable(folder)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OutputError(
                    f"another run is using {folder}. Wait for it to end, or give this one its own {flags}."
                ) from None
            except OSError:  # the file system has no locks
                pass
            yield
        finally:
            os.close(descriptor)
