"""The settings of `ctrforge pipeline`, `ctrforge vertex pipeline` and `ctrforge vertex schedules`."""

from dataclasses import dataclass
from functools import partial

from ctrforge.errors import SettingsError
from ctrforge.settings import Settings, setting
from vertex.jobs.settings import IMAGE_FORMAT, ProjectSettings, SubmissionSettings, check_format

_run = partial(setting, group="Pipeline")
_SPEC_HELP = "YAML file with the sections preprocess, train (or tune, or auto), evaluate and deploy"
_DATE_HELP = "the day that {date} stands for in the spec (default: today, in the spec's time zone)"


@dataclass(frozen=True, kw_only=True)
class PipelineSettings(Settings):
    """The settings of `ctrforge pipeline`."""

    spec: str | None = _run(None, help=_SPEC_HELP, metavar="FILE")
    output: str = _run(
        help="folder of the runs, in which `current` leads to the model in service", metavar="DIR"
    )
    date: str | None = _run(None, help=_DATE_HELP, metavar="YYYY-MM-DD")
    restart: bool = _run(False, help="begin a new run, even if the last one is unfinished")
    rollback: bool = _run(False, help="run nothing, and put back the model that the one in service replaced")
    dry_run: bool = _run(False, help="check the spec, and print each step's config without running it")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rollback and (self.spec or self.date or self.restart or self.dry_run):
            raise SettingsError("--rollback takes only --output. Leave the other flags out.")
        if not self.rollback and not self.spec:
            raise SettingsError("--spec must be given. See --help.")
        if "://" in self.output:
            raise SettingsError(
                "--output must be on this machine, because a bucket can't hold the link `current`.",
                "For a bucket, use `ctrforge vertex pipeline`.",
            )


@dataclass(frozen=True, kw_only=True)
class VertexPipelineSettings(SubmissionSettings):
    """The settings of `ctrforge vertex pipeline`."""

    spec: str = _run(help=_SPEC_HELP, metavar="FILE")
    date: str | None = _run(None, help=_DATE_HELP, metavar="YYYY-MM-DD")
    schedule: str | None = _run(
        None,
        help="run at these times in the spec's time zone, such as '0 3 * * *', in place of any earlier "
        "schedule for --output (default: run once, now)",
        metavar="CRON",
    )
    pipeline_image: str | None = _run(
        None,
        help="the portable image in which the steps submit their jobs (default: --image)",
        metavar="IMAGE",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_format("pipeline_image", self.pipeline_image, *IMAGE_FORMAT)
        check_format(
            "schedule", self.schedule, r"[\w*/,-]+( +[\w*/,-]+){4}", "five fields, such as '0 3 * * *'"
        )
        if self.schedule and self.date:
            raise SettingsError("each run of a --schedule has its own date. Leave --date out.")
        if self.image_type == "hugectr" and not self.pipeline_image:
            raise SettingsError(
                "the hugectr image can't run a pipeline's steps.",
                "Give the portable one as --pipeline_image.",
            )


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings(ProjectSettings):
    """The settings of `ctrforge vertex schedules`."""

    pause: str | None = _run(
        None, help="start no more runs of this schedule until it is resumed", metavar="ID"
    )
    resume: str | None = _run(
        None, help="resume this schedule, without making up for missed runs", metavar="ID"
    )
    delete: str | None = _run(None, help="delete this schedule; its runs and their models stay", metavar="ID")

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.pause, self.resume, self.delete))) > 1:
            raise SettingsError("give one of --pause, --resume and --delete.")
