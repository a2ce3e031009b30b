"""`ctrforge vertex pipeline` and `vertex schedules`: sends a spec to Vertex AI Pipelines."""

import datetime
import json
import uuid
from dataclasses import replace
from typing import Any

from ctrforge.errors import SettingsError, listing
from ctrforge.io.paths import local_path
from ctrforge.io.staging import check_writable
from ctrforge.log import log, quiet
from ctrforge.settings import takes
from vertex.deployment.registry import register
from vertex.deployment.rollout import deploy
from vertex.deployment.settings import DeploySettings, RegisterSettings
from vertex.jobs.connection import Connection
from vertex.jobs.results import result_of
from vertex.jobs.staging import StagedFlags, as_url
from vertex.jobs.submit import wait_for
from vertex.pipeline.checks import check_gates, checking, step_configs, warn_of_risks
from vertex.pipeline.graph import compile_pipeline
from vertex.pipeline.inputs import named_file
from vertex.pipeline.settings import ScheduleSettings, VertexPipelineSettings
from vertex.pipeline.spec import Spec
from vertex.pipeline.steps import PIPELINE_LABEL, SUBMITTERS, Plan, step_names

_SHARED = ("project", "region", "image", "image_type", "service_account", "api_endpoint", "poll_seconds")
_MACHINE_SECTIONS = ("preprocess", "train", "evaluate")
_SET_FOR_JOBS = {"output", "flags", "wait", "dry_run", "project", "region", "labels", "api_endpoint"}


@takes(VertexPipelineSettings)
def submit_pipeline(**settings: Any) -> dict[str, Any]:
    """Runs a pipeline's spec on Vertex AI, once or on a schedule, as far as the registry and an endpoint.

    Returns the run's `job` name and `state`, whether it `passed`, its metrics, and what `deploy` returns.
    With `schedule`, it returns the `schedule`'s name; a dry run returns the request. A failed gate does not
    raise, and any other failure raises JobError.
    """
    chosen = VertexPipelineSettings.from_values(settings)
    shared = {name: value for name in _SHARED if (value := getattr(chosen, name)) is not None}
    shared |= {"labels": chosen.label_map, "env": chosen.variables}
    plan = Plan(Spec.read(chosen.spec), shared, str(as_url(chosen.output)))
    _check(replace(plan, spec=plan.spec.on(plan.spec.date_of_run(chosen.date))), chosen.spec)
    warn_of_risks(plan.spec, chosen.spec)
    staged = StagedFlags([], plan.output)
    plan = replace(plan, spec=_with_files_staged(plan.spec, staged))
    job = _pipeline_job(plan, chosen)
    body = _schedule(plan, job, chosen.schedule) if chosen.schedule else job
    if chosen.dry_run:
        return body
    if not chosen.schedule and (active := plan.active_runs()):
        raise SettingsError(
            f"{listing(active)} is still running in {plan.output}.",
            "Follow it with `ctrforge vertex status --wait`, or cancel it.",
        )
    check_writable(local_path(plan.output))
    staged.upload()
    if chosen.schedule:
        return _replace_schedule(plan, body)
    name = f"ctrforge-{datetime.datetime.now(datetime.timezone.utc):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"
    request = {"parent": plan.parent, "pipelineJob": job, "pipelineJobId": name}
    created = plan.service.change("start the pipeline", "Pipeline.CreatePipelineJob", request)
    log.info(f"submitted {created['name']}")
    return wait_for(plan.service, created, chosen) if chosen.wait else result_of(created)


def _check(plan: Plan, file: str) -> None:
    """Makes a dry run of every step."""
    with checking(file, "machines"):
        for name, own in plan.spec.section("machines").items():
            if name not in _MACHINE_SECTIONS or not isinstance(own, dict):
                raise SettingsError(
                    f"it takes a mapping of settings for each of {listing(_MACHINE_SECTIONS)}."
                )
            for key in own.keys() & _SET_FOR_JOBS:
                raise SettingsError(f"the pipeline supplies `{key}`. Leave it out.")
    folder = f"{plan.output}/runs/RUN"
    for command, config in step_configs(plan.spec, folder).items():
        with checking(file, command, config) as flags, quiet(keeps_warnings=True):
            SUBMITTERS[command](**plan.job_settings(command), output=folder, flags=flags, dry_run=True)
    check_gates(plan.spec, file)
    with checking(file, "deploy"):
        deployment = plan.deploy_settings(DeploySettings)
        deploy(**deployment, model="any", dry_run=True)
        register(**plan.deploy_settings(RegisterSettings), model_dir=folder, dry_run=True)
        if "://" not in deployment.get("sample", "://"):
            raise SettingsError(
                "`sample` is on this machine, which the step can't reach. Put it in a bucket."
            )


