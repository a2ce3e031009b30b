"""`ctrforge tune`: a study on this machine. Its record, `study.json`, is all that resuming needs."""

import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ctrforge.errors import DataError, GraphError, JobError, OutputError, SettingsError, as_typed, listing
from ctrforge.io.folder import Format, StoredFolder, check_version
from ctrforge.io.locking import exclusive
from ctrforge.io.paths import local_path, read_json, replacing_file
from ctrforge.io.staging import replacing
from ctrforge.log import log
from ctrforge.metrics.monitor import Monitor
from ctrforge.runtime.environment import usable_cores
from ctrforge.settings import takes
from ctrforge.store.model import MODEL_FORMAT
from trainer.planning.identity import model_digest
from trainer.planning.inputs import open_datasets, training_schema
from trainer.planning.train_config import check_metric
from trainer.settings import TrainSettings
from vertex.forwarded import Forwarded
from vertex.settings import TuneSettings
from vertex.tuning.search import next_point
from vertex.tuning.space import as_flags, probes
from vertex.tuning.study import Study
from vertex.tuning.trial_process import TrialProcess
from vertex.tuning.trials import Trial, best_of, study_result, table

STUDY_FORMAT = Format("study", 1, "study.json", DataError)
_BEST_FOLDER = "best"
# A record of a study that could tune AUC only.
_RENAMED = {"auc": "value"}
_POLL_SECONDS = 0.1
# As many as Vertex AI gives a pre-empted job.
_RESTARTS = 6
_IDENTITY = {
    "study": "the study file",
    "flags": "the trainer's flags",
    "model": "the model",
    "data": "the data",
}


@takes(TuneSettings)
def tune(**settings: Any) -> dict[str, Any]:
    """Takes the settings of `ctrforge tune`, and the trainer's fixed `flags` as a list of words.

    Returns the `trials`, and the best one's `parameters`, metric (such as `auc`) and `model_dir`.
    """
    chosen = TuneSettings.from_values(settings)
    study, flags, root = Study.read(chosen.study), Forwarded(chosen.words), local_path(chosen.output)
    counts = chosen.counts(study)
    flags.check_trainer(study)
    with exclusive(root, "--output"):
        record = _Record.open(root, _identity(study, flags))
        _run(study, record, chosen, counts)
        _keep_best(record, study.goal)
    result = study_result(record.trials, study.goal, chosen.output)
    failed = [trial for trial in record.trials if trial.state == "INFEASIBLE"]
    if "best_trial" not in result or 0 < counts["maxFailedTrialCount"] <= len(failed):
        log.info(table(result))
        reason = str(failed[-1].reason).rstrip(".")
        raise JobError(
            f"{len(failed)} of {len(record.trials)} trials failed, the last with: {reason}. "
            f"See {root / failed[-1].id}/trial.log. Once that is mended, choose a new --output."
        )
    return {**result, "model_dir": as_typed(root / _BEST_FOLDER)}


def _identity(study: Study, flags: Forwarded) -> dict[str, Any]:
    """Of one trial, as they all share it. Opens the data too, so that a mistake in it costs no trials."""
    settings, source, arguments = flags.read_trainer(as_flags(probes(study.parameters)[0]))
    train, valid = open_datasets(settings)
    schema = training_schema(replace(settings, metric=study.goal.metric), train, valid)
    check_metric(study.goal, schema)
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
class _Record:
    root: Path
    identity: dict[str, Any]
    trials: list[Trial]

    @classmethod
    def open(cls, root: Path, identity: dict[str, Any]) -> "_Record":
        file = root / STUDY_FORMAT.manifest_name
        if not os.path.exists(file):
            if any(name.isdecimal() or name == _BEST_FOLDER for name in os.listdir(root)):
                raise OutputError(
                    f"{root} holds folders that the trials would replace. Choose a new --output."
                )
            return cls(root, identity, [])
        with StoredFolder(root, STUDY_FORMAT, read_json(file, DataError)).reading_manifest() as stored:
            check_version(file, stored["format_version"], STUDY_FORMAT)
            trials = [
                Trial(**{_RENAMED.get(k, k): x for k, x in trial.items()}) for trial in stored["trials"]
            ]
            changed = [
                phrase for name, phrase in _IDENTITY.items() if stored["identity"][name] != identity[name]
            ]
        if changed:
            raise SettingsError(
                f"{root} holds a study that differs in {listing(changed)}. Choose a new --output."
            )
        log.info(
            f"resuming the study in {root}, {sum(t.has_ended for t in trials)} of whose trials have ended"
        )
        return cls(root, identity, trials)

    def save(self) -> None:
        version = {"format": STUDY_FORMAT.name, "format_version": STUDY_FORMAT.version}
        content = {**version, "identity": self.identity, "trials": list(map(asdict, self.trials))}
        with replacing_file(self.root / STUDY_FORMAT.manifest_name) as stream:
            stream.write(json.dumps(content, indent=2).encode())


def _run(study: Study, record: _Record, settings: TuneSettings, counts: dict[str, int]) -> None:
    parallel, trials = counts["parallelTrialCount"], record.trials
    threads = {"OMP_NUM_THREADS": str(max(usable_cores() // parallel, 1))} if parallel > 1 else {}
    interrupted = [trial for trial in trials if not trial.has_ended]

    def next_trial() -> Trial | None:
        if 0 < counts["maxFailedTrialCount"] <= sum(trial.state == "INFEASIBLE" for trial in trials):
            return None
        if interrupted:
            return interrupted.pop(0)
        if len(trials) >= counts["maxTrialCount"] or not (point := next_point(study, trials, settings.seed)):
            return None
        trials.append(Trial(str(len(trials) + 1), point))
        record.save()
        return trials[-1]

    restarts: list[str] = []
    running: list[TrialProcess] = []
    try:
        while True:
            while len(running) < parallel and (trial := next_trial()):
                log.info(trial.line(study.goal))
                running.append(
                    TrialProcess(
                        trial, settings.output.rstrip("/"), [*settings.words, study.metric_flag], threads
                    )
                )
            if not running:
                return
            while not (ended := next((process for process in running if process.has_ended), None)):
                time.sleep(_POLL_SECONDS)
            running.remove(ended)
            if ended.was_pre_empted and restarts.count(ended.trial.id) < _RESTARTS:
                restarts.append(ended.trial.id)
                interrupted.append(ended.trial)
                continue
            ended.conclude(study.goal, study.takes_best_measurement)
            record.save()
            log.info(ended.trial.line(study.goal))
            _keep_best(record, study.goal)
    finally:
        for process in running:
            process.ask_to_stop()
        for process in running:
            process.wait()


def _keep_best(record: _Record, goal: Monitor) -> None:
    if (best := best_of(record.trials, goal)) is None:
        return
    model = StoredFolder.open(record.root / best.id / "model", MODEL_FORMAT)
    target = record.root / _BEST_FOLDER
    kept = StoredFolder.open(target, MODEL_FORMAT).manifest
    if not (model.manifest or kept):  # deleting the trials alone, to make room, does no harm
        raise DataError(f"the best model is gone from {model.root} and {target}. Choose a new --output.")
    if model.manifest and kept != model.manifest:
        with replacing(target, MODEL_FORMAT) as staging:
            model.copy_to(staging.path)
            (staging.path / MODEL_FORMAT.manifest_name).unlink()
            staging.commit(model.manifest)
