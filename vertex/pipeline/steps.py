"""The steps of a pipeline on Vertex AI. Each runs on a small machine, and submits heavy work as a job."""

import datetime
import hashlib
import json
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ctrforge.cli import report
from ctrforge.errors import CtrforgeError, JobError, SettingsError, listing
from ctrforge.io import mirror
from ctrforge.io.paths import local_path
from ctrforge.log import log
from ctrforge.runtime.processes import on_sigterm
from ctrforge.settings import Settings
from inference.commands.evaluate import FAILED_GATE_EXIT_CODE
from vertex.deployment.endpoint import Endpoint
from vertex.deployment.registry import register
from vertex.deployment.rollout import deploy
from vertex.deployment.settings import DeploySettings, RegisterSettings
from vertex.jobs import submit
from vertex.jobs.connection import NotFoundError
from vertex.jobs.requests import EVALUATION_FILE
from vertex.jobs.results import TERMINAL_STATES, state_of
from vertex.jobs.service import Service
from vertex.jobs.settings import RUN_LABEL
from vertex.pipeline.runs import Run, all_runs, new_run
from vertex.pipeline.spec import Config, Spec

# The label that all runs of one pipeline have.
PIPELINE_LABEL = "ctrforge_pipeline"
SUBMITTERS: dict[str, Callable[..., dict[str, Any]]] = {
    "preprocess": submit.submit_preprocess,
    "train": submit.submit_train,
    "tune": submit.submit_tune,
    "auto": submit.submit_auto,
    "evaluate": submit.submit_evaluate,
}
# What an old run loses. Its model and report stay, because the registry's versions point at them.
_PRUNED = ("data", "training/checkpoints")


@dataclass(frozen=True)
class Plan:
    """All that the steps need: the spec, and the `shared` settings of the jobs, such as the project."""

    spec: Spec
    shared: Mapping[str, Any]
    output: str

    def to_text(self) -> str:
        return json.dumps({"spec": self.spec.content, "shared": self.shared, "output": self.output})

    @classmethod
    def from_text(cls, text: str) -> "Plan":
        content = json.loads(text)
        return cls(Spec(content["spec"]), content["shared"], content["output"])

    @property
    def parent(self) -> str:
        return f"projects/{self.shared['project']}/locations/{self.shared['region']}"

    @property
    def label(self) -> str:
        """The value of the label by which the pipeline's runs and its schedule are found."""
        return hashlib.sha256(self.output.encode()).hexdigest()[:32]

    @cached_property
    def service(self) -> Service:
        return Service(self.shared["region"], self.shared.get("api_endpoint"))

    def active_runs(self) -> list[str]:
        """The full names of this pipeline's runs that have not ended."""
        found = self.service.labelled(self.parent, "pipelineJobs", f"{PIPELINE_LABEL}={self.label}")
        return [job["name"] for job in found if state_of(job) not in TERMINAL_STATES]

    def job_settings(self, command: str) -> Config:
        """The settings of one step's job, apart from its output and flags."""
        machines = self.spec.section("machines")
        own = machines.get(command if command in ("preprocess", "evaluate") else "train") or {}
        return {**self.shared, **(self.spec.section("tune") if command == "tune" else {}), **own}

    def deploy_settings(self, kind: type[Settings]) -> Config:
        """The keys of the section `deploy` that `register` or else `deploy` takes."""
        section = self.spec.section("deploy")
        section.setdefault("model_id", section.get("endpoint"))
        place = {name: self.shared.get(name) for name in ("project", "region", "api_endpoint")}
        of_register = {option.name for option in RegisterSettings.options()}
        return {
            key: value for key, value in section.items() if (key in of_register) == (kind is RegisterSettings)
        } | place

    def model_in_service(self) -> str | None:
        """The folder of the model that has most of the endpoint's traffic."""
        try:
            name = f"{self.parent}/endpoints/{self.spec.section('deploy')['endpoint']}"
            live = Endpoint(self.service, name).in_service
        except NotFoundError:
            return None
        if live is None:
            return None
        return self.service.read(f"read {live}", "Model.GetModel", {"name": live.name})["artifactUri"]