def _with_files_staged(spec: Spec, staged: StagedFlags) -> Spec:
    """The spec with each small local file, such as a model's, replaced by its copy in the bucket."""
    content = json.loads(json.dumps(spec.content))
    for section in (content.get(name, {}) for name in ("preprocess", "train", "tune", "auto")):
        for key, value in section.items():
            if file := named_file(key, value):
                section[key] = staged.add_upload(local_path(file).absolute(), key) + value.removeprefix(file)
    return Spec(content)


def _pipeline_job(plan: Plan, settings: VertexPipelineSettings) -> dict[str, Any]:
    parameters = {"plan": plan.to_text(), "date": settings.date or ""}
    return {
        "displayName": settings.display_name or f"ctrforge-{plan.spec.section('deploy')['endpoint']}",
        "labels": {**settings.label_map, PIPELINE_LABEL: plan.label},
        **({"serviceAccount": settings.service_account} if settings.service_account else {}),
        "runtimeConfig": {"gcsOutputDirectory": f"{plan.output}/kfp", "parameterValues": parameters},
        "pipelineSpec": compile_pipeline(step_names(plan.spec), settings.pipeline_image or settings.image),
    }


def _schedule(plan: Plan, job: dict[str, Any], cron: str) -> dict[str, Any]:
    return {
        "displayName": job["displayName"],
        "cron": f"TZ={plan.spec.content['time_zone']} {cron}",
        "maxConcurrentRunCount": 1,
        # The count above limits only starts. This one keeps runs from overlapping.
        "maxConcurrentActiveRunCount": 1,
        "createPipelineJobRequest": {"parent": plan.parent, "pipelineJob": job},
    }


def _our_schedules(connection: Connection, parent: str) -> list[dict[str, Any]]:
    found = connection.read_all("list the schedules", "Schedule.ListSchedules", {"parent": parent})
    return [schedule for schedule in found if PIPELINE_LABEL in _job_of(schedule).get("labels", {})]


def _job_of(schedule: dict[str, Any]) -> dict[str, Any]:
    return schedule.get("createPipelineJobRequest", {}).get("pipelineJob", {})


def _described(schedule: dict[str, Any]) -> dict[str, Any]:
    output = _job_of(schedule)["runtimeConfig"]["gcsOutputDirectory"].rpartition("/")[0]
    facts = {
        "state": schedule.get("state"),
        "cron": schedule["cron"],
        "next_run": schedule.get("nextRunTime"),
    }
    return {"schedule": schedule["name"], **facts, "output": output}


def _replace_schedule(plan: Plan, schedule: dict[str, Any]) -> dict[str, Any]:
    earlier = _our_schedules(plan.service, plan.parent)
    created = plan.service.change(
        "create the schedule", "Schedule.CreateSchedule", {"parent": plan.parent, "schedule": schedule}
    )
    for old in earlier:
        if _job_of(old)["labels"][PIPELINE_LABEL] == plan.label:
            plan.service.change(f"delete {old['name']}", "Schedule.DeleteSchedule", {"name": old["name"]})
            log.info(f"the schedule takes the place of {old['name']}")
    return _described(created)


@takes(ScheduleSettings)
def schedules(**settings: Any) -> dict[str, Any]:
    """Lists the `schedules` of ctrforge's pipelines in a region, after pausing, resuming or deleting one.

    Each has its full name as `schedule`, and its `state`, `cron`, `next_run` and `output`.
    """
    chosen = ScheduleSettings.from_values(settings)
    connection = Connection(chosen.region, chosen.api_endpoint)
    for verb in ("pause", "resume", "delete"):
        if given := getattr(chosen, verb):
            names = {
                each["name"].rpartition("/")[2]: each["name"]
                for each in _our_schedules(connection, chosen.parent)
            }
            if (name := names.get(given.rpartition("/")[2])) is None:
                raise SettingsError(
                    f"ctrforge has no schedule {given!r} in {chosen.parent}. It has {listing(names)}."
                )
            connection.change(f"{verb} {name}", f"Schedule.{verb.title()}Schedule", {"name": name})
    return {"schedules": list(map(_described, _our_schedules(connection, chosen.parent)))}
