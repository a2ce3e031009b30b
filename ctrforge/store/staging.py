"""Replaces a folder's content so that a crash at any moment leaves the old or the new one, whole.

Bucket mounts have no locks and no atomic directory rename. So files are written into a hidden staging
folder, and the manifest, written last, commits them. They then move up one by one; until the manifest has
followed them, readers look for each file in the staging folder first. Sibling folders that must change
together are held back by one file, whose removal commits them all.
"""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ctrforge.errors import CtrforgeError, OutputError
from ctrforge.store.folder import (
    STAGING_PREFIX,
    Format,
    StoredFolder,
    checksum,
    committed_stagings,
    hold_on,
    is_committed,
    read_manifest,
    stagings,
)
from ctrforge.store.paths import write_json, writing


@dataclass(frozen=True)
class Staging:
    """Write files under `path`, then `commit`."""

    root: Path
    format: Format
    path: Path

    def manifest(self, content: dict[str, Any]) -> dict[str, Any]:
        files: dict[str, dict[str, Any]] = {}
        for file in sorted(file for file in self.path.rglob("*") if file.is_file()):
            digest = {} if file.suffix == self.format.unchecked_suffix else {"sha256": checksum(file)}
            files[file.relative_to(self.path).as_posix()] = {"bytes": file.stat().st_size, **digest}
        return {"format": self.format.name, "format_version": self.format.version, **content, "files": files}

    def preview(self, content: dict[str, Any]) -> StoredFolder:
        """The staged files as a reader would see them after `commit(content)`."""
        return StoredFolder(self.path, self.format, self.manifest(content))

    def commit(self, content: dict[str, Any]) -> None:
        self._seal(content)
        _finish_commits(self.root, self.format)

    def _seal(self, content: dict[str, Any]) -> None:
        manifest = self.manifest(content)
        _check_room(self.root, manifest)
        draft = self.path / f"{self.format.manifest_name}.draft"
        write_json(draft, manifest)
        for file in [*(self.path / name for name in manifest["files"]), draft]:
            with open(file, "rb") as stream:
                os.fsync(stream.fileno())
        os.replace(draft, self.path / self.format.manifest_name)


def _staging_name() -> str:
    return f"{STAGING_PREFIX}{time.time_ns()}-{os.getpid()}-{socket.gethostname()}"


@contextlib.contextmanager
def replacing(root: Path, format: Format, name: str | None = None) -> Iterator[Staging]:
    """Stages new content for `root`. Leaving without a commit leaves `root` as it was."""
    created = [folder for folder in [root, *root.parents] if not os.path.exists(folder)]
    path = root / (name or _staging_name())
    try:
        with writing(root):
            path.mkdir(parents=True)
            _check_manifest_is_ours(root, format)
            _finish_commits(root, format)
            _drop_abandoned(root, format)
            yield Staging(root, format, path)
    finally:
        _drop_unless_committed(path, format)
        for folder in created:
            with contextlib.suppress(OSError):  # it stays if anything is in it
                folder.rmdir()


@contextlib.contextmanager
def replacing_together(parent: Path, formats: Mapping[str, Format]) -> Iterator[dict[str, Staging]]:
    """Stages the named folders in `parent`, for `commit_together`."""
    name = _staging_name()
    with contextlib.ExitStack() as stack:
        yield {
            key: stack.enter_context(replacing(parent / key, format, name)) for key, format in formats.items()
        }


def commit_together(siblings: Mapping[str, Staging], contents: Mapping[str, dict[str, Any]]) -> None:
    hold = hold_on(next(iter(siblings.values())).path)
    hold.touch()
    for key, staging in siblings.items():
        staging._seal(contents[key])
    hold.unlink()
    for staging in siblings.values():
        _finish_commits(staging.root, staging.format)


def _finish_commits(root: Path, format: Format) -> None:
    """Ours, and any that a crash interrupted. Where locks exist, one keeps two writers' moves apart."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        for staging in committed_stagings(root, format):
            _promote(staging, root, format)
    finally:
        os.close(descriptor)


def _drop_abandoned(root: Path, format: Format) -> None:
    for staging in stagings(root):
        _, _, process, host = staging.name.split("-", 3)
        if host == socket.gethostname() and process.isdigit() and not _is_running(int(process)):
            _drop_unless_committed(staging, format)


def _drop_unless_committed(staging: Path, format: Format) -> None:
    if not is_committed(staging, format):
        shutil.rmtree(staging, ignore_errors=True)
    hold = hold_on(staging)
    if os.path.exists(hold) and not any(
        (sibling / staging.name).exists() for sibling in hold.parent.iterdir()
    ):
        hold.unlink()


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _check_manifest_is_ours(root: Path, format: Format) -> None:
    file = root / format.manifest_name
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):  # a damaged manifest is replaced like any other
        return
    if not isinstance(content, dict) or content.get("format") != format.name:
        raise OutputError(f"{file} is not a {format.name}'s manifest and would be lost. Use another folder.")


def _check_room(root: Path, manifest: dict[str, Any]) -> None:
    """A commit must be able to finish, so nothing may stand where its files and folders go."""
    for name in manifest["files"]:
        if (root / name).is_dir():
            raise OutputError(f"{root / name} is a folder, but a file goes there. Move it away.")
        for parent in PurePosixPath(name).parents:
            if (root / parent).is_file():
                raise OutputError(f"{root / parent} is a file, but a folder goes there. Move it away.")


def _promote(staging: Path, root: Path, format: Format) -> None:
    new_files = read_manifest(staging / format.manifest_name, format)["files"]
    try:
        old_files = read_manifest(root / format.manifest_name, format)["files"]
    except CtrforgeError:
        old_files = {}
    for name in new_files:
        if (staging / name).exists():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(staging / name, root / name)
    for name in old_files.keys() - new_files.keys():
        (root / name).unlink(missing_ok=True)
        for parent in PurePosixPath(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (root / parent).rmdir()
    os.replace(staging / format.manifest_name, root / format.manifest_name)
    shutil.rmtree(staging, ignore_errors=True)