def run_step(step: str, plan_text: str, argument: str) -> str:
    """Runs a step in its container, and returns the full name of the pipeline's run.

    `argument` is that name, or for the first step the run's date. An error ends the process with its code.
    """
    plan = Plan.from_text(plan_text)
    try:
        with on_sigterm(lambda: sys.exit(128 + signal.SIGTERM)):
            if step == "start":
                return _start(plan, argument)
            run = Run.read(plan.output, argument.rpartition("/")[2])
            if run is None:
                raise JobError(f"the record of {argument} is gone from {plan.output}.", "Start a new run.")
            dated = replace(plan, spec=plan.spec.on(datetime.date.fromisoformat(run.date)))
            _STEPS[step](_Step(dated, run, argument))
            run.save()
            return argument
    except CtrforgeError as error:
        sys.exit(report(error))


def _start(plan: Plan, date: str) -> str:
    active = plan.active_runs()
    if len(active) != 1:
        raise SettingsError(
            f"this pipeline may have one run at a time, and has {listing(active)}.",
            "Wait for the other to end, or cancel it.",
        )
    in_service = plan.model_in_service()
    relative = in_service and in_service.removeprefix(f"{plan.output}/")
    new_run(plan.output, active[0].rpartition("/")[2], plan.spec, plan.spec.date_of_run(date), relative)
    for old in all_runs(plan.output)[: -plan.spec.content["keep_runs"]]:
        for part in _PRUNED:
            mirror.discard(local_path(f"{old.folder}/{part}"))
    return active[0]


@dataclass(frozen=True)
class _Step:
    plan: Plan
    run: Run
    # The full name of the pipeline's run.
    name: str

    def _job(self, command: str, output: str, config: Config) -> dict[str, Any]:
        """Runs a command as a job, which is cancelled if this step ends before it."""
        settings = self.plan.job_settings(command)
        settings["labels"] = {**settings.get("labels", {}), RUN_LABEL: submit.run_label(self.name)}
        flags = self.run.config_flags("train" if command == "tune" else command, config)
        try:
            return SUBMITTERS[command](**settings, output=output, flags=flags)
        except BaseException:
            submit.cancel_jobs_of(self.plan.service, self.name)
            raise

    def preprocess(self) -> None:
        self._job(
            "preprocess", self.run.data, self.plan.spec.preprocess_config(self.run.located(self.run.start))
        )
        self.run.has_data = True

    def train(self) -> None:
        run, spec = self.run, self.plan.spec
        config = spec.training_config(run.data, run.located(run.start))
        run.model = run.relative(self._job(spec.trainer, f"{run.folder}/training", config)["model_dir"])

    def evaluate(self) -> None:
        run = self.run
        baseline = self.plan.model_in_service()
        config = run.evaluate_config(self.plan.spec, baseline)
        result = self._job("evaluate", run.folder, config)
        if "rows" not in result:  # without its figures, no gate can count as passed
            raise JobError(
                f"{result['job']} has left no {EVALUATION_FILE} in {run.folder}.", "Read its logs."
            )
        run.replaced = baseline and run.relative(baseline)
        run.record_evaluation(result)
        run.result["report"] = result["report"]
        if not run.result["passed"]:
            run.is_finished, run.replaced = True, None
            run.save()
            log.error(f"the model has not passed, and is not deployed. {result['report']} has its figures.")
            sys.exit(FAILED_GATE_EXIT_CODE)

    def register(self) -> None:
        files = {
            "model_dir": self.run.located(self.run.model),
            "evaluation": f"{self.run.folder}/{EVALUATION_FILE}",
        }
        self.run.result["model"] = register(**self.plan.deploy_settings(RegisterSettings), **files)["model"]

    def deploy(self) -> None:
        self.run.result |= deploy(**self.plan.deploy_settings(DeploySettings), model=self.run.result["model"])
        self.run.is_finished = True


_STEPS = {
    step.__name__: step
    for step in (_Step.preprocess, _Step.train, _Step.evaluate, _Step.register, _Step.deploy)
}


def step_names(spec: Spec) -> list[str]:
    """The steps of a spec's runs, in order."""
    return ["start", *(name for name in _STEPS if name != "preprocess" or spec.trainer != "auto")]
