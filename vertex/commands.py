"""`ctrforge tune` and `ctrforge vertex`."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ctrforge.cli import Command, Group
from ctrforge.errors import SettingsError, UnknownFlagError
from trainer.doctor import report
from vertex import settings
from vertex.forwarded import without_flag
from vertex.jobs import submit
from vertex.tuning.local import tune
from vertex.tuning.space import as_flags
from vertex.tuning.trials import table


class _JobCommand(Command):
    def render(self, result: Mapping[str, Any]) -> str:
        if "displayName" in result:  # a dry run's request
            return json.dumps(result, indent=2)
        if "ok" in result:  # the doctor's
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
    """What follows `--` belongs to the job."""

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        end = argv.index("--") if "--" in argv else len(argv)
        try:
            return {**super().read(argv[:end]), "flags": argv[end + 1 :]}
        except UnknownFlagError as error:
            raise SettingsError(str(error), "The job's own flags go after `--`.") from None


class _NamingCommand(_JobCommand):
    """The job's name needs no flag."""

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        words, name = without_flag(argv, "--job")
        bare = [
            w for n, w in enumerate(words) if w.startswith("projects/") or (n == 0 and not w.startswith("-"))
        ]
        named = [f"--job={job}" for job in [*bare[:1], name] if job is not None]
        return super().read([*(word for word in words if word not in bare[:1]), *named])


tune_command = _ForwardingCommand(
    "tune", "Run a study on this machine. The trainer's flags follow `--`.", settings.TuneSettings, tune
)
vertex_command = Group(
    "vertex",
    "Run jobs on Vertex AI.",
    [
        _ForwardingCommand(
            "vertex doctor",
            "Check that the image can train on a machine. The doctor's flags follow `--`.",
            settings.DoctorJobSettings,
            submit.submit_doctor,
        ),
        _ForwardingCommand(
            "vertex preprocess",
            "Preprocess in a job. Its flags follow `--`.",
            settings.JobSettings,
            submit.submit_preprocess,
        ),
        _ForwardingCommand(
            "vertex train",
            "Train in a job. The trainer's flags follow `--`.",
            settings.TrainJobSettings,
            submit.submit_train,
        ),
        _ForwardingCommand(
            "vertex tune",
            "Run a study. The trainer's flags follow `--`.",
            settings.TuneJobSettings,
            submit.submit_tune,
        ),
        _NamingCommand(
            "vertex status", "Show a job's state and result.", settings.StatusSettings, submit.status
        ),
        _NamingCommand("vertex cancel", "Stop a job.", settings.CancelSettings, submit.cancel),
    ],
)
