"""The settings of `ctrforge vertex` and `ctrforge tune`."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctrforge.errors import SettingsError
from ctrforge.settings import Settings, setting
from vertex.jobs.images import ImageType
from vertex.jobs.machines import Machine
from vertex.jobs.variables import as_assignments, job_variables
from vertex.tuning.study import Study

JOB_COLLECTION = r"projects/[^/\s]+/locations/([a-z0-9-]+)/(customJobs|hyperparameterTuningJobs)"
JOB_NAME = rf"{JOB_COLLECTION}/\d+"
MIN_DISK_GB, MAX_DISK_GB = 100, 64_000
_DEFAULT_TRIALS = 20
_MAX_FLEX_START_HOURS = 7 * 24
_LIMITS = {"disk_size_gb": MAX_DISK_GB, "timeout_hours": 365 * 24}
_MAX_NAME_LENGTH = 128


@dataclass(frozen=True, kw_only=True)
class ForwardingSettings(Settings):
    flags: Sequence[Any] = setting((), help="the job's own flags, as after `--`", python_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.flags, str):
            object.__setattr__(self, "flags", shlex.split(self.flags))
        super().__post_init__()

    @property
    def words(self) -> list[str]:
        return [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in self.flags]


@dataclass(frozen=True, kw_only=True)
class ServiceSettings(Settings):
    api_endpoint: str | None = setting(None, help="in place of the region's public endpoint")


@dataclass(frozen=True, kw_only=True)
class WaitingSettings(ServiceSettings):
    wait: bool = setting(True, help="follow the job to its end")
    poll_seconds: float = setting(15.0, help="time between looks at the job", minimum=0.01)


@dataclass(frozen=True, kw_only=True)
class CancelSettings(ServiceSettings):
    job: str = setting(help="the job's full name, projects/...")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(JOB_NAME, self.job):
            raise SettingsError(
                f"{self.job!r} is not a job's full name. Give what its submission printed, such as "
                "projects/123/locations/us-central1/customJobs/456."
            )


@dataclass(frozen=True, kw_only=True)
class StatusSettings(CancelSettings, WaitingSettings):
    wait: bool = setting(False, help="follow the job to its end")


@dataclass(frozen=True, kw_only=True)
class JobSettings(ForwardingSettings, WaitingSettings):
    project: str = setting(help="the Google Cloud project's id")
    region: str = setting("us-central1", help="where the job runs; the bucket must be there too")
    image: str = setting(help="the image that `make push` uploaded")
    image_type: ImageType | None = setting(
        None, help="which of the Dockerfile's images that is; a job that it can't run is then refused"
    )
    output: str = setting(help="the gs:// folder for the job's results")
    display_name: str | None = setting(None, help="the job's name in the console")
    machine_type: str = setting("n1-standard-16", help="a Vertex AI machine")
    disk_size_gb: int | None = setting(
        None,
        help="size of the boot disk, which holds scratch files of about 1.2 times the uncompressed input "
        "(default: worked out from the input files)",
        minimum=MIN_DISK_GB,
    )
    spot: bool = setting(False, help="use Spot machines, which cost less and can be pre-empted")
    flex_start: bool = setting(
        False, help="queue for up to a day until the GPUs are free (L4, A100, H100, H200 and B200 only)"
    )
    reservation: str | None = setting(
        None, help="use reserved machines: `any`, or projects/PROJECT/zones/ZONE/reservations/NAME"
    )
    env: Sequence[Any] = setting(
        (), help="the job's environment variables, each as NAME=VALUE, or as NAME to copy its value from here"
    )
    service_account: str | None = setting(None, help="the address of the account that the job runs as")
    timeout_hours: float | None = setting(
        None, help="ends the job, or each trial (default: 7 days)", minimum=0.001
    )
    labels: dict[str, Any] | tuple[str, ...] | None = setting(None, help="such as team=ads,owner=growth")
    dry_run: bool = setting(False, help="check, and print the request; needs no credentials")

    def __post_init__(self) -> None:
        if isinstance(self.env, Mapping):
            object.__setattr__(self, "env", as_assignments(self.env))
        elif isinstance(self.env, str):  # one assignment, whose value may hold commas and spaces
            object.__setattr__(self, "env", [self.env])
        super().__post_init__()
        for name, pattern, expected in [
            ("project", r"[a-z0-9][a-z0-9.:-]*", "a project's id, such as my-project"),
            ("region", r"[a-z]+-[a-z]+\d+", "a region, such as us-central1"),
            (
                "image",
                r"[a-z0-9][\w.:-]*(/[a-z0-9][\w.-]*)+(:[\w.-]+)?(@sha256:\w+)?",
                "a pushed image's full name",
            ),
            ("output", r"gs://.+", "a folder in a bucket, gs://BUCKET/PATH"),
            (
                "service_account",
                r"[^@\s]+@[^@\s]+",
                "an account's address, NAME@PROJECT.iam.gserviceaccount.com",
            ),
            (
                "reservation",
                rf"any|projects/[^/\s]+/zones/{re.escape(self.region)}-[a-z0-9]+/reservations/[^/\s]+",
                f"`any`, or a full name such as projects/PROJECT/zones/{self.region}-a/reservations/NAME",
            ),
            ("display_name", rf".{{1,{_MAX_NAME_LENGTH}}}", f"1 to {_MAX_NAME_LENGTH} characters"),
        ]:
            if (value := getattr(self, name)) is not None and not re.fullmatch(pattern, value):
                raise SettingsError(f"--{name} must be {expected}, not {value!r}.")
        for name, most in _LIMITS.items():
            if (getattr(self, name) or 0) > most:
                raise SettingsError(f"--{name} must be at most {most}.")
        self._check_capacity()

    def _check_capacity(self) -> None:
        ways = [f"--{name}" for name in ("spot", "flex_start", "reservation") if getattr(self, name)]
        if len(ways) > 1:
            raise SettingsError(f"{' and '.join(ways)} are different ways to get machines. Give one of them.")
        if self.flex_start and not self.machine.takes_flex_start:
            raise SettingsError(
                f"--flex_start queues for L4, A100, H100, H200 and B200 GPUs only, and {self.machine_type} "
                "has none of them. Leave it out, or choose another --machine_type."
            )
        if self.flex_start and (self.timeout_hours or 0) > _MAX_FLEX_START_HOURS:
            raise SettingsError(
                f"with --flex_start, --timeout_hours must be at most {_MAX_FLEX_START_HOURS}."
            )

    @property
    def variables(self) -> dict[str, str]:
        """The job's environment variables. A dry run gets no value that was copied from this process."""
        return job_variables(self.env, hides_copied=self.dry_run)

    @property
    def machine(self) -> Machine:
        return Machine.of(self.machine_type, None, None)

    @property
    def machine_count(self) -> int:
        return 1

    @property
    def label_map(self) -> dict[str, str]:
        given = self.labels or {}
        pairs = given.items() if isinstance(given, dict) else (item.partition("=")[::2] for item in given)
        labels = {str(key): str(value) for key, value in pairs}
        for key, value in labels.items():
            label = f"{key}={value}"
            if not re.fullmatch(r"[^\W\d_][\w-]{0,62}=[\w-]{0,63}", label) or label != label.lower():
                raise SettingsError(
                    f"--labels: {label!r} is no label. Keys and values take up to 63 lower-case letters, "
                    "digits, hyphens and underscores, and a key starts with a letter."
                )
        return labels


