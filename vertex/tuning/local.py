"""Runs a study on this machine, for `ctrforge tune`. Its record, `study.json`, is all that resuming needs."""

import contextlib
import json
import os
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ctrforge.errors import DataError, GraphError, JobError, OutputError, SettingsError, as_typed, listing
from ctrforge.io.folder import Format, StoredFolder, check_version, edited_error
from ctrforge.io.locking import exclusive
from ctrforge.io.manifest_checksum import is_edited, with_checksum
from ctrforge.io.output_file import replacing_file
from ctrforge.io.ownership import listed_files, starts_as_record
from ctrforge.io.paths import local_path, read_json
from ctrforge.io.staging import recover, replacing
from ctrforge.log import log
from ctrforge.metrics.monitor import Monitor
from ctrforge.runtime.environment import usable_cores
from ctrforge.settings import takes
from ctrforge.store.model import MODEL_FORMAT
from trainer.planning.identity import model_digest
from trainer.planning.inputs import open_datasets, training_schema
from trainer.planning.train_config import check_metric
from trainer.settings import TrainSettings
from vertex.forwarded import ForwardedFlags
from vertex.tuning.checks import check_study
from vertex.tuning.search import next_point
from vertex.tuning.settings import TuneSettings
from vertex.tuning.space import as_flags, covering_points
from vertex.tuning.study import Study
from vertex.tuning.trial_process import TrialProcess
from vertex.tuning.trials import Trial, best_of, study_result, table

STUDY_FORMAT = Format("study", 1, "study.json", DataError)
_BEST_FOLDER = "best"
# Older records, which knew no metric but AUC, have another name for a trial's value.
_OLD_FIELD_NAMES = {"auc": "value"}
_POLL_SECONDS = 0.1
# A pre-empted trial is restarted as often as Vertex AI would restart it.
_MAX_RESTARTS = 6
# How messages name each part of a study's identity.
_IDENTITY_NAMES = {
    "study": "the study file",
    "flags": "the trainer's flags",
    "model": "the model",
    "data": "the data",
}


@takes(TuneSettings)
def tune(**settings: Any) -> dict[str, Any]:
    """Runs a hyperparameter study on this machine, or resumes the one in `output`.

    Returns the `trials`, and the best one's `parameters`, metric (such as `auc`) and `model_dir`. Raises
    JobError if no trial succeeds, or if too many fail.
    """
    chosen = TuneSettings.from_values(settings)
    study = Study.read(chosen.study)
    flags = ForwardedFlags(chosen.words)
    root = local_path(chosen.output)
    counts = chosen.counts(study)
    check_study(flags, study)
    with exclusive(root, "--output"):
        record = _StudyRecord.open(root, _identity(study, flags))
        _run(study, record, chosen, counts)
        _keep_best(record, study.monitor)
    result = study_result(record.trials, study.monitor, chosen.output)
    failed = [trial for trial in record.trials if trial.state == "INFEASIBLE"]
    if "best_trial" not in result or 0 < counts["maxFailedTrialCount"] <= len(failed):
        log.info(table(result))
        reason = str(failed[-1].reason).rstrip(".")
        raise JobError(
            f"{len(failed)} of {len(record.trials)} trials failed, the last with: {reason}. "
            f"See {root / failed[-1].id}/trial.log. Once that is mended, choose a new --output."
        )
    return {**result, "model_dir": as_typed(root / _BEST_FOLDER)}


def _identity(study: Study, flags: ForwardedFlags) -> dict[str, Any]:
    """The study, flags, model and data that must be unchanged for a study to resume.

    The model is declared with the flags of a sample trial. That opens the datasets, so a wrong path is
    reported before any trial starts.
    """
    settings, source, arguments = flags.read_trainer(as_flags(covering_points(study.parameters)[0]))
    train, valid = open_datasets(settings)
    schema = training_schema(replace(settings, metric=study.monitor.metric), train, valid)
    check_metric(study.monitor, schema)
    model = None
    with contextlib.suppress(GraphError):  # other trials may still work
        declared = source.declare(schema, arguments)
        model = model_digest(declared.graph, declared.schema)
    defaults = {option.name: option.default for option in TrainSettings.options()}
    chosen = {
        name: value
        for name, value in asdict(settings).items()
        if value != defaults[name] and name not in ("train_data", "valid_data", "model", "model_args")
    }
    return {
        "study": study.to_json(),
        "flags": json.loads(json.dumps([chosen, arguments], default=str)),
        "model": model,
        "data": [train.digest(), valid.digest()],
    }


