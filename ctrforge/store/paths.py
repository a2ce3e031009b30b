"""Turns what a user typed into a path, and reads small text files however they were saved."""

import codecs
import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ctrforge.errors import CtrforgeError, OutputError, SettingsError

BUCKET_MOUNT = Path("/gcs")


def local_path(location: str | os.PathLike[str]) -> Path:
    text = os.fspath(location)
    if not text:
        raise SettingsError("a path is empty. Name a file or folder; the current folder is `.`.")
    if text.startswith("gs://") and BUCKET_MOUNT.is_dir():
        return BUCKET_MOUNT / text.removeprefix("gs://")
    if re.match(r"\w+://", text):
        raise SettingsError(
            f"{text} can't be reached: only local paths work, and gs:// where buckets are mounted at "
            f"{BUCKET_MOUNT}. Use a local path."
        )
    return Path(os.path.expanduser(text))


def encoding_of(start: bytes) -> str:
    """The encoding that a file's byte-order mark names; UTF-8 without one."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(path: Path, fault: type[CtrforgeError]) -> str:
    try:
        content = path.read_bytes()
        return content.decode(encoding_of(content))
    except OSError as error:
        raise fault(f"{path} can't be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise fault(f"{path} is not UTF-8 text. Check that it is the right file, saved as UTF-8.") from None


def read_json(path: Path, fault: type[CtrforgeError]) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, fault))
    except json.JSONDecodeError as error:
        raise fault(f"{path} is damaged: {error}. Restore it, or make it again.") from None
    if not isinstance(content, dict):
        raise fault(f"{path} is damaged: it holds no JSON object. Restore it, or make it again.")
    return content


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports the operating system's refusals as the user's to mend."""
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"{path} can't be written: {error.strerror or error}. Choose a writable place with free space."
        ) from error


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content replaces `path` only once it is whole."""
    if os.path.exists(path) and not path.is_file():
        raise OutputError(f"{path} is not a regular file. Name a file to write.")
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb") as stream:
                yield stream
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
