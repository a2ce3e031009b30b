"""Explains why a path can't be used: a loop of links, a missing permission, or a name that is too long."""

import errno
import os
from pathlib import Path

from ctrforge.errors import AccessError

# The cause and the remedy for each error number.
_EXPLANATIONS = {
    errno.EACCES: ("Permission denied", "Check the permissions of this path and of the folders above it."),
    errno.ELOOP: ("its symbolic links form a loop", "Correct the links, or name another path."),
    errno.ENAMETOOLONG: ("its name is too long", "Use a shorter name."),
}


def access_error(error: OSError, path: object) -> AccessError | None:
    """The error to report for an OSError about `path`, or None if that has another cause."""
    if path is None or error.errno is None or error.errno not in _EXPLANATIONS:
        return None
    cause, remedy = _EXPLANATIONS[error.errno]
    return AccessError(f"{path} can't be opened: {cause}.", remedy)


def check_reachable(path: Path) -> None:
    """Refuses a path that can't be followed, or a folder that can't be entered. The path need not exist.

    Tests such as `os.path.exists` would take the files in such a place for missing.
    """
    try:
        os.stat(os.path.join(path, os.curdir))
    except OSError as error:
        if explained := access_error(error, path):
            raise explained from None
