"""Replaces a folder's content so that a crash at any moment leaves the old or the new one, whole.

Bucket mounts have no locks and no atomic directory rename. So files are written into a hidden staging
folder, and the manifest, written last, commits them. They then move up one by one; until the manifest has
followed them, readers look for each file in the staging folder first. Sibling folders that must change
together are held back by one file, whose removal commits them all.
"""

import contextlib
import fcntl
import hashlib
import os
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ctrforge.errors import OutputError
from ctrforge.io import mirror
from ctrforge.io.folder import (
    STAGING_PREFIX,
    Format,
    StoredFolder,
    checksum,
    committed_stagings,
    hold_marker,
    is_committed,
    read_manifest,
    stagings,
)
from ctrforge.io.manifest_checksum import with_checksum
from ctrforge.io.output_file import copy_permissions, is_running
from ctrforge.io.ownership import check_not_stored, check_replaceable, listed_files
from ctrforge.io.paths import write_json, writing
from ctrforge.io.transfer import file_names, for_each_file, link_file

# What a manifest says of each file, by its name: its size and checksum.
Entries = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Staging:
    """A hidden folder that collects new content for `root`.

    Write files under `path`, or `add` them, and then `commit`.
    """

    root: Path
    format: Format
    path: Path
    # The manifest's entries for files that are known to be stored, and so need not be read back.
    _stored: Entries = field(default_factory=dict)

    def add(self, source: Path) -> None:
        """Stages the files of a local folder. They may be hard-linked, so don't write to them later."""

        def store(name: str) -> dict[str, Any]:
            link_file(source / name, self.path / name)
            mirror.publish(self.path / name)
            return self._entry(source / name)

        self._stored.update(for_each_file(store, file_names(source)))

    def keep(self, files: Entries) -> None:
        """Carries the last commit's files over into this commit, except any that `add` later replaces."""
        if StoredFolder.open(self.root, self.format).manifest.get("files") != files:
            raise OutputError(f"another process has replaced {self.root}. Give each run its own folder.")
        self._stored.update(files)

    def commit(self, content: dict[str, Any]) -> Entries:
        """Makes the staged files the content of `root`, and returns their manifest entries.

        `content` holds the manifest's other entries.
        """
        files = self.seal(content)
        _finish_commits(self.root, self.format)
        return files

    def seal(self, content: dict[str, Any]) -> Entries:
        """Writes the manifest, which commits the staged files, without moving them into `root`.

        A new folder that is its own `root`, as a checkpoint is, needs nothing more.
        """
        written = [name for name in file_names(self.path) if name not in self._stored]
        entries = {**self._stored, **for_each_file(lambda name: self._entry(self.path / name), written)}
        files = {name: entries[name] for name in sorted(entries, key=Path)}
        manifest = {
            "format": self.format.name,
            "format_version": self.format.version,
            **content,
            "files": files,
        }
        if self.path != self.root:
            check_replaceable(self.root, self.format, files)
        draft = self.path / f"{self.format.manifest_name}.draft"
        write_json(draft, with_checksum(manifest))
        for_each_file(lambda name: mirror.publish(self.path / name), [*written, draft.name])
        mirror.move(draft, self.path / self.format.manifest_name)
        return files

    def _entry(self, file: Path) -> dict[str, Any]:
        digest = {} if file.suffix == self.format.unchecked_suffix else {"sha256": checksum(file)}
        return {"bytes": file.stat().st_size, **digest}


def _staging_name(owner: str | None) -> str:
    """A unique name for a staging folder, made of the time, process id, host and a hash of `owner`."""
    tag = f"+{hashlib.sha256(os.fsencode(owner)).hexdigest()[:12]}" if owner else ""
    return f"{STAGING_PREFIX}{time.time_ns()}-{os.getpid()}-{socket.gethostname()}{tag}"


def check_writable(folder: Path) -> None:
    """Creates a folder, and writes a probe file, because creating a folder in a bucket never fails."""
    probe = folder / ".ctrforge-probe"  # a fixed name, so that the next run removes a killed run's
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            probe.write_bytes(b"\n")
            mirror.publish(probe)
        finally:
            mirror.remove(probe)


@contextlib.contextmanager
def replacing(root: Path, format: Format, owner: str | None = None) -> Iterator[Staging]:
    """Yields a Staging for new content of `root`. Leaving without a commit leaves `root` as it was.

    `owner` names a task that never runs twice at once, such as a Vertex AI job. Anything that the same owner
    staged earlier and did not commit, on any machine, is deleted.
    """
    with _staged(root, format, _staging_name(owner)) as staging:
        yield staging


