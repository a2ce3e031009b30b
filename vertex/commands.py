"""The commands `ctrforge tune`, `ctrforge pipeline` and `ctrforge vertex`."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ctrforge.cli import Command, Group
from ctrforge.errors import SettingsError, UnknownFlagError
from inference.commands.evaluate import FAILED_GATE_EXIT_CODE
from trainer.doctor import report
from vertex.deployment.registry import register
from vertex.deployment.rollout import deploy, rollback
from vertex.deployment.settings import DeploySettings, RegisterSettings, RollbackSettings
from vertex.forwarded import without_flag
from vertex.jobs import settings, submit
from vertex.pipeline.local import run_pipeline
from vertex.pipeline.remote import schedules, submit_pipeline
from vertex.pipeline.settings import PipelineSettings, ScheduleSettings, VertexPipelineSettings
from vertex.tuning.local import tune
from vertex.tuning.settings import TuneSettings
from vertex.tuning.space import as_flags
from vertex.tuning.trials import table


class _JobCommand(Command):
    """A command that prints a job's or study's result, or the request of a dry run."""

    def render(self, result: Mapping[str, Any]) -> str:
        if result.keys() & {"displayName", "updateMask", "evaluate"}:  # a dry run's request or configs
            return json.dumps(result, indent=2)
        if "schedules" in result:
            return "\n\n".join(map(super().render, result["schedules"])) or "There is no schedule."
        if "traffic" in result:
            result = {
                **result,
                "traffic": ", ".join(f"{name} {share}%" for name, share in result["traffic"].items()),
            }
        if "ok" in result:  # the result of a doctor's job
            job = {name: result.get(name) for name in ("job", "state", "output")}
            return f"{report.render(result)}\n\n{super().render(job)}"
        rest = {name: value for name, value in result.items() if name != "trials"}
        if "parameters" in rest:
            rest["parameters"] = shlex.join(as_flags(rest["parameters"]))
        tables = [table(result)] if result.get("trials") else []
        return "\n\n".join([*tables, super().render(rest)])

    def exit_code(self, result: Mapping[str, Any]) -> int:
        return FAILED_GATE_EXIT_CODE if result.get("passed") is False else 0 if result.get("ok", True) else 1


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
_SCORING = "--model_dir gs://my-bucket/run/model --data gs://my-bucket/day_2.csv"
_JOB = "projects/123/locations/us-central1/customJobs/456"

tune_command = _ForwardingCommand(
    "tune",
    "Run a hyperparameter study on this machine. The trainer's flags follow `--`.",
    TuneSettings,
    tune,
    example="ctrforge tune --study study.yaml --output study -- -t data/train -v data/valid",
)
pipeline_command = _JobCommand(
    "pipeline",
    "Preprocess, train and evaluate, and put the model in service if it passes.",
    PipelineSettings,
    run_pipeline,
    example="ctrforge pipeline --spec pipeline.yaml --output clicks",
    usage="--spec FILE --output DIR [FLAG...]",
)
vertex_command = Group(
    "vertex",
    "Run jobs and pipelines on Vertex AI, and deploy models there.",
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
            settings.CpuJobSettings,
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
        _ForwardingCommand(
            "vertex evaluate",
            "Evaluate a model in a Vertex AI job. The flags of `ctrforge evaluate` follow `--`.",
            settings.CpuJobSettings,
            submit.submit_evaluate,
            example=f"ctrforge vertex evaluate {_CLOUD} --output gs://my-bucket/check -- {_SCORING}",
        ),
        _ForwardingCommand(
            "vertex predict",
            "Score rows in a Vertex AI job. The flags of `ctrforge predict` follow `--`.",
            settings.CpuJobSettings,
            submit.submit_predict,
            example=f"ctrforge vertex predict {_CLOUD} --output gs://my-bucket/scores -- {_SCORING}",
        ),
        _ForwardingCommand(
            "vertex register",
            "Add a model to the Model Registry as a new version. Any flags of `ctrforge serve` follow `--`.",
            RegisterSettings,
            register,
            example="ctrforge vertex register --project my-project --model_dir gs://my-bucket/run/model "
            "--model_id clicks --serving_image us-docker.pkg.dev/my-project/ml/server",
        ),
        _JobCommand(
            "vertex deploy",
            "Deploy a registered version as a canary, check it, and give it an endpoint's traffic.",
            DeploySettings,
            deploy,
            example="ctrforge vertex deploy --project my-project --model clicks@3 --endpoint clicks",
        ),
        _JobCommand(
            "vertex rollback",
            "Give an endpoint's traffic back to the version that had it before.",
            RollbackSettings,
            rollback,
            example="ctrforge vertex rollback --project my-project --endpoint clicks",
        ),
        _JobCommand(
            "vertex pipeline",
            "Run a pipeline from raw rows to an endpoint, once or on a schedule.",
            VertexPipelineSettings,
            submit_pipeline,
            example=f"ctrforge vertex pipeline {_CLOUD} --spec pipeline.yaml --output gs://my-bucket/clicks",
        ),
        _JobCommand(
            "vertex schedules",
            "List the pipelines' schedules, or pause, resume or delete one.",
            ScheduleSettings,
            schedules,
            example="ctrforge vertex schedules --project my-project --pause 123",
        ),
        _NamedJobCommand(
            "vertex status",
            "Show the state and result of a Vertex AI job or pipeline run.",
            settings.StatusSettings,
            submit.status,
            example=f"ctrforge vertex status --job {_JOB} --wait",
        ),
        _NamedJobCommand(
            "vertex cancel",
            "Stop a Vertex AI job, or a pipeline run with its jobs.",
            settings.CancelSettings,
            submit.cancel,
            example=f"ctrforge vertex cancel --job {_JOB}",
        ),
    ],
)
