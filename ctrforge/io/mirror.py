"""A local cache of buckets that are not mounted, so that code written for local files works on them.

Each such `gs://` path has a cache path in a temporary folder. `sync_listing` puts an empty placeholder there
for every object, which is enough to list folders and test for files. `fetch` downloads an object into its
placeholder before it is read. The functions that change cached files change the bucket too. On a path outside
the cache, each function does only its local part.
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
# The object version that each cached file stands for, and the files that are still empty placeholders.
_versions: dict[Path, str] = {}
_unfetched: set[Path] = set()
_fetching = threading.Lock()


@functools.cache
def _root() -> Path:
    """The temporary folder that holds this process's cache, created on first use."""
    root = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    (root / ".keep").touch()  # so that os.removedirs never removes the root
    creator = os.getpid()  # a forked process inherits the handler, but its parent still needs the folder
    atexit.register(lambda: clean_up() if os.getpid() == creator else None)
    PATH_ALIASES[f"{root}/"] = "gs://"
    return root


def clean_up() -> None:
    """Removes the cache's temporary folder, if it was ever created."""
    if _root.cache_info().currsize:
        shutil.rmtree(_root(), ignore_errors=True)


def cache_path(name: str) -> Path:
    """The local path that stands for the object or folder `bucket/path`."""
    return _root() / name


def object_name(path: Path) -> str | None:
    """The `bucket/path` that a path in the cache stands for, or None for any other path."""
    is_cached = _PREFIX in str(path) and _root() in path.parents
    return path.relative_to(_root()).as_posix() if is_cached else None


def sync_listing(path: Path) -> Path:
    """Updates the cache at and below `path` to match the bucket's listing, and returns `path`.

    New and changed objects get empty placeholders. Nothing is downloaded.
    """
    if (name := object_name(path)) is None:
        return path
    listed = bucket.versions(name)
    # Skips the empty objects with which tools mark folders, and names such as `a/../b`.
    found = {cache_path(key): listed[key] for key in listed if not {"", ".", ".."} & set(key.split("/"))}
    for folder in {parent for file in found for parent in file.parents}:
        found.pop(folder, None)
    for file in _cached_files_at(path):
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


def version_of(file: Path) -> str | None:
    """The version of the object that a cached file stands for, or None for any other file."""
    return _versions.get(file)


def fetch(file: Path) -> Path:
    """Downloads a cached file's content if it is still a placeholder, and returns the path.

    Call it before reading any file that may lie in a bucket.
    """
    with _fetching:
        if file in _unfetched:
            bucket.download(str(object_name(file)), file)
            _unfetched.remove(file)
    return file


def publish(path: Path) -> None:
    """Makes a file, or a folder's files, durable: uploads those in the cache, and fsyncs any others."""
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
    """Renames a file, and its object if it has one. A crash can leave both names, but never neither."""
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
    """Deletes a file if it exists, and its object if it has one."""
    if file in _versions:
        bucket.delete(str(object_name(file)))
        _forget(file)
    file.unlink(missing_ok=True)


def discard(folder: Path) -> None:
    """Deletes a folder and its objects as far as possible, ignoring failures."""
    with contextlib.suppress(CtrforgeError):
        for file in _cached_files_at(folder):
            remove(file)
    shutil.rmtree(folder, ignore_errors=True)


def _cached_files_at(path: Path) -> list[Path]:
    known = list(_versions)  # another thread may be publishing
    return [file for file in known if file == path or str(file).startswith(f"{path}/")]


def _forget(file: Path) -> None:
    _versions.pop(file, None)
    _unfetched.discard(file)
