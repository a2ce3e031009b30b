"""Replaces a folder's content so that a crash at any moment leaves the old or the new one, whole.

Bucket mounts have no locks and no atomic directory rename. So files are written into a hidden staging
folder, and the manifest, written last, commits them. They then move up one by one; until the manifest has
followed them, readers look for each file in the staging folder first.
"""

import contextlib
import hashlib
import json
import os
import shutil
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ctrforge.errors import CtrforgeError, OutputError
from ctrforge.store.paths import read_json, write_json, writing

_STAGING_PREFIX = ".incoming-"


@dataclass(frozen=True)
class Format:
    """One kind of stored folder."""

    name: str
    version: int
    manifest_name: str
    fault: type[CtrforgeError]
    checksums: bool = True


@dataclass(frozen=True)
class StoredFolder:
    """A folder as its last commit left it. `manifest` is empty if ctrforge didn't write it."""

    root: Path
    format: Format
    manifest: dict[str, Any]
    staging: Path | None = None

    @classmethod
    def open(cls, root: Path, format: Format) -> "StoredFolder":
        for staging in reversed(_committed_stagings(root, format)):
            return cls(root, format, _read_manifest(staging / format.manifest_name, format), staging)
        file = root / format.manifest_name
        return cls(root, format, _read_manifest(file, format) if os.path.exists(file) else {})

    def path(self, name: str) -> Path:
        if self.staging and (self.staging / name).is_file():
            return self.staging / name
        return self.root / name

    def verified(self, name: str) -> Path:
        """The file's path, once its size and checksum match the manifest."""
        path, recorded = self.path(name), self.manifest["files"].get(name)
        try:
            if recorded is None:
                problem = f"is not listed in {self.format.manifest_name}"
            elif (size := path.stat().st_size) != recorded["bytes"]:
                problem = f"is damaged: it has {size:,} bytes, but was saved with {recorded['bytes']:,}"
            elif self.format.checksums and _checksum(path) != recorded.get("sha256"):
                problem = "is damaged: its checksum differs from the one it was saved with"
            else:
                return path
        except OSError as error:
            problem = f"can't be read: {error.strerror}"
        raise self.format.fault(f"{path} {problem}. Restore the {self.format.name}, or make it again.")

    def subfolder(self, name: str, format: Format) -> "StoredFolder":
        """Another stored folder, which was committed as a part of this one."""
        manifest = _read_manifest(self.verified(f"{name}/{format.manifest_name}"), format)
        return StoredFolder(self.root / name, format, manifest, self.staging and self.staging / name)

    def copy_to(self, target: Path) -> None:
        files = {name: self.verified(name) for name in self.manifest["files"]}
        for name, file in {**files, self.format.manifest_name: self.path(self.format.manifest_name)}.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target / name)

    @contextlib.contextmanager
    def reading_manifest(self) -> Iterator[dict[str, Any]]:
        """Reports a missing or mistyped entry as damage."""
        try:
            yield self.manifest
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise self.format.fault(
                f"{self.path(self.format.manifest_name)} is damaged ({type(error).__name__}: {error}). "
                f"Restore the {self.format.name}, or make it again."
            ) from None


@dataclass(frozen=True)
class Staging:
    """Write files under `path`, then `commit`."""

    root: Path
    format: Format
    path: Path

    def manifest(self, content: dict[str, Any]) -> dict[str, Any]:
        files: dict[str, dict[str, Any]] = {}
        for file in sorted(file for file in self.path.rglob("*") if file.is_file()):
            checksum = {"sha256": _checksum(file)} if self.format.checksums else {}
            files[file.relative_to(self.path).as_posix()] = {"bytes": file.stat().st_size, **checksum}
        return {"format": self.format.name, "format_version": self.format.version, **content, "files": files}

    def preview(self, content: dict[str, Any]) -> StoredFolder:
        """The staged files as a reader would see them after `commit(content)`."""
        return StoredFolder(self.path, self.format, self.manifest(content))

    def commit(self, content: dict[str, Any]) -> None:
        manifest = self.manifest(content)
        _check_room(self.root, manifest)
        draft = self.path / f"{self.format.manifest_name}.draft"
        write_json(draft, manifest)
        for file in [*(self.path / name for name in manifest["files"]), draft]:
            with open(file, "rb") as stream:
                os.fsync(stream.fileno())
        os.replace(draft, self.path / self.format.manifest_name)
        _promote(self.path, self.root, self.format)


@contextlib.contextmanager
def replacing(root: Path, format: Format) -> Iterator[Staging]:
    """Stages new content for `root`. Leaving without a commit leaves `root` as it was."""
    created = [folder for folder in [root, *root.parents] if not os.path.exists(folder)]
    path = root / f"{_STAGING_PREFIX}{time.time_ns()}-{os.getpid()}-{socket.gethostname()}"
    try:
        with writing(root):
            path.mkdir(parents=True)
            _check_manifest_is_ours(root, format)
            _tidy(root, format)
            yield Staging(root, format, path)
    finally:
        if not os.path.exists(path / format.manifest_name):
            shutil.rmtree(path, ignore_errors=True)
        for folder in created:
            with contextlib.suppress(OSError):  # it stays if anything is in it
                folder.rmdir()


def holds_other_files(root: Path, format: Format) -> bool:
    """Whether `root` has content that no commit of this format put there."""
    visible = os.path.isdir(root) and any(not name.startswith(".") for name in os.listdir(root))
    return visible and not (root / format.manifest_name).exists() and not _committed_stagings(root, format)


def _stagings(root: Path) -> list[Path]:
    return sorted(root.glob(f"{_STAGING_PREFIX}*-*-*")) if os.path.isdir(root) else []


def _committed_stagings(root: Path, format: Format) -> list[Path]:
    return [staging for staging in _stagings(root) if os.path.exists(staging / format.manifest_name)]


def _tidy(root: Path, format: Format) -> None:
    """Finishes commits that a crash interrupted, and drops what killed processes had staged."""
    for staging in _committed_stagings(root, format):
        _promote(staging, root, format)
    for staging in _stagings(root):
        _, _, process, host = staging.name.split("-", 3)
        if host == socket.gethostname() and process.isdigit() and not _is_running(int(process)):
            shutil.rmtree(staging, ignore_errors=True)


def _is_running(process: int) -> bool:
    try:
        if os.name == "posix":  # elsewhere, signal 0 is not a harmless probe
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
    new_files = _read_manifest(staging / format.manifest_name, format)["files"]
    try:
        old_files = _read_manifest(root / format.manifest_name, format)["files"]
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


def _read_manifest(file: Path, format: Format) -> dict[str, Any]:
    manifest = read_json(file, format.fault)
    version, files = manifest.get("format_version"), manifest.get("files")
    if isinstance(version, int) and version > format.version:
        raise format.fault(
            f"{file} has format version {version}, and this ctrforge reads up to {format.version}. "
            "Upgrade ctrforge."
        )
    is_ours = manifest.get("format") == format.name and isinstance(version, int)
    if not is_ours or not isinstance(files, dict) or not all(map(_is_file_entry, files, files.values())):
        raise format.fault(f"{file} is damaged, or not a {format.name}'s manifest. Check the folder.")
    return manifest


def _is_file_entry(name: str, entry: Any) -> bool:
    path = PurePosixPath(name)
    inside = bool(path.parts) and not path.is_absolute() and ".." not in path.parts
    return inside and isinstance(entry, dict) and isinstance(entry.get("bytes"), int)


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
