"""Cloud Storage objects, through gcsfs. Names are `bucket/path`."""

import contextlib
import functools
import logging
import os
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
def _reaching(name: str, action: str, fault: type[CtrforgeError]) -> Iterator[Any]:
    try:
        yield _storage(os.environ.get("STORAGE_EMULATOR_HOST"))
    except CtrforgeError:
        raise
    except Exception as error:  # gcsfs passes on those of aiohttp and google-auth
        is_absent = isinstance(error, FileNotFoundError)
        cause = "there is no such bucket or object" if is_absent else " ".join(str(error).split()).rstrip(".")
        raise fault(
            f"gs://{name} can't be {action}: {cause or type(error).__name__}. Check the bucket's name, your "
            "credentials (`gcloud auth application-default login`) and the free space under $TMPDIR."
        ) from error


def versions(name: str) -> dict[str, str]:
    """The object of that name and all below it, each with a text that changes when its content does."""
    found = {}
    with _reaching(name, "read", DataError) as storage:
        with contextlib.suppress(FileNotFoundError):
            found = storage.find(name, detail=True)
        with contextlib.suppress(FileNotFoundError):
            found = found or {name: storage.info(name)}
    return {
        key: _version(details)
        for key, details in found.items()
        if details["type"] == "file" and (key == name or key.startswith(f"{name}/"))
    }


def _version(details: dict[str, Any]) -> str:
    return " ".join(str(details.get(field)) for field in ("generation", "crc32c", "size"))


def download(name: str, file: Path) -> None:
    with _reaching(name, "read", DataError) as storage:
        storage.get_file(name, str(file))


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
