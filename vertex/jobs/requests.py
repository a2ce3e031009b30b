"""Builds checked requests to Vertex AI, as plain data in the form of its REST API."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ctrforge.cli import Command
from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import SettingsError
from ctrforge.io.bigquery import is_table
from ctrforge.log import log
from inference.commands.evaluate import command as evaluate_command
from inference.commands.predict import command as predict_command
from preprocess.settings import PreprocessSettings
from trainer.auto.settings import AutoSettings
from trainer.doctor.job import RESULT_FILE
from trainer.doctor.settings import DoctorSettings
from trainer.settings import TrainSettings
from vertex.forwarded import ForwardedFlags
from vertex.jobs import variables
from vertex.jobs.disk import preprocessing_disk_gb
from vertex.jobs.images import check_image, check_processor
from vertex.jobs.settings import (
    MIN_DISK_GB,
    CpuJobSettings,
    DoctorJobSettings,
    GpuJobSettings,
    JobSettings,
    TrainJobSettings,
    TuneJobSettings,
)
from vertex.jobs.staging import StagedFlags, as_url, data_urls, local_file
from vertex.tuning.checks import check_study
from vertex.tuning.space import as_flags, covering_points
from vertex.tuning.study import Study

_MAX_ARGUMENT_CHARACTERS = 100_000
# What `evaluate` and `predict` write in a job's folder.
REPORT_FILE, EVALUATION_FILE, SCORES_FILE = "report.html", "evaluation.json", "scores.parquet"


@dataclass(frozen=True)
class JobRequest:
    """A job that is ready to be submitted: its request body, and the files that it needs."""

    # `projects/PROJECT/locations/REGION`.
    parent: str
    # `customJobs` or `hyperparameterTuningJobs`.
    collection: str
    body: dict[str, Any]
    staged: StagedFlags
    # The setting's name and the URL of each input that the job will read.
    inputs: list[tuple[str, str]]
    # Files in the output folder to delete first, so that an earlier job's don't pass for this job's.
    stale_files: tuple[str, ...] = ()


def preprocess_request(settings: JobSettings) -> JobRequest:
    """Builds the request for a CustomJob that runs `ctrforge preprocess`."""
    flags = _forwarded(settings)
    flags.check_preprocess(settings.output)
    given = flags.given(PreprocessSettings)
    staged = _staged(settings, given)
    inputs = data_urls(given)
    disk_gb = preprocessing_disk_gb(settings, [url for name, url in inputs if name in ("train", "valid")])
    job = _job_spec(settings, ["preprocess", *staged.words, f"--output={staged.output}"], disk_gb)
    return _request(settings, "preprocess", "customJobs", {"jobSpec": job}, staged, inputs)


def train_request(settings: TrainJobSettings) -> JobRequest:
    """Builds the request for a CustomJob that runs `ctrforge train`."""
    job, staged, inputs = _training_job(settings, None)
    return _request(settings, "train", "customJobs", {"jobSpec": job}, staged, inputs)


def auto_request(settings: CpuJobSettings) -> JobRequest:
    """Builds the request for a CustomJob that runs `ctrforge auto`."""
    flags = _forwarded(settings)
    flags.check_auto(settings.output)
    given = flags.given(AutoSettings)
    _check_engine(settings, given)
    staged = _staged(settings, given)
    job = _job_spec(settings, ["auto", *staged.words, *_gpus_flag(settings)])
    return _request(settings, "auto", "customJobs", {"jobSpec": job}, staged, data_urls(given))


def evaluate_request(settings: CpuJobSettings) -> JobRequest:
    """Builds the request for a CustomJob that runs `ctrforge evaluate`."""
    outputs = {"report": REPORT_FILE, "result_file": EVALUATION_FILE}
    request = _scoring_request(settings, evaluate_command, outputs)
    return replace(request, stale_files=(EVALUATION_FILE,))


def predict_request(settings: CpuJobSettings) -> JobRequest:
    """Builds the request for a CustomJob that runs `ctrforge predict`."""
    return _scoring_request(settings, predict_command, {"output": SCORES_FILE})


def _scoring_request(settings: CpuJobSettings, command: Command, outputs: Mapping[str, str]) -> JobRequest:
    """`outputs` has the file in the job's folder for each output that the job's flags don't place."""
    flags = _forwarded(settings)
    given = flags.given(command.settings)
    places = {
        name: str(given.get(name, f"{as_url(settings.output)}/{file}")) for name, file in outputs.items()
    }
    for name, place in places.items():
        if not as_url(place) and not is_table(place):
            raise SettingsError(
                f"--{name} is {place}, which would be lost with the job's disk. Give gs://..."
            )
    words = [f"--{name}={place}" for name, place in places.items()]
    flags.check_scoring(command, words)
    _check_engine(settings, given)
    staged = _staged(settings, given)
    job = _job_spec(settings, [command.name, *staged.words, *words])
    return _request(settings, command.name, "customJobs", {"jobSpec": job}, staged, data_urls(given))


