"""Trains, checkpoints, resumes, saves and scores one model, and checks each step by the files it left.

The trainer carries on after many failures, so an exit code of 0 proves little.
"""

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from ctrforge.data.generator import generate
from ctrforge.engines.diagnosis import FAILED_SELF_CHECK, Finding
from ctrforge.errors import ModelError
from ctrforge.io.folder import StoredFolder
from ctrforge.store.checkpoint import CheckpointFolder
from ctrforge.store.model import EVENTS_FILE, MODEL_FORMAT
from trainer.doctor import reference
from trainer.doctor.children import ChildResult, ChildRunner
from trainer.doctor.machine import EngineFacts
from trainer.doctor.steps import REPORT_IT, StepLog
from trainer.finishing import AWAITS_SCORING

STAGES = ("train", "checkpoint", "resume", "save", "score")
_BATCH_ROWS = 256
_VALIDATION_BATCHES = 16
_LR = 0.005
# Learning is checked one step before the checkpoint, so that a failed save isn't taken for failed training.
_EVALUATED_STEP = 80
_SAVED_STEP = _EVALUATED_STEP + 1
_RESUMED_STEP = _SAVED_STEP + 1
# Guessing gives 0.50 with a standard deviation of 0.01, and sound runs give about 0.7.
_MIN_AUC = 0.62
_METRIC_TOLERANCE = 2e-3
_SCORE_TOLERANCE = 1e-3
# One step of Adam moves no weight by more than a few times the learning rate.
_LARGEST_STEP = 10 * _LR
_FREE_SPACE = "Check the free space under $TMPDIR."


class _Failure(Exception):
    """A step's work is missing or wrong. The arguments are the cause and the remedy."""


def step_names(model: str) -> list[str]:
    """The names of one model's steps in the doctor's report."""
    return [f"{model} {stage}" for stage in STAGES]


def batch_rows(engine: EngineFacts) -> int:
    """The batch size of the doctor's runs, rounded up to divide among the GPUs."""
    return math.ceil(_BATCH_ROWS / engine.gpu_count) * engine.gpu_count


def prepare_data(children: ChildRunner, engine: EngineFacts, steps: StepLog) -> bool:
    """Generates and preprocesses rows into `data/` in the children's folder. Returns whether it worked.

    The validation rows fill whole batches, as HugeCTR needs.
    """
    rows = {"train": _RESUMED_STEP * batch_rows(engine), "valid": _VALIDATION_BATCHES * batch_rows(engine)}
    for seed, (name, count) in enumerate(rows.items()):
        generate(rows=count, output=children.folder / f"{name}.tsv", seed=seed)
    outcome = children.ctrforge(
        "preprocess", "--preset=criteo", "--train=train.tsv", "--valid=valid.tsv", "--output=data"
    )
    if not outcome.succeeded:
        return steps.add(Finding("preprocess", "failed", outcome.exit_description, REPORT_IT), outcome)
    detail = f"{rows['train']:,} generated rows for training and {rows['valid']:,} for validation"
    return steps.add(Finding("preprocess", "ok", detail))


