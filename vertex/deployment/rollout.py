"""`ctrforge vertex deploy` and `rollback`: gives a version an endpoint's traffic, and takes it away again."""

import time
from collections.abc import Mapping
from typing import Any

from ctrforge.errors import CtrforgeError, ModelError, SettingsError
from ctrforge.log import log
from ctrforge.settings import takes
from inference.serving.versions import version_of
from vertex.deployment.endpoint import Deployment, Endpoint, with_share
from vertex.deployment.registry import CHECKSUM_LABEL
from vertex.deployment.sample_check import SampleCheck
from vertex.deployment.settings import DeploySettings, RollbackSettings
from vertex.jobs.connection import Connection, NotFoundError

_CPU_METRIC = "aiplatform.googleapis.com/prediction/online/cpu/utilization"
# What a traffic split calls the deployment that its request creates.
_NEWCOMER = "0"


@takes(DeploySettings)
def deploy(**settings: Any) -> dict[str, Any]:
    """Deploys a registered version on an endpoint as a canary, checks its scores, and then gives it more.

    The endpoint is created if need be. Returns the `endpoint`'s full name, the `live` version, and the
    `traffic` of each version that stays deployed and billed; a dry run returns the request. If the check
    fails, the traffic goes back, the version is undeployed, and JobError is raised.
    """
    chosen = DeploySettings.from_values(settings)
    name = f"{chosen.parent}/models/{chosen.model}"
    if chosen.dry_run:
        return _deployed_model(chosen, name)
    connection = Connection(chosen.region, chosen.api_endpoint)
    version = connection.read(f"read {name}", "Model.GetModel", {"name": name})
    check = _check_for(version, chosen)
    endpoint = _found_or_created(connection, chosen)
    before = endpoint.split
    previous = endpoint.in_service
    was_deployed = _find(endpoint, chosen, version["versionId"]) is not None
    try:
        deployment = _start_canary(endpoint, chosen, version["versionId"])
        check.run(endpoint, deployment)
        if chosen.canary_minutes and deployment.traffic < chosen.traffic:
            log.info(f"{deployment} keeps {deployment.traffic}% for {chosen.canary_minutes:g} minutes")
            time.sleep(60 * chosen.canary_minutes)
            check.run(endpoint, deployment)
        log.info(f"{deployment} scores the sample rows as its model does")
        # The etag is still that of the canary's start, so a rollback in the meantime makes this fail.
        if (split := with_share(endpoint.split, deployment.id, chosen.traffic)) != endpoint.split:
            endpoint.set_split(split)
    except BaseException:
        _take_back(endpoint, chosen, version["versionId"], before, undeploys=not was_deployed)
        raise
    _undeploy_idle(endpoint, deployment, previous, chosen.keep_previous)
    return endpoint.finish()


def _deployed_model(settings: DeploySettings, name: str) -> dict[str, Any]:
    resources = {
        "machineSpec": {"machineType": settings.machine_type},
        "minReplicaCount": settings.min_replicas,
        "maxReplicaCount": settings.max_replicas or 2 * settings.min_replicas,
        "autoscalingMetricSpecs": [{"metricName": _CPU_METRIC, "target": settings.cpu_target}],
    }
    account = {"serviceAccount": settings.service_account} if settings.service_account else {}
    return {"displayName": name.rpartition("/")[2], "model": name, "dedicatedResources": resources, **account}


def _check_for(version: Mapping[str, Any], settings: DeploySettings) -> SampleCheck:
    """Scores the sample here, before any machine is rented."""
    recorded = version.get("labels", {}).get(CHECKSUM_LABEL)
    if not recorded:
        raise SettingsError(f"{settings.model} is not ctrforge's.", "Add it with `ctrforge vertex register`.")
    check = SampleCheck(version["artifactUri"], settings.sample)
    if version_of(check.model.folder) != recorded:
        raise ModelError(
            f"{version['artifactUri']} no longer holds the model that was registered as {settings.model}.",
            "Register the folder again, and give each model a folder of its own.",
        )
    return check


def _found_or_created(connection: Connection, settings: DeploySettings) -> Endpoint:
    try:
        return Endpoint(connection, settings.endpoint_name)
    except NotFoundError:
        log.info(f"creating {settings.endpoint_name}")
        request = {
            "parent": settings.parent,
            "endpointId": settings.endpoint,
            "endpoint": {"displayName": settings.endpoint},
        }
        connection.change("create the endpoint", "Endpoint.CreateEndpoint", request)
        return Endpoint(connection, settings.endpoint_name)


