"""Turns a location that a user typed into a local path, and reads and writes small files."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctrforge.errors import CtrforgeError, OutputError, SettingsError
from ctrforge.io import mirror
from ctrforge.io.access import check_reachable
from ctrforge.io.encoding import detect_encoding


def bucket_mount() -> Path:
    """The folder under which Cloud Storage buckets are mounted, which is /gcs on Vertex AI."""
    return Path(os.environ.get("CTRFORGE_BUCKET_MOUNT") or "/gcs")


def local_path(location: str | os.PathLike[str]) -> Path:
    """The local path for a file name or a `gs://` URL.

    A URL leads into the bucket's mount if it has one, and otherwise into the cache that mirror.py keeps.
    A path that can't be followed, such as a loop of links, raises AccessError.
    """
    text = os.fspath(location)
    if not text:
        raise SettingsError("a path is empty. Name a file or folder; the current folder is `.`.")
    if text.startswith("gs://"):
        name = bucket_name(text)
        is_mounted = os.path.isdir(bucket_mount() / name.partition("/")[0])
        return bucket_mount() / name if is_mounted else mirror.sync_listing(mirror.cache_path(name))
    if re.match(r"\w+://|gs:/", text):
        raise SettingsError(f"{text} can't be reached. Use a local path or gs://BUCKET/PATH, given as text.")
    path = Path(os.path.expanduser(text))
    check_reachable(path)
    return path


def bucket_name(url: str) -> str:
    """Checks a URL `gs://bucket/path`, and returns its `bucket/path`."""
    name = url.removeprefix("gs://").rstrip("/")
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]*(/[^/]+)*", name) or {".", ".."} & set(name.split("/")):
        raise SettingsError(f"{url} is no place in a bucket. Write gs://BUCKET/PATH, without `..` or `//`.")
    return name


def is_on_mount(path: Path) -> bool:
    """Whether the path lies in a mounted bucket."""
    return bucket_mount().resolve() in path.resolve().parents


def is_in_bucket(path: Path) -> bool:
    """Whether writing to the path means an upload, through a mount or through mirror.py."""
    return is_on_mount(path) or mirror.object_name(path) is not None


def mounted_path(path: Path) -> Path:
    """The absolute path at which a Vertex AI job finds the same file, which is under /gcs for a bucket."""
    name = mirror.object_name(path)
    return Path("/gcs", name) if name else path.absolute()


def read_text(path: Path, error_type: type[CtrforgeError]) -> str:
    """Reads a small text file in any form of Unicode. Failures raise `error_type`."""
    try:
        content = mirror.fetch(path).read_bytes()
        return content.decode(detect_encoding(content))
    except OSError as error:
        raise error_type(f"{path} can't be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise error_type(
            f"{path} is not UTF-8 text. Check that it is the right file, saved as UTF-8."
        ) from None


def read_json(path: Path, error_type: type[CtrforgeError]) -> dict[str, Any]:
    """Reads a file that holds one JSON object. Failures raise `error_type`."""
    try:
        content = json.loads(read_text(path, error_type))
    except json.JSONDecodeError as error:
        raise error_type(f"{path} is damaged: {error}.", "Restore it, or make it again.") from None
    if not isinstance(content, dict):
        raise error_type(f"{path} is damaged: it holds no JSON object.", "Restore it, or make it again.")
    return content


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """A context that turns any OSError into an OutputError saying that `path` can't be written."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"{path} can't be written: {error.strerror or error}. Choose a writable place with free space."
        ) from error