@dataclass(frozen=True)
class ModelCheck:
    """The doctor's five steps for one built-in model: train, checkpoint, resume, save and score."""

    model: str
    engine: EngineFacts
    engine_flags: list[str]
    children: ChildRunner
    steps: StepLog
    preflight: bool = False

    def run(self) -> None:
        """Records each of the five steps, skipping those that an earlier failure makes pointless."""
        names = step_names(self.model)
        train, checkpoint, resume, save, score = names
        first = self._train(_SAVED_STEP, self._saved)
        if not self._record_step(train, first, self._check_learning):
            return self.steps.skip(names[1:], "training failed")
        # The resumed run rewrites the event log, so this is read first.
        validation = self._event("validation", _SAVED_STEP)

        if self._record_step(checkpoint, first, self._check_checkpoint):
            second = self._train(_RESUMED_STEP, self._folder / "resumed")
            self._record_step(resume, second, lambda: self._check_resume(first, second))
        elif validation is None:
            return self.steps.skip(names[2:], "the run ended at its checkpoint")
        else:
            self.steps.skip([resume], "there is no checkpoint")

        if not self._record_step(save, first, lambda: self._check_saved_model(first, validation)):
            return self.steps.skip([score], "there is no sound model")
        if not first.succeeded:  # the run failed in its final scoring
            self.steps.add(
                Finding(score, "failed", f"after saving, {first.exit_description}", REPORT_IT), first
            )
        elif not self.engine.can_score:
            remedy = "Score with the portable image, which reads the same files."
            self.steps.add(Finding(score, "warning", "this engine can't score saved models here", remedy))
        else:
            self._record_step(score, self._predict(), self._check_scores)

    @property
    def _folder(self) -> Path:
        return self.children.folder / self.model

    @property
    def _saved(self) -> Path:
        return self._folder / "saved"

    @property
    def _checkpoints(self) -> Path:
        return self._folder / "checkpoints"

    def _train(self, last_step: int, model_dir: Path) -> ChildResult:
        """Runs `ctrforge train` up to `last_step`, with a snapshot at that step."""
        return self.children.ctrforge(
            "train",
            *self.engine_flags,
            "--train_data=data/train",
            "--valid_data=data/valid",
            f"--model={self.model}",
            f"--batch_size={batch_rows(self.engine)}",
            f"--lr={_LR}",
            f"--max_iter={last_step}",
            f"--snapshot_interval={last_step}",
            "--keep=last",
            f"--eval_interval={_EVALUATED_STEP}",
            f"--preflight={self.preflight}",
            f"--model_dir={model_dir}",
            f"--checkpoint_dir={self._checkpoints}",
        )

    def _predict(self) -> ChildResult:
        """Runs `ctrforge predict` with the saved model on the validation data."""
        files = [f"--model_dir={self._saved}", f"--output={self._folder / 'scores.parquet'}"]
        # With this batch size the last batch is partly empty, as it is with most data.
        return self.children.ctrforge(
            "predict", *self.engine_flags, *files, "--data=data/valid", "--batch_size=1000"
        )

    def _record_step(self, name: str, outcome: ChildResult, check: Callable[[], str]) -> bool:
        """Runs a step's check, records the result, and returns whether the step passed.

        `check` returns a description of what it found, or raises `_Failure`.
        """
        try:
            detail = check()
        except _Failure as failure:
            detail, remedy = failure.args
        else:
            fallback = outcome.last_message("warning", containing=FAILED_SELF_CHECK)
            if fallback and name.endswith(("train", "score")):  # the steps between would repeat it
                return self.steps.add(Finding(name, "warning", f"{detail}, but {fallback}", REPORT_IT))
            return self.steps.add(Finding(name, "ok", detail))
        if not outcome.succeeded:
            detail += f"; {outcome.exit_description}"
        elif warning := outcome.last_message("warning"):
            detail += f"; the last warning was: {warning}"
        return self.steps.add(Finding(name, "failed", detail, remedy), outcome)

    def _event(self, kind: str, step: int) -> dict[str, Any] | None:
        """Finds the event of this kind and step in the run's event log, or returns None.

        The event log is beside the checkpoints until the model is saved, and then in the model.
        """
        for file in self._folder.rglob(EVENTS_FILE):
            for line in file.read_text().splitlines():
                with contextlib.suppress(ValueError):  # an abort may have cut the line short
                    event = json.loads(line)
                    if event["event"] == kind and event["step"] == step:
                        return event
        return None

    def _check_learning(self) -> str:
        """Checks that training reached a validation AUC well above chance."""
        if (validation := self._event("validation", _EVALUATED_STEP)) is None:
            raise _Failure(f"training did not reach its evaluation at step {_EVALUATED_STEP}", REPORT_IT)
        detail = f"the validation AUC is {validation['auc']:.3f} after {_EVALUATED_STEP} steps"
        if not validation["auc"] >= _MIN_AUC:
            raise _Failure(
                f"the model did not learn: {detail}, and should be over {_MIN_AUC}",
                f"If you gave several GPUs, try each alone to find a faulty one. {REPORT_IT}",
            )
        return detail

    def _checkpoint(self, step: int) -> reference.SavedWeights:
        """Reads the weights in the checkpoint of `step`."""
        for checkpoint in CheckpointFolder(self._checkpoints).all():
            if checkpoint.step == step and checkpoint.is_committed:
                return self._weights(checkpoint.path, "the checkpoint")
        raise _Failure(
            f"no checkpoint was saved at step {step}",
            f"Until this is mended, an interrupted run starts afresh. {_FREE_SPACE} {REPORT_IT}",
        )

    def _weights(self, folder: Path, subject: str) -> reference.SavedWeights:
        """Verifies a saved folder's checksums, and reads its weights. Messages call it `subject`."""
        try:
            stored = StoredFolder.open(folder, MODEL_FORMAT)
            if not stored.manifest:
                raise _Failure("no model was saved", f"{_FREE_SPACE} {REPORT_IT}")
            stored.verified_files()
            return reference.read_weights(folder, self.model)
        except (ModelError, OSError, ValueError) as error:
            cause = error.cause.rstrip(".") if isinstance(error, ModelError) else error
            raise _Failure(f"{subject} can't be read ({cause})", f"{_FREE_SPACE} {REPORT_IT}") from None

    def _check_checkpoint(self) -> str:
        """Checks that the first run left a complete checkpoint that can be read."""
        weights = self._checkpoint(_SAVED_STEP)
        return f"the checkpoint of step {_SAVED_STEP} is whole, with {len(weights.keys):,} keys"

    def _check_resume(self, first: ChildResult, second: ChildResult) -> str:
        """Checks that a second process restored the checkpoint's weights and optimizer state.

        That process took one more step, so its checkpoint is compared with the first one.
        """
        remedy = f"Until this is mended, restart an interrupted run with --restart. {REPORT_IT}"
        if self._event("start", _SAVED_STEP) is None:
            raise _Failure(f"the second run did not start from step {_SAVED_STEP}", remedy)
        before = self._checkpoint(_SAVED_STEP)
        after = self._checkpoint(_RESUMED_STEP)
        if not np.isin(before.keys, after.keys).all():
            raise _Failure("the resumed run lost keys that the checkpoint holds", remedy)
        changes = {
            "dense weights": after.dense - before.dense,
            "embeddings": after.look_up(before.keys) - before.vectors,
        }
        for part, change in changes.items():
            sizes = np.abs(change[change != 0])
            if not len(sizes):
                raise _Failure(f"the resumed run did not change the {part}", remedy)
            if not sizes.max() <= _LARGEST_STEP:
                raise _Failure(
                    f"the {part} were not restored: one step changed them by up to {sizes.max():.2g}", remedy
                )
            # From a blank state, Adam moves almost every weight that it moves by the same distance.
            if np.median(sizes) > 0.5 * sizes.max():
                raise _Failure(f"the optimizer's state for the {part} was not restored", remedy)
        if first.succeeded and not second.succeeded:
            raise _Failure("the resumed run did not finish", remedy)
        return f"a new process took step {_RESUMED_STEP} from the checkpoint's weights and optimizer state"

    def _reference_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """The validation rows' labels, and their scores as numpy computes them from the saved files."""
        weights = self._weights(self._saved, "the saved model")
        rows = reference.read_rows(self.children.folder / "data/valid", self._saved)
        try:
            return rows.labels, reference.scores(self.model, weights, rows)
        except ValueError as error:
            raise _Failure(f"the saved weights don't fit the model ({error})", REPORT_IT) from None

    def _check_saved_model(self, run: ChildResult, validation: dict[str, Any] | None) -> str:
        """Checks that the saved files give the metrics that training measured."""
        if validation is None:
            raise _Failure("the run ended before it saved its model", REPORT_IT)
        labels, scores = self._reference_scores()
        awaits_scoring = StoredFolder.open(self._saved, MODEL_FORMAT).manifest.get(AWAITS_SCORING)
        if not run.succeeded and not awaits_scoring:
            raise _Failure("a model was saved, but a step of saving it failed", f"{_FREE_SPACE} {REPORT_IT}")
        computed = {"auc": reference.auc(labels, scores), "logloss": reference.log_loss(labels, scores)}
        for metric, value in computed.items():
            if not abs(value - validation.get(metric, value)) <= _METRIC_TOLERANCE:
                raise _Failure(
                    f"the saved files are not the trained model: in numpy their {metric} is {value:.4f}, "
                    f"but training measured {validation[metric]:.4f}",
                    f"Don't use models that were saved on this machine. {REPORT_IT}",
                )
        return f"in numpy the saved files give an AUC of {computed['auc']:.4f}, as training measured"

    def _check_scores(self) -> str:
        """Checks that `ctrforge predict` gave the same scores as the numpy reference."""
        remedy = f"The saved model is sound, so score it with the other engine or on the CPU. {REPORT_IT}"
        file = self._folder / "scores.parquet"
        if not file.exists():
            raise _Failure("the reloaded model gave no scores", remedy)
        found = pq.read_table(file)["score"].to_numpy()
        _, expected = self._reference_scores()
        if len(found) != len(expected):
            raise _Failure(
                f"the reloaded model gave {len(found):,} scores for {len(expected):,} rows", remedy
            )
        error = np.abs(found - expected).max()
        detail = f"the reloaded model's {len(found):,} scores differ from numpy's by up to {error:.1e}"
        if not error <= _SCORE_TOLERANCE:
            raise _Failure(detail, remedy)
        return detail