def _check_engine(settings: GpuJobSettings, given: Mapping[str, Any]) -> None:
    """Checks that the engine which a job's flags ask for can run in its image, on its machine."""
    _check_machine_suits(settings, given)
    engine = {option.name: given[option.name] for option in EngineSettings.options() if option.name in given}
    for warning in check_image(settings.image_type, settings.machine, engine):
        log.warning(warning)


def tune_request(settings: TuneJobSettings) -> JobRequest:
    """Builds the request for a HyperparameterTuningJob whose trials run `ctrforge train`."""
    study = Study.read(settings.study)
    job, staged, inputs = _training_job(settings, study)
    body = {"studySpec": study.to_json(), **settings.counts(study), "trialJobSpec": job}
    return _request(settings, "tune", "hyperparameterTuningJobs", body, staged, inputs)


def doctor_request(settings: DoctorJobSettings) -> JobRequest:
    """Builds the request for a CustomJob that runs `ctrforge doctor`."""
    flags = _forwarded(settings)
    flags.check_doctor(settings.output)
    given = flags.given(DoctorSettings)
    _check_machine_suits(settings, given)
    for warning in check_image(settings.image_type, settings.machine, given):
        log.warning(warning)
    staged = _staged(settings, given)
    job = _job_spec(settings, ["doctor", *staged.words, *_gpus_flag(settings), f"--output={staged.output}"])
    # This field would point the doctor's trial runs at a real run's model, checkpoints and logs.
    del job["baseOutputDirectory"]
    request = _request(settings, "doctor", "customJobs", {"jobSpec": job}, staged, [])
    return replace(request, stale_files=(RESULT_FILE,))


def _forwarded(settings: JobSettings) -> ForwardedFlags:
    return ForwardedFlags(settings.words, is_offline=settings.dry_run, is_remote=True)


def _staged(settings: JobSettings, given: Mapping[str, Any]) -> StagedFlags:
    """Plans the upload of the local files that the job's flags name, and rewrites those flags."""
    staged = StagedFlags(settings.words, str(as_url(settings.output)))
    staged.stage(given)
    return staged


def _training_job(
    settings: TrainJobSettings, study: Study | None
) -> tuple[dict[str, Any], StagedFlags, list[tuple[str, str]]]:
    """Checks the trainer's flags, and returns the job's or trial's spec, its staged flags and its inputs."""
    flags = _forwarded(settings)
    if study:
        check_study(flags, study)
    else:
        flags.check_trainer()
    inputs = []
    warnings = []
    for point in covering_points(study.parameters if study else ()):
        given = flags.given(TrainSettings, as_flags(point))
        inputs += data_urls({**given, **flags.built_in_arguments(as_flags(point))})
        _check_machine_suits(settings, given)
        warnings += check_image(settings.image_type, settings.machine, given)
        for name, value in point.items():
            if file := local_file(name, value):
                raise SettingsError(
                    f"the study names {file}, which its trials can't reach. Put it in a bucket."
                )
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    fixed = flags.given(TrainSettings)
    variables.warn_of_trackers(fixed, settings.variables)
    staged = _staged(settings, fixed)
    arguments = ["train", *staged.words, *([study.metric_flag] if study else []), *_gpus_flag(settings)]
    job = {**_job_spec(settings, arguments), **_without_empty({"tensorboard": settings.tensorboard})}
    return job, staged, list(dict.fromkeys(inputs))


