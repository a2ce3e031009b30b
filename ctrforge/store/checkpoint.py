"""A folder of checkpoints. Each is a model folder with more files, and counts once it has its manifest."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrforge.errors import ModelError, OutputError
from ctrforge.io import mirror
from ctrforge.io.folder import Format, NewerFormatError, StoredFolder, check_version
from ctrforge.io.paths import read_json, write_json, writing
from ctrforge.io.staging import Staging
from ctrforge.log import log
from ctrforge.store.model import MODEL_FORMAT

CHECKPOINT_FORMAT = Format("checkpoint", 1, "checkpoint.json", ModelError)
STATE_FOLDER = "state"
BEST_FOLDER = "best"
# The second is there in case the first is damaged.
_KEPT = 2


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    # Asked for by the user, and so never pruned.
    is_snapshot: bool
    path: Path

    @property
    def is_committed(self) -> bool:
        return os.path.exists(self.path / MODEL_FORMAT.manifest_name)

    def record(self) -> dict[str, Any]:
        """What the trainer stored beside the model."""
        file = StoredFolder.open(self.path, MODEL_FORMAT).verified(CHECKPOINT_FORMAT.manifest_name)
        record = read_json(file, ModelError)
        check_version(file, record.get("format_version"), CHECKPOINT_FORMAT)
        return record

    def remove(self) -> None:
        """In such an order that what a crash leaves is uncommitted, and still known to be ours."""
        marker = self.path / CHECKPOINT_FORMAT.manifest_name
        with writing(self.path):
            mirror.remove(self.path / MODEL_FORMAT.manifest_name)
            for file in list(self.path.rglob("*")):
                if file != marker and not file.is_dir():
                    mirror.remove(file)
            mirror.discard(self.path)


class CheckpointFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def all(self) -> list[Checkpoint]:
        """Newest first, unfinished ones included. Another program's folders are passed over."""
        found = []
        for path in self.root.iterdir() if os.path.isdir(self.root) else ():
            if (match := re.fullmatch(r"(step|snapshot)-(\d{8,})", path.name)) and _is_ours(path):
                found.append(Checkpoint(int(match[2]), match[1] == "snapshot", path))
        return sorted(found, reverse=True)

    def newest_whole(self) -> Checkpoint | None:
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
    def adding(self, step: int, is_snapshot: bool, record: dict[str, Any]) -> Iterator[Staging]:
        """Write the files, then `seal`. A failure leaves the other checkpoints as they were."""
        new = Checkpoint(step, is_snapshot, self.root / f"{'snapshot' if is_snapshot else 'step'}-{step:08}")
        marker = new.path / CHECKPOINT_FORMAT.manifest_name
        if new in self.all():  # a damaged one
            new.remove()
        if os.path.exists(new.path):
            raise OutputError(f"{new.path} is in the way, and is no checkpoint of ctrforge's. Move it away.")
        with writing(new.path):
            new.path.mkdir(parents=True)
            try:
                version = {"format": CHECKPOINT_FORMAT.name, "format_version": CHECKPOINT_FORMAT.version}
                write_json(marker, {**version, **record})
                mirror.publish(marker)
                yield Staging(new.path, MODEL_FORMAT, new.path)
            finally:
                if not new.is_committed:
                    with contextlib.suppress(OutputError):  # the next start finishes it
                        new.remove()
        for old in [checkpoint for checkpoint in self.all() if checkpoint.step <= step][_KEPT:]:
            if not old.is_snapshot:
                old.remove()


def _is_ours(path: Path) -> bool:
    if os.path.exists(path / CHECKPOINT_FORMAT.manifest_name):
        return True
    with contextlib.suppress(ModelError):
        if CHECKPOINT_FORMAT.manifest_name in StoredFolder.open(path, MODEL_FORMAT).manifest.get("files", ()):
            return True
    return path.is_dir() and not any(file.is_file() for file in path.rglob("*"))
