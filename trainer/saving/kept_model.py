"""Holds a run's best or last weights on a local disk, until the final model is committed."""

import contextlib
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from ctrforge.data.schema import Provenance, Schema
from ctrforge.engines.interface import Learner
from ctrforge.errors import ModelError, OutputError, cause_of
from ctrforge.io.paths import writing
from ctrforge.io.transfer import copy_file, file_names
from ctrforge.log import log
from ctrforge.store.calibration import Calibration, write_calibrated
from ctrforge.store.checkpoint import BEST_FOLDER, Checkpoint
from ctrforge.store.model import WORKFLOW_FOLDER, FreshModel
from ctrforge.store.weights import ModelFiles


class KeptModel:
    """A local folder with the weights that the run will save (see --keep), and their workflow.

    A file in `folder` may be replaced but is never rewritten, so it is safe to make hard links to it.
    """

    def __init__(
        self,
        work: Path,
        files: ModelFiles,
        schema: Schema,
        provenance: Provenance,
        make_fallback: Callable[[], Path],
        negative_rate: float = 1.0,
    ) -> None:
        """Makes the folder under `work`.

        `make_fallback` returns a folder on another disk, to which the model moves if `work` can't be written.
        `negative_rate` is the share of the negatives that the training data has kept.
        """
        self._make_fallback: Callable[[], Path] | None = make_fallback
        self.folder = work / "model"
        # Each save is written here first, so that a failure can't damage the weights that are kept.
        self.attempt = work / "attempt"
        self.attempted_step = 0
        # Why the latest save failed, if it did.
        self.failure: Exception | None = None
        self.files = files
        self._negative_rate = negative_rate
        self._schema = schema
        self._provenance = provenance
        self.folder.mkdir()

    @property
    def has_weights(self) -> bool:
        return (self.folder / self.files.graph).exists()

    def open(self, folder: Path | None = None) -> FreshModel:
        """Opens the kept weights as a model, or those that the engine has written into `folder`."""
        return FreshModel(folder or self.folder, self.files, self._schema, self._provenance)

    def correct(self, folder: Path) -> None:
        """Corrects the model that the engine has written into `folder`, if its negatives were downsampled."""
        if self._negative_rate != 1:
            files = self.files
            correction = [Calibration(shift=math.log(self._negative_rate))]
            write_calibrated(folder / files.graph, folder / files.dense, correction, folder, files)

    def save(self, learner: Learner, step: int) -> bool:
        """Replaces the kept weights with the learner's. Returns False if they could not be saved."""
        self.attempted_step = step
        self.failure = self._try_to_save(learner)
        if isinstance(self.failure, OutputError):
            self._move_to_fallback()
        if self.failure:  # try once more, as the cause may have been temporary
            self.failure = self._try_to_save(learner)
        if self.failure and not self._attempt_opens():
            log.warning(f"the model of step {step} could not be saved: {cause_of(self.failure)}")
            return False
        if self.failure:
            log.warning(f"the model of step {step} opens, but failed a check: {cause_of(self.failure)}")
        # After a failed save, an engine leaves its optimizer's dumps too.
        for name in self._weight_names(self.attempt):
            (self.folder / name).parent.mkdir(exist_ok=True)
            os.replace(self.attempt / name, self.folder / name)
        return True

    def _move_to_fallback(self) -> None:
        """Moves the kept model to another disk, because a write failed. This is tried only once."""
        make_fallback = self._make_fallback
        if make_fallback is None:
            return
        self._make_fallback = None
        with contextlib.suppress(OSError, OutputError):
            folder = make_fallback() / "model"
            folder.mkdir()
            for name in file_names(self.folder):
                copy_file(self.folder / name, folder / name)
            shutil.rmtree(self.attempt, ignore_errors=True)
            self.folder = folder
            self.attempt = folder.with_name("attempt")

    def _try_to_save(self, learner: Learner) -> Exception | None:
        """Saves the learner's weights into the `attempt` folder. Returns the exception if that fails."""
        try:
            shutil.rmtree(self.attempt, ignore_errors=True)
            with writing(self.attempt):
                self.attempt.mkdir()
                learner.save(self.attempt, self.files)
            self.correct(self.attempt)
        except Exception as error:
            return error
        return None

    def _attempt_opens(self) -> bool:
        """Whether the files in the `attempt` folder open as a model whose tables all have rows."""
        try:
            self.correct(self.attempt)  # the failure may have come before the correction
            tables = self.open(self.attempt).weights(mapped=True).tables
        except (ModelError, OutputError):
            return False
        return all(len(table.keys) for table in tables)

    def restore_best(self, checkpoint: Checkpoint) -> None:
        """Copies back the weights that the run was keeping when it saved the checkpoint, if any."""
        for name in file_names(checkpoint.path / BEST_FOLDER):
            copy_file(checkpoint.path / BEST_FOLDER / name, self.folder / name)

    def restore_latest(self, checkpoint: Checkpoint) -> None:
        """Replaces the kept weights with the weights at the checkpoint's step."""
        for name in self._weight_names(checkpoint.path):
            copy_file(checkpoint.path / name, self.folder / name)

    def _weight_names(self, folder: Path) -> list[str]:
        """The names of the files in `folder` that hold a model's graph and weights."""
        files = self.files
        tables = len(self.open(folder).graph.tables)
        wanted = {files.graph, files.dense, files.statistics, *map(files.table, range(tables))}
        return [name for name in file_names(folder) if name.partition("/")[0] in wanted]

    def checkpoint_files(self) -> dict[str, Path]:
        """Maps the name that each of the kept model's files has in a checkpoint to that file."""
        return {
            name if name.startswith(f"{WORKFLOW_FOLDER}/") else f"{BEST_FOLDER}/{name}": self.folder / name
            for name in file_names(self.folder)
        }