def _find(endpoint: Endpoint, settings: DeploySettings, version: str) -> Deployment | None:
    # The service answers with the project's number, so full names can't be compared.
    wanted = f"{settings.model.partition('@')[0]}@{version}"
    return next((each for each in endpoint.deployments if str(each) == wanted), None)


def _start_canary(endpoint: Endpoint, settings: DeploySettings, version: str) -> Deployment:
    """Gives the version its first share, which is all of the traffic if no other has any."""
    share = min(settings.canary, settings.traffic)
    if (known := _find(endpoint, settings, version)) is None:
        name = f"{settings.parent}/models/{settings.model.partition('@')[0]}@{version}"
        log.info(f"deploying {name}, which may take half an hour")
        request = {
            "endpoint": endpoint.name,
            "deployedModel": _deployed_model(settings, name),
            "trafficSplit": with_share(endpoint.split, _NEWCOMER, share),
        }
        endpoint.connection.change(f"deploy {name}", "Endpoint.DeployModel", request)
        endpoint.refresh()
    else:
        log.info(f"{known} is already deployed, and keeps its machines")
        if known.traffic < share:
            endpoint.set_split(with_share(endpoint.split, known.id, share))
    deployment = _find(endpoint, settings, version)
    assert deployment
    return deployment


def _take_back(
    endpoint: Endpoint, settings: DeploySettings, version: str, before: Mapping[str, int], undeploys: bool
) -> None:
    """Restores the traffic after a failure or an interruption. What can't be restored is warned of."""
    remedy = (
        f"Check the endpoint, and run `ctrforge vertex rollback --endpoint {settings.endpoint}` if need be."
    )
    try:
        endpoint.refresh()
        if (deployment := _find(endpoint, settings, version)) is None:
            log.info(
                f"a deployment that Vertex AI has begun goes on, and then gets its first share. {remedy}"
            )
            return
        if before and deployment.traffic > before.get(deployment.id, 0):
            endpoint.set_split(before)
            log.info("the traffic is back where it was")
        if undeploys:
            endpoint.undeploy(deployment)
    except CtrforgeError as error:
        log.warning(f"the new version may still have traffic, and be billed: {error} {remedy}")


def _undeploy_idle(endpoint: Endpoint, new: Deployment, previous: Deployment | None, keeps_one: bool) -> None:
    """Undeploys the model's versions that have no traffic, apart from any that a rollback would need."""
    idle = [each for each in endpoint.deployments if not each.traffic and each.model_id == new.model_id]
    if keeps_one and previous:
        kept = [each.id for each in idle[-1:]] if previous.id == new.id else [previous.id]
        idle = [each for each in idle if each.id not in kept]
    for each in idle:
        try:
            endpoint.undeploy(each)
        except CtrforgeError as error:  # the new version is in service all the same
            log.warning(error)


@takes(RollbackSettings)
def rollback(**settings: Any) -> dict[str, Any]:
    """Takes the traffic away from an endpoint's newest version that has any, and undeploys that version.

    Its share goes to the others that have traffic, or else to the newest one that is still deployed. Returns
    what `deploy` returns; a dry run returns the request.
    """
    chosen = RollbackSettings.from_values(settings)
    endpoint = Endpoint(Connection(chosen.region, chosen.api_endpoint), chosen.endpoint_name)
    active = [each for each in endpoint.deployments if each.traffic]
    idle = [each for each in endpoint.deployments if not each.traffic]
    if not active or not (active[1:] or idle):
        raise SettingsError(
            f"{endpoint.name} has no other deployed version to go back to.",
            "Deploy an earlier one with `ctrforge vertex deploy --model ID@VERSION`.",
        )
    withdrawn = active[-1]
    split = with_share(endpoint.split if active[1:] else {idle[-1].id: 100}, withdrawn.id, 0)
    if chosen.dry_run:
        return endpoint.split_request(split)
    endpoint.set_split(split)
    log.info(f"{withdrawn} has no traffic any more")
    if chosen.undeploy:
        endpoint.undeploy(withdrawn)
    return endpoint.finish()
