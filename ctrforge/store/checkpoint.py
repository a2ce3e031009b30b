"""Lists, adds and prunes a run's checkpoints.

A checkpoint is a model folder that also holds the training state. It is committed once it has its manifest.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrforge.errors import ModelError, OutputError
from ctrforge.io import mirror
from ctrforge.io.folder import NewerFormatError, StoredFolder, check_version
from ctrforge.io.ownership import listed_files, starts_as_record
from ctrforge.io.paths import read_json, write_json, writing
from ctrforge.io.staging import Staging
from ctrforge.io.transfer import file_names
from ctrforge.log import log
from ctrforge.store.model import CHECKPOINT_FORMAT, MODEL_FORMAT

STATE_FOLDER = "state"
BEST_FOLDER = "best"
# The second newest is kept in case the newest is damaged.
_CHECKPOINTS_KEPT = 2


@dataclass(frozen=True, order=True)
class Checkpoint:
    """The folder of one checkpoint, taken after `step` steps. Checkpoints sort by step."""

    step: int
    # A snapshot is a checkpoint that the user asked for. It is never pruned.
    is_snapshot: bool
    path: Path

    @property
    def is_committed(self) -> bool:
        return os.path.exists(self.path / MODEL_FORMAT.manifest_name)

    def record(self) -> dict[str, Any]:
        """Reads checkpoint.json, in which the trainer stored its own state beside the model."""
        file = StoredFolder.open(self.path, MODEL_FORMAT).verified(CHECKPOINT_FORMAT.manifest_name)
        record = read_json(file, ModelError)
        check_version(file, record.get("format_version"), CHECKPOINT_FORMAT)
        return record

    def added_files(self) -> list[str]:
        """The files that someone has put into the checkpoint's folder since it was committed."""
        listed = listed_files(self.path / MODEL_FORMAT.manifest_name, MODEL_FORMAT.name)
        return [name for name in file_names(self.path) if name not in listed] if listed else []

    def remove(self) -> None:
        """Deletes the checkpoint, but none of its `added_files`.

        The manifest goes first and checkpoint.json last, so what a crash leaves is uncommitted but
        recognisable.
        """
        marker = self.path / CHECKPOINT_FORMAT.manifest_name
        with writing(self.path):
            added = {self.path / name for name in self.added_files()}
            mirror.remove(self.path / MODEL_FORMAT.manifest_name)
            for file in list(self.path.rglob("*")):
                if file != marker and file not in added and not file.is_dir():
                    mirror.remove(file)
            if added:
                mirror.remove(marker)
            else:
                mirror.discard(self.path)


class CheckpointFolder:
    """The folder that holds a run's checkpoints, one subfolder for each."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def all(self) -> list[Checkpoint]:
        """Lists the checkpoints, newest first, including uncommitted ones. Other folders are ignored."""
        if not os.path.isdir(self.root):
            return []
        found = []
        for path in self.root.iterdir():
            match = re.fullmatch(r"(step|snapshot)-(\d{8,})", path.name)
            if match and _is_ours(path):
                found.append(Checkpoint(int(match[2]), match[1] == "snapshot", path))
        return sorted(found, reverse=True)

    def newest_whole(self) -> Checkpoint | None:
        """The newest checkpoint whose files all pass verification, or None if none is committed.

        Raises ModelError if every committed checkpoint is damaged.
        """
        committed = [checkpoint for checkpoint in self.all() if checkpoint.is_committed]
        for checkpoint in committed:
            try:
                checkpoint.record()
                StoredFolder.open(checkpoint.path, MODEL_FORMAT).verified_files()
                return checkpoint
            except NewerFormatError:
                raise
            except ModelError as error:
                log.warning(f"passing over a checkpoint: {error.cause}")
        if committed:
            raise ModelError(f"every checkpoint in {self.root} is damaged. Restore one, or pass --restart.")
        return None

    @contextlib.contextmanager
    def adding(
        self, step: int, is_snapshot: bool, record: dict[str, Any], has_average: bool = False
    ) -> Iterator[Staging]:
        """Yields a Staging for a new checkpoint, and afterwards prunes old checkpoints.

        The caller writes the files and calls `seal`. A failure leaves the other checkpoints as they were.
        """
        new = Checkpoint(step, is_snapshot, self.root / f"{'snapshot' if is_snapshot else 'step'}-{step:08}")
        marker = new.path / CHECKPOINT_FORMAT.manifest_name
        if new in self.all():  # a damaged checkpoint of the same step
            new.remove()
        if os.path.exists(new.path):
            raise OutputError(f"{new.path} is in the way, and is no checkpoint of ctrforge's. Move it away.")
        with writing(new.path):
            new.path.mkdir(parents=True)
            try:
                version = {"format": CHECKPOINT_FORMAT.name, "format_version": 2 if has_average else 1}
                write_json(marker, {**version, **record})
                mirror.publish(marker)
                yield Staging(new.path, MODEL_FORMAT, new.path)
            finally:
                if not new.is_committed:
                    with contextlib.suppress(OutputError):  # the next run removes what is left
                        new.remove()
        for old in [checkpoint for checkpoint in self.all() if checkpoint.step <= step][_CHECKPOINTS_KEPT:]:
            if not old.is_snapshot:
                old.remove()


def _is_ours(path: Path) -> bool:
    """Whether a folder is a whole or partial checkpoint of ctrforge's, or holds no files at all."""
    marker = path / CHECKPOINT_FORMAT.manifest_name
    if starts_as_record(marker, CHECKPOINT_FORMAT.name) and marker.stat().st_size:
        return True
    if marker.name in (listed_files(path / MODEL_FORMAT.manifest_name, MODEL_FORMAT.name) or ()):
        return True
    # A kill can leave the marker empty, and it is the first file that is written.
    return path.is_dir() and all(
        name == marker.name and not marker.stat().st_size for name in file_names(path)
    )