@dataclass(frozen=True, kw_only=True)
class GpuJobSettings(JobSettings):
    machine_type: str = setting("a2-highgpu-1g", help="a Vertex AI machine")
    accelerator_type: str | None = setting(None, help="for an N1 machine, such as NVIDIA_TESLA_T4")
    accelerator_count: int | None = setting(None, help="for an N1 machine (default: the fewest)", minimum=1)
    disk_size_gb: int = setting(
        MIN_DISK_GB,
        help="size of the boot disk, where training keeps the best model and up to two checkpoints",
        minimum=MIN_DISK_GB,
    )

    @property
    def machine(self) -> Machine:
        return Machine.of(self.machine_type, self.accelerator_type, self.accelerator_count)


@dataclass(frozen=True, kw_only=True)
class DoctorJobSettings(GpuJobSettings):
    timeout_hours: float | None = setting(
        0.5, help="ends the job, so that a hang costs little", minimum=0.001
    )


@dataclass(frozen=True, kw_only=True)
class TrainJobSettings(GpuJobSettings):
    replicas: int = setting(1, help="how many such machines train one model", minimum=1)
    tensorboard: str | None = setting(
        None, help="a Vertex AI TensorBoard that gets the curves: projects/P/locations/REGION/tensorboards/ID"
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
class StudySettings(ForwardingSettings):
    study: str = setting(help="a YAML file with Vertex AI's StudySpec")
    max_trial_count: int | None = setting(
        None, help=f"how many trials (default: {_DEFAULT_TRIALS})", minimum=1
    )
    parallel_trial_count: int | None = setting(None, help="how many at a time (default: 1)", minimum=1)
    max_failed_trial_count: int | None = setting(
        None,
        help="this many failed trials end the study; with 0, Vertex AI ends it if the first trial fails "
        "(default: failures don't end it)",
        minimum=0,
    )

    def counts(self, study: Study) -> dict[str, int]:
        """Flags override the study file."""
        flags = {
            "maxTrialCount": self.max_trial_count,
            "parallelTrialCount": self.parallel_trial_count,
            "maxFailedTrialCount": self.max_failed_trial_count,
        }
        counts = {"maxTrialCount": _DEFAULT_TRIALS, "parallelTrialCount": 1, "maxFailedTrialCount": 0}
        counts |= study.counts | {name: count for name, count in flags.items() if count is not None}
        total, parallel, failed = counts.values()
        if not (1 <= parallel <= total and 0 <= failed <= total):
            raise SettingsError(
                f"a study of {total} trials can't run {parallel} at a time and allow {failed} to fail. "
                "Raise --max_trial_count, or lower the other counts."
            )
        return counts


@dataclass(frozen=True, kw_only=True)
class TuneJobSettings(StudySettings, TrainJobSettings):
    def counts(self, study: Study) -> dict[str, int]:
        """Without a limit on failures, Vertex AI would end the study if its first trial failed."""
        counts = super().counts(study)
        if self.max_failed_trial_count is None and "maxFailedTrialCount" not in study.counts:
            counts["maxFailedTrialCount"] = counts["maxTrialCount"]
        return counts


@dataclass(frozen=True, kw_only=True)
class TuneSettings(StudySettings):
    output: str = setting(help="the folder that gets each trial, and the best model in best/")
    seed: int = setting(0, help="decides which points are tried", minimum=0)
