"""Temporary folders on this machine's disk, for work whose result goes to a bucket.

A file under a bucket mount is uploaded when it is closed and downloaded when it is read, and the bucket bills
for it for days after it is deleted.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ctrforge.errors import OutputError
from ctrforge.io.paths import writing

_PREFIX = "ctrforge-scratch-"


@contextlib.contextmanager
def local_scratch() -> Iterator[Path]:
    """Yields a temporary folder under $TMPDIR, after removing any that killed processes have left."""
    parent = Path(tempfile.gettempdir())
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            # An empty folder may be so new that its owner has not locked it yet.
            if any(folder.iterdir()):
                with _locked(folder):
                    shutil.rmtree(folder)
    with contextlib.ExitStack() as stack:
        with writing(parent):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX)))
        with contextlib.suppress(OSError):  # where there are no locks, no other process can take one either
            stack.enter_context(_locked(folder))
        try:
            yield folder
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise OutputError(
                f"the disk of {parent} is full. It holds the temporary files of work that goes to a bucket. "
                "Point $TMPDIR at a larger disk; on Vertex AI, raise --disk_size_gb."
            ) from error


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Holds an exclusive lock on a folder. Raises OSError if another process has it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
