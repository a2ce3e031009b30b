"""Writes checkpoints. A failure costs that checkpoint and a warning, and uploads run beside training."""

import contextlib
import copy
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ctrforge.engines.interface import Learner
from ctrforge.errors import cause_of
from ctrforge.io.paths import is_in_bucket, writing
from ctrforge.io.scratch import local_scratch
from ctrforge.io.staging import Staging
from ctrforge.io.transfer import copy_file, link_file
from ctrforge.log import log
from ctrforge.store.checkpoint import CheckpointFolder
from trainer.saving.kept_model import KeptModel


class CheckpointWriter(contextlib.ExitStack):
    """A checkpoint for a bucket is written to the local disk, from which a thread uploads it.

    Use it in a `with` block, whose end waits for the last upload.
    """

    def __init__(
        self, folder: CheckpointFolder, kept: KeptModel, description: dict[str, Any], step: int
    ) -> None:
        super().__init__()
        # The step of the newest checkpoint that is whole in the folder.
        self.saved_step = step
        self._folder, self._kept, self._description = folder, kept, description
        self._upload: Future[None] | None = None
        self._outbox: Path | None = None
        if is_in_bucket(folder.root):
            self._outbox = self.enter_context(local_scratch()) / "checkpoint"
            self._uploader = self.enter_context(ThreadPoolExecutor(1, "ctrforge-checkpoint"))

    @property
    def is_uploading(self) -> bool:
        return self._upload is not None and not self._upload.done()

    def wait(self) -> None:
        """Returns once the latest checkpoint has been uploaded, or has failed."""
        if self._upload:
            self._upload.result()

    def save(self, learner: Learner, step: int, is_snapshot: bool, record: dict[str, Any]) -> None:
        """Waits for the upload of the checkpoint before, so that the local disk holds only one."""
        if (outbox := self._outbox) is None:
            return self._commit(
                step, is_snapshot, record, lambda new: self._write(learner, new.path, copy_file)
            )
        self.wait()
        with _warning_of_failure(step), contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, outbox, ignore_errors=True)
            with writing(outbox):
                outbox.mkdir()
                self._write(learner, outbox, link_file)
            # A copy of the record, because training goes on to change the original.
            arguments = outbox, step, is_snapshot, copy.deepcopy(record)
            self._upload = self._uploader.submit(self._upload_from, *arguments)
            cleanup.pop_all()

    def _write(self, learner: Learner, folder: Path, transfer: Callable[[Path, Path], None]) -> None:
        learner.save_checkpoint(folder, self._kept.files)
        for name, file in self._kept.places_in_checkpoint().items():
            transfer(file, folder / name)

    def _upload_from(self, outbox: Path, step: int, is_snapshot: bool, record: dict[str, Any]) -> None:
        self._commit(step, is_snapshot, record, lambda new: new.add(outbox))
        shutil.rmtree(outbox, ignore_errors=True)

    def _commit(
        self, step: int, is_snapshot: bool, record: dict[str, Any], fill: Callable[[Staging], None]
    ) -> None:
        with _warning_of_failure(step):
            with self._folder.adding(step, is_snapshot, record) as new:
                fill(new)
                new.seal(self._description)
            self.saved_step = step
            log.info(f"step {step:>6}  saved {new.path}")


@contextlib.contextmanager
def _warning_of_failure(step: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(f"no checkpoint was saved at step {step}: {cause_of(error)}")
