"""Lists, reads and writes Cloud Storage objects through gcsfs. An object's name is `bucket/path`."""

import contextlib
import functools
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctrforge.errors import CtrforgeError, DataError, OutputError, missing_extra


@functools.cache
def _file_system(emulator: str | None) -> Any:
    """The gcsfs file system. With an emulator, it looks for no credentials."""
    try:
        from gcsfs.core import GCSFileSystem
    except ImportError:
        raise missing_extra("gs:// without a mounted bucket", "gcs") from None
    logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # gcsfs logs tracebacks for its errors
    return GCSFileSystem(token="anon" if emulator else None, use_listings_cache=False)


# gcsfs refuses to work in a forked process with its parent's connections.
os.register_at_fork(after_in_child=_file_system.cache_clear)


@contextlib.contextmanager
def _accessing(name: str, action: str, error_type: type[CtrforgeError]) -> Iterator[Any]:
    """Yields the gcsfs file system, and turns any failure into "gs://NAME can't be ACTION"."""
    try:
        yield _file_system(os.environ.get("STORAGE_EMULATOR_HOST"))
    except CtrforgeError:
        raise
    except Exception as error:  # gcsfs lets the errors of aiohttp and google-auth through
        is_absent = isinstance(error, FileNotFoundError)
        cause = "there is no such bucket or object" if is_absent else " ".join(str(error).split()).rstrip(".")
        raise error_type(
            f"gs://{name} can't be {action}: {cause or type(error).__name__}. Check the bucket's name, your "
            "credentials (`gcloud auth application-default login`) and the free space under $TMPDIR."
        ) from error


def versions(name: str) -> dict[str, str]:
    """Maps each object at or below `name` to its version, a text that changes with its content."""
    return {key: _version(details) for key, details in _objects(name).items()}


def sizes(name: str) -> dict[str, int]:
    """Maps each object at or below `name` to its size in bytes."""
    return {key: int(details["size"]) for key, details in _objects(name).items()}


def location(bucket: str) -> str | None:
    """A bucket's region or multi-region, such as us-central1 or us. None without permission to read it."""
    with _accessing(bucket, "read", DataError) as storage:
        return storage.info(bucket).get("location", "").lower() or None


def _objects(name: str) -> dict[str, dict[str, Any]]:
    """Maps each object at or below `name` to the metadata that gcsfs gives for it."""
    bucket, _, path = name.partition("/")
    found = {}
    with _accessing(name, "read", DataError) as storage, contextlib.suppress(FileNotFoundError):
        try:
            # Given a file's or a missing name as its path, gcsfs would list every name that starts with it.
            found = storage.find(bucket, prefix=path and f"{path}/", detail=True)
        except OSError:
            if storage.info(name)["type"] != "file":  # reading one object needs no right to list
                raise
        found = found or {name: storage.info(name)}
    return {
        key: details
        for key, details in found.items()
        if details["type"] == "file" and (key == name or key.startswith(f"{name}/"))
    }


def _version(details: dict[str, Any]) -> str:
    return " ".join(str(details.get(field)) for field in ("generation", "crc32c", "size"))


def download(name: str, file: Path) -> None:
    """Replaces the file with the object's content. A failed download leaves the file as it was."""
    # gcsfs deletes the target of a download that fails.
    with (
        _accessing(name, "read", DataError) as storage,
        tempfile.TemporaryDirectory(prefix="ctrforge-gs-") as folder,
    ):
        draft = os.path.join(folder, "draft")
        storage.get_file(name, draft)
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft, file)


def upload(file: Path, name: str) -> str:
    """Uploads a file as the object `name`, and returns the object's new version."""
    with _accessing(name, "written", OutputError) as storage:
        storage.put_file(str(file), name)
        return _version(storage.info(name))


def copy(name: str, target: str) -> str:
    """Copies an object within Cloud Storage, and returns the copy's version."""
    with _accessing(target, "written", OutputError) as storage:
        storage.cp_file(name, target)
        return _version(storage.info(target))


def delete(name: str) -> None:
    """Deletes an object, if it exists."""
    with _accessing(name, "removed", OutputError) as storage, contextlib.suppress(FileNotFoundError):
        storage.rm_file(name)