def _gpus_flag(settings: GpuJobSettings) -> list[str]:
    """The `--gpus` flag that uses every GPU of every replica, or no flag for machines without GPUs."""
    gpus = str([list(range(settings.machine.gpus))] * settings.machine_count).replace(" ", "")
    return [f"--gpus={gpus}"] if settings.machine.gpus else []


def _check_machine_suits(settings: GpuJobSettings, given: Mapping[str, Any]) -> None:
    """Refuses an --engine, --device or --gpus in the job's flags that doesn't fit its machines."""
    machine = settings.machine
    engine = str(given.get("engine")).lower()
    device = str(given.get("device")).lower()
    if "gpus" in given:
        raise SettingsError("leave --gpus out of the job's flags. It follows from the machine.")
    if not machine.gpus and (engine == "hugectr" or device == "cuda"):
        raise SettingsError(f"the job's flags need a GPU, and {machine.type} has none. Choose another.")
    if machine.gpus and device == "cpu":
        raise SettingsError(
            f"--device cpu would leave the GPUs of {machine.type} idle. Choose a --machine_type such as "
            "n2-standard-16."
        )
    if settings.machine_count > 1 and machine.gpus and engine != "embedded":
        raise SettingsError(
            "HugeCTR needs mpirun to span machines, which Vertex AI doesn't run. Use one replica, or the "
            "portable image with --engine embedded."
        )


def _job_spec(settings: JobSettings, arguments: list[str], disk_gb: int | None = None) -> dict[str, Any]:
    """Builds the CustomJobSpec that runs the image with `arguments`."""
    if sum(map(len, arguments)) > _MAX_ARGUMENT_CHARACTERS:
        raise SettingsError(
            f"Vertex AI takes {_MAX_ARGUMENT_CHARACTERS:,} characters of flags. Move them to a --config file."
        )
    check_processor(settings.image_type, settings.machine)
    # No `command`: it would replace the image's entrypoint.
    container = {"imageUri": settings.image, "args": arguments, "env": variables.to_json(settings.variables)}
    pool = {
        "machineSpec": _machine_spec(settings),
        "diskSpec": {
            "bootDiskType": settings.machine.boot_disk_type,
            "bootDiskSizeGb": disk_gb or settings.disk_size_gb or MIN_DISK_GB,
        },
        "containerSpec": _without_empty(container),
    }
    # The first pool is the primary, of exactly one machine.
    pools = [{**pool, "replicaCount": count} for count in (1, settings.machine_count - 1) if count]
    scheduling = {
        "strategy": "SPOT" if settings.spot else "FLEX_START" if settings.flex_start else None,
        "timeout": settings.timeout_hours and f"{round(settings.timeout_hours * 3600)}s",
        "restartJobOnWorkerRestart": settings.machine_count > 1,
    }
    spec = {
        "workerPoolSpecs": pools,
        "baseOutputDirectory": {"outputUriPrefix": as_url(settings.output)},
        "scheduling": _without_empty(scheduling),
        "serviceAccount": settings.service_account,
    }
    return _without_empty(spec)


def _machine_spec(settings: JobSettings) -> dict[str, Any]:
    """Builds a worker pool's `machineSpec`, with any reservation."""
    machine = settings.machine
    affinity: dict[str, Any] = {}
    if settings.reservation == "any":
        affinity = {"reservationAffinityType": "ANY_RESERVATION"}
    elif settings.reservation:
        affinity = {
            "reservationAffinityType": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [settings.reservation],
        }
    elif machine.needs_reservation:
        log.warning(f"Vertex AI takes {machine.type} machines from a reservation only. Add --reservation.")
    return {**machine.to_json(), **_without_empty({"reservationAffinity": affinity})}


def _request(
    settings: JobSettings,
    task: str,
    collection: str,
    body: dict[str, Any],
    staged: StagedFlags,
    inputs: list[tuple[str, str]],
) -> JobRequest:
    """Completes a request with the job's display name, labels, project and region."""
    names = {"displayName": settings.display_name or f"ctrforge-{task}", "labels": settings.label_map}
    return JobRequest(settings.parent, collection, {**_without_empty(names), **body}, staged, inputs)


def _without_empty(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the fields whose values are empty."""
    return {name: value for name, value in fields.items() if value}
