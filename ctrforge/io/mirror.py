"""Lets code written for local files work on a bucket that isn't mounted.

Such a `gs://` path has a twin in a temporary folder.
`sync_listing` gives every object an empty file there, which
is enough to list folders and test for files, and `fetch` fills one in before it is read. The functions that
change files change the bucket too. On any other path, each does only its local part.
"""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
import threading
from pathlib import Path

from ctrforge.errors import PATH_ALIASES, CtrforgeError
from ctrforge.io import bucket

_PREFIX = "ctrforge-gs-"
_versions: dict[Path, str] = {}
_unfetched: set[Path] = set()
_fetching = threading.Lock()


@functools.cache
def _root() -> Path:
    root = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    (root / ".keep").touch()  # stops the removal of empty folders here
    atexit.register(clean_up)
    PATH_ALIASES[f"{root}/"] = "gs://"
    return root


def clean_up() -> None:
    if _root.cache_info().currsize:
        shutil.rmtree(_root(), ignore_errors=True)


def cache_path(name: str) -> Path:
    """Of the object or folder `bucket/path`."""
    return _root() / name


def object_name(path: Path) -> str | None:
    """None unless the path is a twin."""
    is_twin = _PREFIX in str(path) and _root() in path.parents
    return path.relative_to(_root()).as_posix() if is_twin else None


def sync_listing(path: Path) -> Path:
    """Makes the twin at `path`, and all below it, agree with the bucket."""
    if (name := object_name(path)) is None:
        return path
    listed = bucket.versions(name)
    # Tools mark folders with empty objects, and a name such as `a/../b` has no place here.
    found = {cache_path(key): listed[key] for key in listed if not {"", ".", ".."} & set(key.split("/"))}
    for folder in {parent for file in found for parent in file.parents}:
        found.pop(folder, None)
    for file in _known_at(path):
        if found.get(file) != _versions[file]:
            _forget(file)
            file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                os.removedirs(file.parent)
    for file in found.keys() - _versions.keys():
        with contextlib.suppress(OSError):  # a name too long for a file counts as absent
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")
            _versions[file] = found[file]
            _unfetched.add(file)
    return path


def fetch(file: Path) -> Path:
    """Call it before reading a file."""
    with _fetching:
        if file in _unfetched:
            bucket.download(str(object_name(file)), file)
            _unfetched.remove(file)
    return file


def publish(path: Path) -> None:
    """Makes a written file, or a folder's files, outlast this machine."""
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if not file.is_file():
            continue
        if name := object_name(file):
            _unfetched.discard(file)
            _versions[file] = bucket.upload(file, name)
        else:
            with open(file, "rb") as stream:
                os.fsync(stream.fileno())


def move(file: Path, target: Path) -> None:
    """A crash can leave both, but never neither."""
    if file in _versions:
        version = bucket.copy(str(object_name(file)), str(object_name(target)))
        bucket.delete(str(object_name(file)))
        _forget(target)
        _versions[target] = version
        if file in _unfetched:
            _unfetched.add(target)
        _forget(file)
    os.replace(file, target)


def remove(file: Path) -> None:
    if file in _versions:
        bucket.delete(str(object_name(file)))
        _forget(file)
    file.unlink(missing_ok=True)


def discard(folder: Path) -> None:
    """Removes what it can of a folder that nobody needs."""
    with contextlib.suppress(CtrforgeError):
        for file in _known_at(folder):
            remove(file)
    shutil.rmtree(folder, ignore_errors=True)


def _known_at(path: Path) -> list[Path]:
    known = list(_versions)  # another thread may be publishing
    return [file for file in known if file == path or str(file).startswith(f"{path}/")]


def _forget(file: Path) -> None:
    _versions.pop(file, None)
    _unfetched.discard(file)
