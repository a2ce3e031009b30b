"""A trial save and load after a run's first step, so that what would fail at the end fails at the start."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ctrforge.engines.interface import Engine, Learner, TrainConfig
from ctrforge.errors import EngineError, OutputError, cause_of
from ctrforge.io.paths import writing
from ctrforge.log import log
from ctrforge.loop import Callback, Progress
from trainer.saving.kept_model import KeptModel


@dataclass
class Preflight(Callback):
    """Checks after `step` that the model can be saved, validated, loaded and scored.

    A resumed run is past that step, and has already saved and loaded a checkpoint.
    """

    engine: Engine
    learner: Learner
    kept: KeptModel
    config: TrainConfig
    step: int

    def after_steps(self, progress: Progress) -> None:
        if progress.step != self.step:
            return
        log.info("checking that the model can be saved, loaded and scored")
        try:
            self._save(self.kept.attempt)
            self.kept.correct(self.kept.attempt)
            self.learner.try_validation()
            if self.engine.can_score:
                with _tolerate_out_of_memory():
                    self._score(self.kept.attempt)
        except Exception as error:
            error_class = OutputError if isinstance(error, OutputError) else EngineError
            raise error_class(
                f"a trial save and load failed, as it would have after training: {cause_of(error)} "
                "To train all the same, pass --preflight false."
            ) from error
        finally:
            shutil.rmtree(self.kept.attempt, ignore_errors=True)

    def _save(self, folder: Path) -> None:
        """Saves a trial checkpoint. If that fails, saves the weights alone, and warns about resuming."""
        try:
            with writing(_emptied(folder)):
                self.learner.save_checkpoint(folder, self.kept.files)
        except Exception as error:
            with writing(_emptied(folder)):
                self.learner.save(folder, self.kept.files)
            log.warning(
                f"a trial checkpoint failed, so this run may not be able to resume: {cause_of(error)}"
            )

    def _score(self, folder: Path) -> None:
        """Loads the model in `folder`, and scores one batch of validation rows with it."""
        # One file is enough, and an engine may have to copy what it is given.
        valid = self.config.valid
        first_file = replace(valid, parts=(next(part for part in valid.parts if part.rows),))
        with contextlib.closing(self.engine.load(self.kept.open(folder))) as scorer:
            list(scorer.score(first_file, self.config.eval_rows // self.engine.gpu_count, max_batches=1))


@contextlib.contextmanager
def _tolerate_out_of_memory() -> Iterator[None]:
    """Turns the GPU's running out of memory in a `with` block into a warning.

    The final scoring runs after training has freed the GPU, so it may fit where the trial does not.
    """
    try:
        yield
    except EngineError as error:
        if "out of memory" not in str(error.__cause__).lower():  # CUDA's own words
            raise
        log.warning(
            "the GPU has no room for a trial scoring beside training, so scoring is first tried at the end."
        )


def _emptied(folder: Path) -> Path:
    """Makes `folder` a new, empty folder, and returns it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder
