"""Checked requests to Vertex AI, as plain data in the form of its REST API."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrforge.errors import SettingsError
from ctrforge.log import log
from preprocess.settings import PreprocessSettings
from trainer.settings import TrainSettings
from vertex.forwarded import Forwarded
from vertex.settings import JobSettings, TrainJobSettings, TuneJobSettings
from vertex.space import as_flags, probes
from vertex.staging import StagedFlags, as_url, data_urls, local_file
from vertex.study import Study

_MAX_ARGUMENT_CHARACTERS = 100_000


@dataclass(frozen=True)
class Request:
    parent: str
    # `customJobs` or `hyperparameterTuningJobs`.
    collection: str
    body: dict[str, Any]
    staged: StagedFlags
    # What the job will read.
    inputs: list[tuple[str, str]]


def preprocess_request(settings: JobSettings) -> Request:
    flags = _forwarded(settings)
    flags.check_preprocess(settings.output)
    given = flags.given(PreprocessSettings)
    staged = _staged(settings, given)
    job = _job_spec(settings, ["preprocess", *staged.words, f"--output={staged.output}"])
    return _request(settings, "preprocess", "customJobs", {"jobSpec": job}, staged, data_urls(given))


def train_request(settings: TrainJobSettings) -> Request:
    job, staged, inputs = _training_job(settings, None)
    return _request(settings, "train", "customJobs", {"jobSpec": job}, staged, inputs)


def tune_request(settings: TuneJobSettings) -> Request:
    study = Study.read(settings.study)
    job, staged, inputs = _training_job(settings, study)
    body = {"studySpec": study.to_json(), **settings.counts(study), "trialJobSpec": job}
    return _request(settings, "tune", "hyperparameterTuningJobs", body, staged, inputs)


def _forwarded(settings: JobSettings) -> Forwarded:
    return Forwarded(settings.words, is_offline=settings.dry_run, is_remote=True)


def _staged(settings: JobSettings, given: Mapping[str, Any]) -> StagedFlags:
    staged = StagedFlags(settings.words, str(as_url(settings.output)))
    staged.stage(given)
    return staged


def _training_job(
    settings: TrainJobSettings, study: Study | None
) -> tuple[dict[str, Any], StagedFlags, list[tuple[str, str]]]:
    flags, inputs = _forwarded(settings), []
    flags.check_trainer(study)
    for point in probes(study.parameters if study else ()):
        given = flags.given(TrainSettings, as_flags(point))
        inputs += data_urls(given)
        _check_machine_suits(settings, given)
        for name, value in point.items():
            if file := local_file(name, value):
                raise SettingsError(
                    f"the study names {file}, which its trials can't reach. Put it in a bucket."
                )
    staged = _staged(settings, flags.given(TrainSettings))
    gpus = str([list(range(settings.machine.gpus))] * settings.replicas).replace(" ", "")
    arguments = [
        "train",
        *staged.words,
        *([study.metric_flag] if study else []),
        *([f"--gpus={gpus}"] if settings.machine.gpus else []),
    ]
    return _job_spec(settings, arguments), staged, list(dict.fromkeys(inputs))


def _check_machine_suits(settings: TrainJobSettings, given: Mapping[str, Any]) -> None:
    machine, engine, device = settings.machine, *(str(given.get(n)).lower() for n in ("engine", "device"))
    if machine.type.startswith("a4x-"):
        log.warning(f"{machine.type} has Arm processors, and `make image` builds for x86. Check the image.")
    if "gpus" in given:
        raise SettingsError("leave --gpus out of the trainer's flags. It follows from the machine.")
    if not machine.gpus and (engine == "hugectr" or device == "cuda"):
        raise SettingsError(f"the trainer's flags need a GPU, and {machine.type} has none. Choose another.")
    if machine.gpus and device == "cpu":
        raise SettingsError(
            f"--device cpu would leave the GPUs of {machine.type} idle. Choose a --machine_type such as "
            "n2-standard-16."
        )
    if settings.replicas > 1 and machine.gpus and engine != "embedded":
        raise SettingsError(
            "HugeCTR needs mpirun to span machines, which Vertex AI doesn't run. Use one replica, or the "
            "portable image with --engine embedded."
        )


def _job_spec(settings: JobSettings, arguments: list[str]) -> dict[str, Any]:
    if sum(map(len, arguments)) > _MAX_ARGUMENT_CHARACTERS:
        raise SettingsError(
            f"Vertex AI takes {_MAX_ARGUMENT_CHARACTERS:,} characters of flags. Move them to a --config file."
        )
    pool = {
        "machineSpec": settings.machine.to_json(),
        "diskSpec": {"bootDiskType": "pd-ssd", "bootDiskSizeGb": settings.disk_size_gb},
        # No `command`: it would replace the image's entrypoint.
        "containerSpec": {"imageUri": settings.image, "args": arguments},
    }
    # The first pool is the primary, of exactly one machine.
    pools = [{**pool, "replicaCount": count} for count in (1, settings.machine_count - 1) if count]
    scheduling = {
        "strategy": "SPOT" if settings.spot else None,
        "timeout": settings.timeout_hours and f"{round(settings.timeout_hours * 3600)}s",
        "restartJobOnWorkerRestart": settings.machine_count > 1,
    }
    spec = {
        "workerPoolSpecs": pools,
        "baseOutputDirectory": {"outputUriPrefix": as_url(settings.output)},
        "scheduling": _set_only(scheduling),
        "serviceAccount": settings.service_account,
    }
    return _set_only(spec)


def _request(
    settings: JobSettings,
    task: str,
    collection: str,
    body: dict[str, Any],
    staged: StagedFlags,
    inputs: list[tuple[str, str]],
) -> Request:
    names = {"displayName": settings.display_name or f"ctrforge-{task}", "labels": settings.label_map}
    parent = f"projects/{settings.project}/locations/{settings.region}"
    return Request(parent, collection, {**_set_only(names), **body}, staged, inputs)


def _set_only(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
