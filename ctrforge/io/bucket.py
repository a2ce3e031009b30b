"""Cloud Storage objects, through gcsfs. Names are `bucket/path`."""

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
def _storage(emulator: str | None) -> Any:
    try:
        from gcsfs.core import GCSFileSystem
    except ImportError:
        raise missing_extra("gs:// without a mounted bucket", "gcs") from None
    logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # it logs a traceback for what it raises
    return GCSFileSystem(token="anon" if emulator else None, use_listings_cache=False)


@contextlib.contextmanager
def _reaching(name: str, action: str, error_type: type[CtrforgeError]) -> Iterator[Any]:
    try:
        yield _storage(os.environ.get("STORAGE_EMULATOR_HOST"))
    except CtrforgeError:
        raise
    except Exception as error:  # gcsfs passes on those of aiohttp and google-auth
        is_absent = isinstance(error, FileNotFoundError)
        cause = "there is no such bucket or object" if is_absent else " ".join(str(error).split()).rstrip(".")
        raise error_type(
            f"gs://{name} can't be {action}: {cause or type(error).__name__}. Check the bucket's name, your "
            "credentials (`gcloud auth application-default login`) and the free space under $TMPDIR."
        ) from error


def versions(name: str) -> dict[str, str]:
    """The object of that name and all below it, each with a text that changes when its content does."""
    return {key: _version(details) for key, details in _objects(name).items()}


def sizes(name: str) -> dict[str, int]:
    """The object of that name and all below it, each with its size in bytes."""
    return {key: int(details["size"]) for key, details in _objects(name).items()}


def location(bucket: str) -> str | None:
    """A bucket's region or multi-region, such as us-central1 or us. None without the right to know."""
    with _reaching(bucket, "read", DataError) as storage:
        return storage.info(bucket).get("location", "").lower() or None


def _objects(name: str) -> dict[str, dict[str, Any]]:
    bucket, _, path = name.partition("/")
    found = {}
    with _reaching(name, "read", DataError) as storage, contextlib.suppress(FileNotFoundError):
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
        _reaching(name, "read", DataError) as storage,
        tempfile.TemporaryDirectory(prefix="ctrforge-gs-") as folder,
    ):
        draft = os.path.join(folder, "draft")
        storage.get_file(name, draft)
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft, file)


def upload(file: Path, name: str) -> str:
    """Returns the new version."""
    with _reaching(name, "written", OutputError) as storage:
        storage.put_file(str(file), name)
        return _version(storage.info(name))


def copy(name: str, target: str) -> str:
    with _reaching(target, "written", OutputError) as storage:
        storage.cp_file(name, target)
        return _version(storage.info(target))


def delete(name: str) -> None:
    with _reaching(name, "removed", OutputError) as storage, contextlib.suppress(FileNotFoundError):
        storage.rm_file(name)
