"""Replaces a single file in one step, by writing a hidden draft beside it and renaming that."""

import contextlib
import fcntl
import glob
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ctrforge.errors import OutputError
from ctrforge.io import mirror
from ctrforge.io.paths import writing


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a draft to write, and atomically replaces `path` with it if the block succeeds.

    The new file gets the permissions of the old one.
    """
    if os.path.exists(path) and not path.is_file():
        raise OutputError(f"{path} is not a regular file. Name a file to write.")
    if os.path.exists(path) and not os.access(path, os.W_OK):  # a rename would ignore the file's mode
        raise OutputError(f"{path} is write-protected. Make it writable, or write to another place.")
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(target)
        try:
            with open(draft, "wb") as stream:
                copy_permissions(target, draft)  # before any private content is in it
                with contextlib.suppress(OSError):  # the file system may have no locks
                    fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield stream
            os.replace(draft, target)
            mirror.publish(target)
        finally:
            draft.unlink(missing_ok=True)


def copy_permissions(old: Path, new: Path) -> None:
    """Gives a file the mode, group and owner of the one that it will replace, as far as that is allowed."""
    try:
        wanted, found = old.stat(), new.stat()
    except OSError:
        return
    if (wanted.st_uid, wanted.st_gid) != (found.st_uid, found.st_gid):
        with contextlib.suppress(OSError):
            os.chown(new, -1, wanted.st_gid)
            os.chown(new, wanted.st_uid, -1)
    if wanted.st_mode != found.st_mode:
        with contextlib.suppress(OSError):
            new.chmod(stat.S_IMODE(wanted.st_mode))


def _remove_abandoned_drafts(target: Path) -> None:
    """Deletes the drafts of `target` that killed processes have left."""
    for draft in target.parent.glob(f".{glob.escape(target.name)}.*.draft"):
        process = draft.name[len(target.name) + 2 : -len(".draft")]
        if process.isdecimal() and not is_running(int(process)) and not _is_locked(draft):
            with contextlib.suppress(OSError):
                draft.unlink()


def _is_locked(file: Path) -> bool:
    """Whether a process holds a lock on the file. Its id may be invisible here, as in another container."""
    with contextlib.suppress(OSError), open(file, "rb") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def is_running(process: int) -> bool:
    """Whether a process with this id exists on this machine."""
    try:
        os.kill(process, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except OSError:  # it is another user's
        pass
    return True