@dataclass
class _StudyRecord:
    """A local study's identity and trials, which are stored in `study.json` in the folder `root`."""

    root: Path
    identity: dict[str, Any]
    trials: list[Trial]

    @classmethod
    def open(cls, root: Path, identity: dict[str, Any]) -> "_StudyRecord":
        """Reads the folder's record, or begins a new one. Refuses a folder that holds another study."""
        file = root / STUDY_FORMAT.manifest_name
        if not os.path.exists(file):
            _check_free(root, [name for name in os.listdir(root) if name.isdecimal() or name == _BEST_FOLDER])
            return cls(root, identity, [])
        if not (listed_files(file, STUDY_FORMAT.name) or starts_as_record(file, STUDY_FORMAT.name)):
            raise OutputError(
                f"{file} is not the record of a study, and would be lost. Choose a new --output."
            )
        with StoredFolder(root, STUDY_FORMAT, read_json(file, DataError)).reading_manifest() as stored:
            check_version(file, stored["format_version"], STUDY_FORMAT)
            if is_edited(stored):
                raise edited_error(file, STUDY_FORMAT)
            trials = [
                Trial(**{_OLD_FIELD_NAMES.get(k, k): x for k, x in trial.items()})
                for trial in stored["trials"]
            ]
            changed = [
                phrase
                for name, phrase in _IDENTITY_NAMES.items()
                if stored["identity"][name] != identity[name]
            ]
        if changed:
            raise SettingsError(
                f"{root} holds a study that differs in {listing(changed)}. Choose a new --output."
            )
        _check_free(root, {name for name in os.listdir(root) if name.isdecimal()} - {t.id for t in trials})
        log.info(
            f"resuming the study in {root}, {sum(t.has_ended for t in trials)} of whose trials have ended"
        )
        return cls(root, identity, trials)

    def save(self) -> None:
        version = {"format": STUDY_FORMAT.name, "format_version": STUDY_FORMAT.version}
        content = {**version, "identity": self.identity, "trials": list(map(asdict, self.trials))}
        with replacing_file(self.root / STUDY_FORMAT.manifest_name) as stream:
            stream.write(json.dumps(with_checksum(content), indent=2).encode())


def _check_free(root: Path, taken: Collection[str]) -> None:
    """Refuses a study's folder if names that its trials may need are `taken`."""
    if taken:
        raise OutputError(
            f"{root} holds folders that the trials would replace: {listing(sorted(taken))}.",
            "Choose a new --output.",
        )


def _run(study: Study, record: _StudyRecord, settings: TuneSettings, counts: dict[str, int]) -> None:
    """Runs trials in child processes until the study is complete, recording each one's result."""
    parallel = counts["parallelTrialCount"]
    trials = record.trials
    threads = {"OMP_NUM_THREADS": str(max(usable_cores() // parallel, 1))} if parallel > 1 else {}
    interrupted = [trial for trial in trials if not trial.has_ended]

    def next_trial() -> Trial | None:
        """The next trial to start, an interrupted one first, or None if no more should start."""
        if 0 < counts["maxFailedTrialCount"] <= sum(trial.state == "INFEASIBLE" for trial in trials):
            return None
        if interrupted:
            return interrupted.pop(0)
        if len(trials) >= counts["maxTrialCount"]:
            return None
        point = next_point(study, trials, settings.seed)
        if not point:
            return None
        trials.append(Trial(str(len(trials) + 1), point))
        record.save()
        return trials[-1]

    restarts: list[str] = []
    running: list[TrialProcess] = []
    try:
        while True:
            while len(running) < parallel and (trial := next_trial()):
                log.info(trial.line(study.monitor))
                running.append(
                    TrialProcess(
                        trial, settings.output.rstrip("/"), [*settings.words, study.metric_flag], threads
                    )
                )
            if not running:
                return
            ended = _wait_for_any(running)
            running.remove(ended)
            if ended.was_pre_empted and restarts.count(ended.trial.id) < _MAX_RESTARTS:
                restarts.append(ended.trial.id)
                interrupted.append(ended.trial)
                continue
            ended.record_result(study.monitor, study.uses_best_measurement)
            record.save()
            log.info(ended.trial.line(study.monitor))
            _keep_best(record, study.monitor)
    finally:
        for process in running:
            process.ask_to_stop()
        for process in running:
            process.wait()


def _wait_for_any(processes: list[TrialProcess]) -> TrialProcess:
    """Waits until one of the trials' processes has ended, and returns it."""
    while True:
        for process in processes:
            if process.has_ended:
                return process
        time.sleep(_POLL_SECONDS)


def _keep_best(record: _StudyRecord, monitor: Monitor) -> None:
    """Copies the best trial's model to `best/`, unless it is there already."""
    best = best_of(record.trials, monitor)
    if best is None:
        return
    model = StoredFolder.open(record.root / best.id / "model", MODEL_FORMAT)
    target = record.root / _BEST_FOLDER
    kept = StoredFolder.open(target, MODEL_FORMAT).manifest
    recover(target, MODEL_FORMAT)
    if not (model.manifest or kept):  # deleting the trials alone, to make room, does no harm
        raise DataError(f"the best model is gone from {model.root} and {target}. Choose a new --output.")
    if model.manifest and with_checksum(kept) != with_checksum(model.manifest):
        with replacing(target, MODEL_FORMAT) as staging:
            model.copy_to(staging.path)
            (staging.path / MODEL_FORMAT.manifest_name).unlink()
            staging.commit(model.manifest)