@contextlib.contextmanager
def _staged(root: Path, format: Format, name: str) -> Iterator[Staging]:
    """Creates the staging folder `name` in `root`, after cleaning up what earlier crashes left."""
    path = mirror.sync_listing(root) / name
    with removed_if_left_empty(root):
        try:
            with writing(root):
                check_replaceable(root, format, [])
                check_not_stored(root / format.manifest_name, below=root)
                root.mkdir(parents=True, exist_ok=True)
                _finish_commits(root, format)
                _drop_abandoned(root, format, name.partition("+")[2])
                path.mkdir()
                check_writable(path)
                yield Staging(root, format, path)
        finally:
            _drop_unless_committed(path, format)


@contextlib.contextmanager
def removed_if_left_empty(root: Path) -> Iterator[None]:
    """On exit, removes `root` and any of its parents that were created meanwhile and are empty."""
    created = [folder for folder in [root, *root.parents] if not os.path.exists(folder)]
    try:
        yield
    finally:
        for folder in created:
            with contextlib.suppress(OSError):  # it stays if anything is in it
                folder.rmdir()


@contextlib.contextmanager
def replacing_together(
    parent: Path, formats: Mapping[str, Format], owner: str | None = None
) -> Iterator[dict[str, Staging]]:
    """Yields a Staging for each named folder in `parent`, to be committed by `commit_together`."""
    name = _staging_name(owner)
    with contextlib.ExitStack() as stack:
        yield {
            key: stack.enter_context(_staged(parent / key, format, name)) for key, format in formats.items()
        }


def commit_together(siblings: Mapping[str, Staging], contents: Mapping[str, dict[str, Any]]) -> None:
    """Commits several sibling folders atomically. `contents` has each one's manifest entries."""
    hold = hold_marker(next(iter(siblings.values())).path)
    hold.touch()
    mirror.publish(hold)
    for key, staging in siblings.items():
        staging.seal(contents[key])
    mirror.remove(hold)
    for staging in siblings.values():
        _finish_commits(staging.root, staging.format)


def recover(root: Path, format: Format) -> None:
    """Finishes any commit that a crash interrupted, and deletes what dead processes had only staged."""
    if committed_stagings(root, format):
        with writing(root):
            _finish_commits(root, format)
    with contextlib.suppress(OSError):  # a folder that is read-only still has its content
        _drop_abandoned(root, format, owner_tag="")


def _finish_commits(root: Path, format: Format) -> None:
    """Moves the files of every committed staging folder into `root`, including any that a crash left.

    Where the file system has locks, a lock keeps the moves of two writers apart.
    """
    descriptor = os.open(root, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        for staging in committed_stagings(root, format):
            _promote(staging, root, format)
    finally:
        os.close(descriptor)


def _drop_abandoned(root: Path, format: Format, owner_tag: str) -> None:
    """Deletes the uncommitted staging folders of dead processes on this host, and of the same owner."""
    for staging in stagings(root):
        name, _, tag = staging.name.partition("+")
        _, _, process, host = name.split("-", 3)
        has_died = host == socket.gethostname() and process.isdigit() and not is_running(int(process))
        if has_died or (tag and tag == owner_tag):
            _drop_unless_committed(staging, format)


def _drop_unless_committed(staging: Path, format: Format) -> None:
    """Deletes an uncommitted staging folder, and its hold marker once no sibling needs that."""
    if not is_committed(staging, format):
        if os.path.exists(staging / format.manifest_name):  # it would commit once the hold marker is gone
            mirror.remove(staging / format.manifest_name)
        mirror.discard(staging)
    hold = hold_marker(staging)
    if os.path.exists(hold):
        is_needed = any((sibling / staging.name).exists() for sibling in hold.parent.iterdir())
        if not is_needed:
            mirror.remove(hold)


def _promote(staging: Path, root: Path, format: Format) -> None:
    """Moves a committed staging folder's files into `root`, deletes outdated ones, and moves the manifest
    last.
    """
    new_files = read_manifest(staging / format.manifest_name, format)["files"]
    old_files = listed_files(root / format.manifest_name, format.name) or set()
    for name in [*new_files, format.manifest_name]:
        copy_permissions(root / name, staging / name)
    for name in new_files:
        if (staging / name).exists():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            mirror.move(staging / name, root / name)
    for name in old_files - {*new_files, format.manifest_name}:
        mirror.remove(root / name)
        for parent in PurePosixPath(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (root / parent).rmdir()
    mirror.move(staging / format.manifest_name, root / format.manifest_name)
    mirror.discard(staging)
