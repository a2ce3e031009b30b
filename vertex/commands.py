"""The commands `ctrforge tune` and `ctrforge vertex`."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ctrforge.cli import Command, Group
from ctrforge.errors import SettingsError, UnknownFlagError
from trainer.doctor import report
from vertex.forwarded import without_flag
from vertex.jobs import settings, submit
from vertex.tuning.local import tune
from vertex.tuning.settings import TuneSettings
from vertex.tuning.space import as_flags
from vertex.tuning.trials import table


class _JobCommand(Command):
    """A command that prints a job's or study's result, or the request of a dry run."""

    def render(self, result: Mapping[str, Any]) -> str:
        if "displayName" in result:  # a dry run's request
            return json.dumps(result, indent=2)
        if "ok" in result:  # the result of a doctor's job
            job = {name: result.get(name) for name in ("job", "state", "output")}
            return f"{report.render(result)}\n\n{super().render(job)}"
        rest = {name: value for name, value in result.items() if name != "trials"}
        if "parameters" in rest:
            rest["parameters"] = shlex.join(as_flags(rest["parameters"]))
        tables = [table(result)] if result.get("trials") else []
        return "\n\n".join([*tables, super().render(rest)])

    def exit_code(self, result: Mapping[str, Any]) -> int:
        return 0 if result.get("ok", True) else 1


class _ForwardingCommand(_JobCommand):
    """A command that passes the words after `--` on to its job, as the setting `flags`."""

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        end = argv.index("--") if "--" in argv else len(argv)
        try:
            return {**super().read(argv[:end]), "flags": argv[end + 1 :]}
        except UnknownFlagError as error:
            raise SettingsError(str(error), "The job's own flags go after `--`.") from None


class _NamedJobCommand(_JobCommand):
    """A command that takes a job's name as a bare word, as well as with `--job`."""

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        words, name = without_flag(argv, "--job")
        bare = [
            word
            for position, word in enumerate(words)
            if word.startswith("projects/") or (position == 0 and not word.startswith("-"))
        ]
        named = [f"--job={job}" for job in [*bare[:1], name] if job is not None]
        return super().read([*(word for word in words if word not in bare[:1]), *named])


_CLOUD = "--project my-project --image us-docker.pkg.dev/my-project/ml/ctrforge"
_DATA = "-t gs://my-bucket/data/train -v gs://my-bucket/data/valid"
_JOB = "projects/123/locations/us-central1/customJobs/456"

tune_command = _ForwardingCommand(
    "tune",
    "Run a hyperparameter study on this machine. The trainer's flags follow `--`.",
    TuneSettings,
    tune,
    example="ctrforge tune --study study.yaml --output study -- -t data/train -v data/valid",
)
vertex_command = Group(
    "vertex",
    "Run jobs on Vertex AI.",
    [
        _ForwardingCommand(
            "vertex doctor",
            "Check that the image can train on a machine type. The doctor's flags follow `--`.",
            settings.DoctorJobSettings,
            submit.submit_doctor,
            example=f"ctrforge vertex doctor {_CLOUD} --output gs://my-bucket/doctor",
        ),
        _ForwardingCommand(
            "vertex preprocess",
            "Preprocess raw files in a Vertex AI job. The flags of `ctrforge preprocess` follow `--`.",
            settings.JobSettings,
            submit.submit_preprocess,
            example=f"ctrforge vertex preprocess {_CLOUD} --output gs://my-bucket/data -- "
            "--preset criteo --train gs://my-bucket/day_0.gz --valid gs://my-bucket/day_1.gz",
        ),
        _ForwardingCommand(
            "vertex train",
            "Train a model in a Vertex AI job. The trainer's flags follow `--`.",
            settings.TrainJobSettings,
            submit.submit_train,
            example=f"ctrforge vertex train {_CLOUD} --output gs://my-bucket/run -- {_DATA}",
        ),
        _ForwardingCommand(
            "vertex auto",
            "Choose and train a model in a Vertex AI job. The flags of `ctrforge auto` follow `--`.",
            settings.AutoJobSettings,
            submit.submit_auto,
            example=f"ctrforge vertex auto {_CLOUD} --output gs://my-bucket/auto -- "
            "--train gs://my-bucket/clicks.csv --label clicked",
        ),
        _ForwardingCommand(
            "vertex tune",
            "Run a hyperparameter study on Vertex AI. The trainer's flags follow `--`.",
            settings.TuneJobSettings,
            submit.submit_tune,
            example=f"ctrforge vertex tune {_CLOUD} --output gs://my-bucket/study "
            f"--study study.yaml -- {_DATA}",
        ),
        _NamedJobCommand(
            "vertex status",
            "Show a Vertex AI job's state and result.",
            settings.StatusSettings,
            submit.status,
            example=f"ctrforge vertex status --job {_JOB} --wait",
        ),
        _NamedJobCommand(
            "vertex cancel",
            "Stop a Vertex AI job.",
            settings.CancelSettings,
            submit.cancel,
            example=f"ctrforge vertex cancel --job {_JOB}",
        ),
    ],
)
