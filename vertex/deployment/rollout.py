"""`ctrforge vertex deploy` and `rollback`: gives a version an endpoint's traffic, and takes it away again."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ctrforge.errors import CtrforgeError, ModelError, SettingsError, listing
from ctrforge.log import log
from ctrforge.settings import takes
from inference.serving.versions import version_of
from vertex.deployment.endpoint import Deployment, Endpoint, with_share
from vertex.deployment.registry import CHECKSUM_LABEL
from vertex.deployment.sample_check import SampleCheck, WrongScoresError
from vertex.deployment.settings import DeploySettings, RollbackSettings
from vertex.jobs.connection import Connection, NotFoundError

_CPU_METRIC = "aiplatform.googleapis.com/prediction/online/cpu/utilization"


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
    known = _find(endpoint, chosen, version["versionId"])
    if known:
        log.info(f"{known} is already deployed, and keeps its machines")
    deployment = known or _deploy_without_traffic(endpoint, chosen, version["versionId"])
    before, previous = endpoint.split, endpoint.in_service
    try:
        if deployment.traffic < (share := min(chosen.canary, chosen.traffic)):
            endpoint.set_split(with_share(before, deployment.id, share))
            deployment = replace(deployment, traffic=endpoint.split[deployment.id])
        check.run(endpoint, deployment)
        if chosen.canary_minutes and deployment.traffic < chosen.traffic:
            log.info(f"{deployment} keeps {deployment.traffic}% for {chosen.canary_minutes:g} minutes")
            time.sleep(60 * chosen.canary_minutes)
            check.run(endpoint, deployment)
        log.info(f"{deployment} scores the sample rows as its model does")
        # The etag is still that of the canary's start, so a rollback in the meantime makes this fail.
        if (split := with_share(endpoint.split, deployment.id, chosen.traffic)) != endpoint.split:
            endpoint.set_split(split)
    except BaseException as error:
        # A canary that an earlier command has left loses its share too, if it fails the check.
        is_faulty = isinstance(error, WrongScoresError) and previous and previous.id != deployment.id
        restored = with_share(before, deployment.id, 0) if is_faulty else before
        _take_back(endpoint, deployment, restored, undeploys=not known)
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


def _deploy_without_traffic(endpoint: Endpoint, settings: DeploySettings, version: str) -> Deployment:
    """The request has no split, which would undo any rollback that is made while the machines start."""
    name = f"{settings.parent}/models/{settings.model.partition('@')[0]}@{version}"
    log.info(f"deploying {name}, which may take half an hour")
    request = {"endpoint": endpoint.name, "deployedModel": _deployed_model(settings, name)}
    try:
        endpoint.connection.change(f"deploy {name}", "Endpoint.DeployModel", request)
    except (KeyboardInterrupt, SystemExit):
        log.warning(
            f"Vertex AI may go on deploying {name}, which then has no traffic but is billed. "
            "Repeat the command, or undeploy the version."
        )
        raise
    endpoint.refresh()
    deployment = _find(endpoint, settings, version)
    assert deployment
    return deployment


def _take_back(endpoint: Endpoint, new: Deployment, before: Mapping[str, int], undeploys: bool) -> None:
    """Restores the traffic after a failure or an interruption. What can't be restored is warned of."""
    try:
        endpoint.refresh()
        if endpoint.split.get(new.id, 0) > before.get(new.id, 0):
            endpoint.set_split(before)
            log.info("the traffic is back where it was")
        if undeploys and any(each.id == new.id for each in endpoint.deployments):
            endpoint.undeploy(new)
    except CtrforgeError as error:
        log.warning(
            f"{new} may still have traffic, and be billed: {error} "
            "Check the endpoint, and run `ctrforge vertex rollback` if need be."
        )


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

    Its share goes to the others that have traffic, or else to the one that was deployed before it.
    Returns what `deploy` returns; a dry run returns the request.
    """
    chosen = RollbackSettings.from_values(settings)
    endpoint = Endpoint(Connection(chosen.region, chosen.api_endpoint), chosen.endpoint_name)
    withdrawn = _to_withdraw(endpoint, chosen.model)
    deployments = endpoint.deployments
    earlier = deployments[: deployments.index(withdrawn)]
    if withdrawn.traffic == 100 and not earlier:
        raise SettingsError(
            f"{endpoint.name} has no other deployed version to go back to.",
            "Deploy the one that you want with `ctrforge vertex deploy --model ID@VERSION`.",
        )
    split = with_share({earlier[-1].id: 100} if withdrawn.traffic == 100 else endpoint.split, withdrawn.id, 0)
    if chosen.dry_run:
        return endpoint.split_request(split)
    endpoint.set_split(split)
    log.info(f"{withdrawn} has no traffic any more")
    if chosen.undeploy:
        endpoint.undeploy(withdrawn)
    return endpoint.finish()


def _to_withdraw(endpoint: Endpoint, named: str | None) -> Deployment:
    """The version that is named, or else the newest with traffic, unless another could be the canary."""
    active = [each for each in endpoint.deployments if each.traffic]
    if not active:
        raise SettingsError(
            f"no version has any traffic on {endpoint.name}.", "Run `ctrforge vertex deploy`."
        )
    if named is None and active[-1].traffic == min(each.traffic for each in active):
        return active[-1]
    for each in active:
        if str(each) == named:
            return each
    shares = listing(f"{each} has {each.traffic}%" for each in active)
    raise SettingsError(f"of the traffic, {shares}.", "Name one of these as --model, to withdraw it.")
