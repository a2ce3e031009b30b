"""The settings of the `ctrforge vertex` commands."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ctrforge.errors import SettingsError
from ctrforge.settings import Settings, setting
from vertex.jobs.images import ImageType
from vertex.jobs.machines import Machine
from vertex.jobs.variables import as_assignments, job_variables
from vertex.settings import ForwardingSettings
from vertex.tuning.settings import StudySettings
from vertex.tuning.study import Study

JOB_COLLECTION = r"projects/[^/\s]+/locations/([a-z0-9-]+)/(customJobs|hyperparameterTuningJobs)"
JOB_NAME = rf"{JOB_COLLECTION}/\d+"
PIPELINE_RUN_NAME = r"projects/[^/\s]+/locations/[a-z0-9-]+/pipelineJobs/[a-z0-9-]+"
# The label that ties a job to the pipeline run whose step submitted it.
RUN_LABEL = "ctrforge_run"
MIN_DISK_GB = 100
MAX_DISK_GB = 64_000
_MAX_FLEX_START_HOURS = 7 * 24
_LIMITS = {"disk_size_gb": MAX_DISK_GB, "timeout_hours": 365 * 24}
_MAX_NAME_LENGTH = 128
# For `check_format`.
IMAGE_FORMAT = r"[a-z0-9][\w.:-]*(/[a-z0-9][\w.-]*)+(:[\w.-]+)?(@sha256:\w+)?", "a pushed image's full name"
FOLDER_FORMAT = r"gs://.+", "a folder in a bucket, gs://BUCKET/PATH"
ACCOUNT_FORMAT = r"[^@\s]+@[^@\s]+", "an account's address, NAME@PROJECT.iam.gserviceaccount.com"

_job = partial(setting, group="Job")
_project = partial(setting, group="Project")
_machine = partial(setting, group="Machines")
_access = partial(setting, group="Environment and access")
_waiting = partial(setting, group="Submitting and waiting")


@dataclass(frozen=True, kw_only=True)
class ServiceSettings(Settings):
    """Base of the settings of every command that calls Vertex AI."""

    api_endpoint: str | None = _access(
        None,
        help="address of the Vertex AI API, such as a private endpoint (default: the region's public "
        "endpoint)",
        metavar="HOST",
    )


@dataclass(frozen=True, kw_only=True)
class WaitingSettings(ServiceSettings):
    """Base of the settings of a command that can wait for a job to end."""

    wait: bool = _waiting(True, help="wait until the job ends, showing its state, and then give its result")
    poll_seconds: float = _waiting(
        15.0, help="seconds between checks of the job's state while waiting", metavar="SECONDS", minimum=0.01
    )


@dataclass(frozen=True, kw_only=True)
class CancelSettings(ServiceSettings):
    """The settings of `ctrforge vertex cancel`, which name one job."""

    job: str = _job(
        help="full name of the job or pipeline run, as its submission printed it: "
        "projects/PROJECT/locations/REGION/customJobs/ID",
        metavar="NAME",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(f"{JOB_NAME}|{PIPELINE_RUN_NAME}", self.job):
            raise SettingsError(
                f"{self.job!r} is not a job's full name. Give what its submission printed, such as "
                "projects/123/locations/us-central1/customJobs/456."
            )


@dataclass(frozen=True, kw_only=True)
class StatusSettings(CancelSettings, WaitingSettings):
    """The settings of `ctrforge vertex status`."""

    wait: bool = _waiting(False, help="wait until the job ends, showing its state, and then give its result")


def check_format(flag: str, value: str | None, pattern: str, expected: str) -> None:
    """Refuses a name, address or URL that doesn't have the form that Google Cloud requires."""
    if value is not None and not re.fullmatch(pattern, value):
        raise SettingsError(f"--{flag} must be {expected}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class ProjectSettings(ServiceSettings):
    """Base of the settings of a command that works in one project and region."""

    project: str = _project(help="id of the Google Cloud project", metavar="ID")
    region: str = _project(
        "us-central1", help="Google Cloud region; any bucket must be in the same region", metavar="REGION"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_format("project", self.project, r"[a-z0-9][a-z0-9.:-]*", "a project's id, such as my-project")
        check_format("region", self.region, r"[a-z]+-[a-z]+\d+", "a region, such as us-central1")

    @property
    def parent(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"


@dataclass(frozen=True, kw_only=True)
class SubmissionSettings(ProjectSettings, WaitingSettings):
    """Base of the settings of a job and of a pipeline, whose steps pass them on to their jobs."""

    image: str = _job(
        help="full name of the container image that the job runs, as `make push` uploaded it", metavar="IMAGE"
    )
    image_type: ImageType | None = _job(
        None,
        help="which of the Dockerfile's images --image is; if this is given, a job that the image can't run "
        "is refused before submission",
    )
    output: str = _job(help="gs:// folder in which the job writes its results", metavar="URL")
    display_name: str | None = _job(
        None,
        help="name of the job in the Google Cloud console (default: ctrforge- and the command's name)",
        metavar="NAME",
    )
    env: Sequence[Any] = _access(
        (),
        help="environment variables to set in the job, each as NAME=VALUE, or as NAME to copy its value from"
        " your environment",
        metavar="NAME[=VALUE]",
    )
    service_account: str | None = _access(
        None, help="email address of the service account that the job runs as", metavar="EMAIL"
    )
    labels: dict[str, Any] | tuple[str, ...] | None = _job(
        None,
        help="Google Cloud labels to put on the job, such as team=ads,owner=growth",
        metavar="KEY=VALUE,...",
    )
    dry_run: bool = _waiting(
        False,
        help="check the settings and print the request, without submitting it; this needs no credentials",
    )

    def __post_init__(self) -> None:
        if isinstance(self.env, Mapping):
            object.__setattr__(self, "env", as_assignments(self.env))
        elif isinstance(self.env, str):  # one assignment, whose value may hold commas and spaces
            object.__setattr__(self, "env", [self.env])
        super().__post_init__()
        check_format("image", self.image, *IMAGE_FORMAT)
        check_format("output", self.output, *FOLDER_FORMAT)
        check_format("service_account", self.service_account, *ACCOUNT_FORMAT)
        length = _MAX_NAME_LENGTH
        check_format("display_name", self.display_name, rf".{{1,{length}}}", f"1 to {length} characters")

    @property
    def variables(self) -> dict[str, str]:
        """The job's environment variables. A dry run gets no value that was copied from this process."""
        return job_variables(self.env, hides_copied=self.dry_run)

    @property
    def label_map(self) -> dict[str, str]:
        """The labels of --labels as a dict, checked against Google Cloud's rules."""
        given = self.labels or {}
        pairs = given.items() if isinstance(given, dict) else (item.partition("=")[::2] for item in given)
        labels = {str(key): str(value) for key, value in pairs}
        for key, value in labels.items():
            label = f"{key}={value}"
            if not re.fullmatch(r"[^\W\d_][\w-]{0,62}=[\w-]{0,63}", label) or label != label.lower():
                raise SettingsError(
                    f"--labels: {label!r} is not a valid label. Keys and values take up to 63 lower-case "
                    "letters, digits, hyphens and underscores, and a key starts with a letter."
                )
        return labels


@dataclass(frozen=True, kw_only=True)
class JobSettings(ForwardingSettings, SubmissionSettings):
    """The settings of `ctrforge vertex preprocess`, which every other submitted job has too."""

    machine_type: str = _machine(
        "n1-standard-16", help="Vertex AI machine type on which the job runs", metavar="TYPE"
    )
    disk_size_gb: int | None = _machine(
        None,
        help="size of the boot disk, which holds scratch files of about 1.2 times the uncompressed input "
        "(default: worked out from the input files)",
        metavar="GB",
        minimum=MIN_DISK_GB,
    )
    spot: bool = _machine(False, help="use Spot machines, which cost less and can be pre-empted")
    flex_start: bool = _machine(
        False,
        help="let the job queue for up to a day until GPUs are free (L4, A100, H100, H200 and B200 only)",
    )
    reservation: str | None = _machine(
        None,
        help="take the machines from a Compute Engine reservation: `any`, or "
        "projects/PROJECT/zones/ZONE/reservations/NAME",
        metavar="NAME",
    )
    timeout_hours: float | None = _job(
        None,
        help="hours after which Vertex AI stops the job, or each trial of a study (default: 7 days)",
        metavar="HOURS",
        minimum=0.001,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        zone = f"{self.region}-a"
        reserved = rf"any|projects/[^/\s]+/zones/{re.escape(self.region)}-[a-z0-9]+/reservations/[^/\s]+"
        expected = f"`any`, or a full name such as projects/PROJECT/zones/{zone}/reservations/NAME"
        check_format("reservation", self.reservation, reserved, expected)
        for name, limit in _LIMITS.items():
            if (getattr(self, name) or 0) > limit:
                raise SettingsError(f"--{name} must be at most {limit}.")
        self._check_capacity()

    def _check_capacity(self) -> None:
        """Checks the flags that say how the job gets its machines: --spot, --flex_start and --reservation."""
        flags = [f"--{name}" for name in ("spot", "flex_start", "reservation") if getattr(self, name)]
        if len(flags) > 1:
            raise SettingsError(
                f"{' and '.join(flags)} are different ways to get machines. Give one of them."
            )
        if self.flex_start and not self.machine.supports_flex_start:
            raise SettingsError(
                f"--flex_start queues for L4, A100, H100, H200 and B200 GPUs only, and {self.machine_type} "
                "has none of them. Leave it out, or choose another --machine_type."
            )
        if self.flex_start and (self.timeout_hours or 0) > _MAX_FLEX_START_HOURS:
            raise SettingsError(
                f"with --flex_start, --timeout_hours must be at most {_MAX_FLEX_START_HOURS}."
            )

    @property
    def machine(self) -> Machine:
        """The machine type and GPUs of each of the job's replicas."""
        return Machine.of(self.machine_type, None, None)

    @property
    def machine_count(self) -> int:
        """The number of machines that run the job."""
        return 1


@dataclass(frozen=True, kw_only=True)
class GpuJobSettings(JobSettings):
    """Base of the settings of a job that may use GPUs."""

    machine_type: str = _machine(
        "a2-highgpu-1g", help="Vertex AI machine type on which the job runs", metavar="TYPE"
    )
    accelerator_type: str | None = _machine(
        None,
        help="type of GPU to attach to an N1 machine, such as NVIDIA_TESLA_T4; other machine types come with"
        " their GPUs",
        metavar="TYPE",
    )
    accelerator_count: int | None = _machine(
        None,
        help="number of GPUs to attach to an N1 machine (default: the fewest that the machine type allows)",
        minimum=1,
    )
    disk_size_gb: int = _machine(
        MIN_DISK_GB,
        help="size of the boot disk, where training keeps the best model and up to two checkpoints",
        metavar="GB",
        minimum=MIN_DISK_GB,
    )

    @property
    def machine(self) -> Machine:
        return Machine.of(self.machine_type, self.accelerator_type, self.accelerator_count)


@dataclass(frozen=True, kw_only=True)
class DoctorJobSettings(GpuJobSettings):
    """The settings of `ctrforge vertex doctor`."""

    timeout_hours: float | None = _job(
        0.5,
        help="hours after which Vertex AI stops the job, so that a hang costs little",
        metavar="HOURS",
        minimum=0.001,
    )


@dataclass(frozen=True, kw_only=True)
class CpuJobSettings(GpuJobSettings):
    """The settings of `ctrforge vertex auto`, `evaluate` and `predict`, which by default use no GPU."""

    machine_type: str = _machine(
        "n2-standard-16", help="Vertex AI machine type on which the job runs", metavar="TYPE"
    )


@dataclass(frozen=True, kw_only=True)
class TrainJobSettings(GpuJobSettings):
    """The settings of `ctrforge vertex train`."""

    replicas: int = _machine(1, help="number of machines that train one model together", minimum=1)
    tensorboard: str | None = _job(
        None,
        help="Vertex AI TensorBoard instance that receives the training curves: "
        "projects/PROJECT/locations/REGION/tensorboards/ID",
        metavar="NAME",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensorboard is None:
            return
        if not re.fullmatch(rf"projects/[^/\s]+/locations/{self.region}/tensorboards/\d+", self.tensorboard):
            raise SettingsError(
                "--tensorboard must be the full name of an instance in the job's region, such as "
                f"projects/123/locations/{self.region}/tensorboards/456, not {self.tensorboard!r}."
            )
        if not self.service_account:
            raise SettingsError("Vertex AI TensorBoard needs a --service_account to upload as. Add one.")

    @property
    def machine_count(self) -> int:
        return self.replicas


@dataclass(frozen=True, kw_only=True)
class TuneJobSettings(StudySettings, TrainJobSettings):
    """The settings of `ctrforge vertex tune`."""

    def counts(self, study: Study) -> dict[str, int]:
        """The study's trial counts, which by default allow every trial to fail.

        Without a limit on failures, Vertex AI would end the study if its first trial failed.
        """
        counts = super().counts(study)
        if self.max_failed_trial_count is None and "maxFailedTrialCount" not in study.counts:
            counts["maxFailedTrialCount"] = counts["maxTrialCount"]
        return counts
