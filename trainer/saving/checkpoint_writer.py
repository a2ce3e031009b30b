"""Writes a run's checkpoints.

A failed checkpoint gives a warning and does not stop the run. Uploads run in the background.
"""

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
    """Saves checkpoints into the checkpoint folder, which may be in a bucket.

    A checkpoint for a bucket is written to the local disk, from which a thread uploads it.

    Use it in a `with` block, whose end waits for the last upload.
    """

    def __init__(
        self, folder: CheckpointFolder, kept: KeptModel, description: dict[str, Any], step: int
    ) -> None:
        super().__init__()
        # The step of the newest checkpoint that is complete in the folder.
        self.saved_step = step
        self._folder = folder
        self._kept = kept
        self._description = description
        self._upload: Future[None] | None = None
        self._upload_folder: Path | None = None
        if is_in_bucket(folder.root):
            self._upload_folder = self.enter_context(local_scratch()) / "checkpoint"
            self._uploader = self.enter_context(ThreadPoolExecutor(1, "ctrforge-checkpoint"))

    @property
    def is_uploading(self) -> bool:
        return self._upload is not None and not self._upload.done()

    def wait(self) -> None:
        """Returns once the latest checkpoint has been uploaded, or has failed."""
        if self._upload:
            self._upload.result()

    def save(self, learner: Learner, step: int, is_snapshot: bool, record: dict[str, Any]) -> None:
        """Saves a checkpoint of the learner at `step`, with `record` as the trainer's own state.

        It first waits for the previous upload, so that the local disk holds only one checkpoint.
        """
        if (upload_folder := self._upload_folder) is None:
            return self._commit(
                step, is_snapshot, record, lambda staging: self._write(learner, staging.path, copy_file)
            )
        self.wait()
        with _warn_on_failure(step), contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, upload_folder, ignore_errors=True)
            with writing(upload_folder):
                upload_folder.mkdir()
                self._write(learner, upload_folder, link_file)
            # A copy of the record, because training goes on to change the original.
            frozen_record = copy.deepcopy(record)
            self._upload = self._uploader.submit(
                self._upload_from, upload_folder, step, is_snapshot, frozen_record
            )
            cleanup.pop_all()

    def _write(self, learner: Learner, folder: Path, transfer: Callable[[Path, Path], None]) -> None:
        """Writes the learner's state into `folder`, and adds the kept model's files with `transfer`."""
        learner.save_checkpoint(folder, self._kept.files)
        self._kept.correct(folder)  # a checkpoint opens as a model
        for name, file in self._kept.checkpoint_files().items():
            transfer(file, folder / name)

    def _upload_from(self, upload_folder: Path, step: int, is_snapshot: bool, record: dict[str, Any]) -> None:
        """Commits a checkpoint from a local folder to the bucket, and then removes that folder."""
        self._commit(step, is_snapshot, record, lambda staging: staging.add(upload_folder))
        shutil.rmtree(upload_folder, ignore_errors=True)

    def _commit(
        self, step: int, is_snapshot: bool, record: dict[str, Any], fill: Callable[[Staging], None]
    ) -> None:
        """Adds a checkpoint to the checkpoint folder. `fill` puts its files into the staging area."""
        with _warn_on_failure(step):
            has_average = "ema_decay" in record["identity"]
            with self._folder.adding(step, is_snapshot, record, has_average) as staging:
                fill(staging)
                staging.seal(self._description)
            self.saved_step = step
            log.info(f"step {step:>6}  saved {staging.path}")


@contextlib.contextmanager
def _warn_on_failure(step: int) -> Iterator[None]:
    """Turns any exception in a `with` block into a warning that the checkpoint was not saved."""
    try:
        yield
    except Exception as error:
        log.warning(f"no checkpoint was saved at step {step}: {cause_of(error)}")
