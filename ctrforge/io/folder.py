"""Reads a stored folder: a dataset, workflow or model whose files are listed in a manifest.

staging.py writes such folders, and explains how a commit works.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ctrforge.errors import CtrforgeError, DataError, ModelError
from ctrforge.io import mirror
from ctrforge.io.access import check_reachable
from ctrforge.io.manifest_checksum import CHECKSUM_KEY, is_edited
from ctrforge.io.paths import read_json
from ctrforge.io.transfer import copy_file, for_each_file

STAGING_PREFIX = ".incoming-"


class NewerFormatError(DataError, ModelError):
    """A stored folder was written by a later release of ctrforge, and is not damaged."""


@dataclass(frozen=True)
class Format:
    """One kind of stored folder, such as a model, with its newest version and its manifest's file name."""

    name: str
    version: int
    manifest_name: str
    # The error to raise for a damaged folder.
    error_type: type[CtrforgeError]
    # The suffix of files that are too large to checksum, and that carry checksums of their own.
    unchecked_suffix: str | None = None


@dataclass(frozen=True)
class StoredFolder:
    """A read-only view of a folder as its last commit left it.

    `manifest` is empty if ctrforge didn't write the folder.
    """

    root: Path
    format: Format
    manifest: dict[str, Any]
    # The staging folder of a commit whose files have not all moved into `root` yet.
    staging: Path | None = None

    @classmethod
    def open(cls, root: Path, format: Format) -> "StoredFolder":
        check_reachable(root)
        committed = committed_stagings(mirror.sync_listing(root), format)
        if committed:
            staging = committed[-1]
            return cls(root, format, read_manifest(staging / format.manifest_name, format), staging)
        file = root / format.manifest_name
        return cls(root, format, read_manifest(file, format) if os.path.exists(file) else {})

    @property
    def lacks_checksum(self) -> bool:
        """Whether the manifest is from the first release, so that only its entries can show an edit."""
        return CHECKSUM_KEY not in self.manifest

    def path(self, name: str) -> Path:
        """The path of one of the folder's files, which an unfinished commit may have left in staging."""
        if self.staging and (self.staging / name).is_file():
            return self.staging / name
        return self.root / name

    def verified(self, name: str) -> Path:
        """Checks a file's size and checksum against the manifest, and returns its path."""
        path = mirror.fetch(self.path(name))
        recorded = self.manifest["files"].get(name)
        try:
            if recorded is None:
                problem = f"is not listed in {self.format.manifest_name}"
            elif (size := path.stat().st_size) != recorded["bytes"]:
                problem = f"is damaged: it has {size:,} bytes, but was saved with {recorded['bytes']:,}"
            elif path.suffix != self.format.unchecked_suffix and checksum(path) != recorded.get("sha256"):
                problem = "is damaged: its checksum differs from the one it was saved with"
            else:
                return path
        except OSError as error:
            problem = f"can't be read: {error.strerror}"
        raise self.format.error_type(
            f"{path} {problem}.", f"Restore the {self.format.name}, or make it again."
        )

    def verified_files(self) -> dict[str, Path]:
        """Checks every file that the manifest lists, and returns their paths by name."""
        return for_each_file(self.verified, self.manifest["files"])

    def subfolder(self, name: str, format: Format) -> "StoredFolder":
        """Opens a stored folder that was committed inside this one, such as a model's workflow."""
        manifest = read_manifest(self.verified(f"{name}/{format.manifest_name}"), format)
        return StoredFolder(self.root / name, format, manifest, self.staging and self.staging / name)

    def copy_to(self, target: Path) -> None:
        """Verifies the folder's files, and copies them and the manifest into `target`."""
        files = {**self.verified_files(), self.format.manifest_name: self.path(self.format.manifest_name)}
        for_each_file(lambda name: copy_file(mirror.fetch(files[name]), target / name), files)

    @contextlib.contextmanager
    def reading_manifest(self) -> Iterator[dict[str, Any]]:
        """Yields the manifest, and reports a missing or mistyped entry as a damaged file."""
        try:
            yield self.manifest
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise self.format.error_type(
                f"{self.path(self.format.manifest_name)} is damaged ({type(error).__name__}: {error}). "
                f"Restore the {self.format.name}, or make it again."
            ) from None


def stagings(root: Path) -> list[Path]:
    """The staging folders in `root`, oldest first, whether or not they are committed."""
    return sorted(root.glob(f"{STAGING_PREFIX}*-*-*")) if os.path.isdir(root) else []


def hold_marker(staging: Path) -> Path:
    """The path of the marker file that keeps a staging folder uncommitted for as long as it exists."""
    return staging.parent.parent / f"{staging.name}.hold"


def is_committed(staging: Path, format: Format) -> bool:
    """Whether a staging folder has its manifest and no hold marker, and so is the current content."""
    has_manifest = os.path.exists(staging / format.manifest_name)
    return has_manifest and not os.path.exists(mirror.sync_listing(hold_marker(staging)))


def committed_stagings(root: Path, format: Format) -> list[Path]:
    return [staging for staging in stagings(root) if is_committed(staging, format)]


def holds_other_files(root: Path, format: Format) -> bool:
    """Whether `root` has content that no commit of this format put there."""
    visible = os.path.isdir(root) and any(not name.startswith(".") for name in os.listdir(root))
    return visible and not (root / format.manifest_name).exists() and not committed_stagings(root, format)


def check_version(file: Path, version: Any, format: Format) -> None:
    """Raises NewerFormatError if a file's format version is newer than this release reads."""
    if isinstance(version, int) and version > format.version:
        raise NewerFormatError(
            f"{file} has format version {version}, and this ctrforge reads up to {format.version}. "
            "Upgrade ctrforge."
        )


def read_manifest(file: Path, format: Format) -> dict[str, Any]:
    """Reads a manifest, and checks its format, its version, the shape of its file list and its checksum."""
    manifest = read_json(file, format.error_type)
    version, files = manifest.get("format_version"), manifest.get("files")
    check_version(file, version, format)
    is_ours = manifest.get("format") == format.name and isinstance(version, int)
    if not is_ours or not isinstance(files, dict) or not all(map(is_file_entry, files, files.values())):
        raise format.error_type(f"{file} is damaged, or not a {format.name}'s manifest. Check the folder.")
    if is_edited(manifest):
        raise edited_error(file, format)
    return manifest


def edited_error(file: Path, format: Format, sign: str = "its checksum") -> CtrforgeError:
    """The error for a manifest whose entries no longer match `sign`."""
    return format.error_type(
        f"{file} has been edited or damaged: its entries don't match {sign}.",
        f"Undo the edit, restore the {format.name}, or make it again.",
    )


def is_file_entry(name: str, entry: Any) -> bool:
    """Whether a manifest's entry gives a size, and names a path that stays inside the folder."""
    path = PurePosixPath(name)
    inside = bool(path.parts) and not path.is_absolute() and ".." not in path.parts
    return inside and isinstance(entry, dict) and isinstance(entry.get("bytes"), int)


def checksum(path: Path) -> str:
    """The SHA-256 of a file's content, in hex."""
    digest = hashlib.sha256()
    with open(mirror.fetch(path), "rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
