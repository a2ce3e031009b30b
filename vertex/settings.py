"""The settings of `ctrforge vertex` and `ctrforge tune`."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ctrforge.errors import SettingsError
from ctrforge.settings import Settings, setting
from vertex.machines import Machine
from vertex.study import Study

JOB_NAME = r"projects/[^/\s]+/locations/([a-z0-9-]+)/(customJobs|hyperparameterTuningJobs)/\d+"
_DEFAULT_TRIALS = 20
_LIMITS = {"disk_size_gb": 64_000, "timeout_hours": 365 * 24}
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
    output: str = setting(help="the gs:// folder for the job's results")
    display_name: str | None = setting(None, help="the job's name in the console")
    machine_type: str = setting("n1-standard-16", help="a Vertex AI machine")
    disk_size_gb: int = setting(
        100, help="the boot disk, which also holds files on their way to the bucket", minimum=100
    )
    spot: bool = setting(False, help="use Spot machines, which cost less and can be pre-empted")
    service_account: str | None = setting(None, help="the address of the account that the job runs as")
    timeout_hours: float | None = setting(
        None, help="ends the job, or each trial (default: 7 days)", minimum=0.001
    )
    labels: dict[str, Any] | tuple[str, ...] | None = setting(None, help="such as team=ads,owner=growth")
    dry_run: bool = setting(False, help="check, and print the request; needs no credentials")

    def __post_init__(self) -> None:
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
            ("display_name", rf".{{1,{_MAX_NAME_LENGTH}}}", f"1 to {_MAX_NAME_LENGTH} characters"),
        ]:
            if (value := getattr(self, name)) is not None and not re.fullmatch(pattern, value):
                raise SettingsError(f"--{name} must be {expected}, not {value!r}.")
        for name, most in _LIMITS.items():
            if (getattr(self, name) or 0) > most:
                raise SettingsError(f"--{name} must be at most {most}.")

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
class TrainJobSettings(JobSettings):
    machine_type: str = setting("a2-highgpu-1g", help="a Vertex AI machine")
    accelerator_type: str | None = setting(None, help="for an N1 machine, such as NVIDIA_TESLA_T4")
    accelerator_count: int | None = setting(None, help="for an N1 machine (default: the fewest)", minimum=1)
    replicas: int = setting(1, help="how many such machines train one model", minimum=1)

    @property
    def machine(self) -> Machine:
        return Machine.of(self.machine_type, self.accelerator_type, self.accelerator_count)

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
        None, help="this many failed trials end the study; 0, the default, is unset", minimum=0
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
    pass


@dataclass(frozen=True, kw_only=True)
class TuneSettings(StudySettings):
    output: str = setting(help="the folder that gets each trial, and the best model in best/")
    seed: int = setting(0, help="decides which points are tried", minimum=0)
