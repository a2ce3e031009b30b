"""A Vertex AI endpoint: the versions that are deployed on it, and their shares of the traffic."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrforge.errors import CtrforgeError
from ctrforge.log import log
from vertex.jobs.connection import Connection

# The alias of the version that has most of an endpoint's traffic.
_LIVE_ALIAS = "live"


@dataclass(frozen=True)
class Deployment:
    """One version of a model on an endpoint."""

    id: str
    # The model's full name, without a version.
    model: str
    version: str
    traffic: int
    machine_type: str
    min_replicas: int

    @property
    def name(self) -> str:
        return f"{self.model}@{self.version}"

    @property
    def model_id(self) -> str:
        return self.model.rpartition("/")[2]

    def __str__(self) -> str:
        return f"{self.model_id}@{self.version}"


def with_share(split: Mapping[str, int], newcomer: str, share: int) -> dict[str, int]:
    """A traffic split in which one deployment has `share` percent, and the others keep their proportions."""
    others = {name: percent for name, percent in split.items() if name != newcomer and percent}
    if not others:
        return {newcomer: 100}
    scaled = {name: percent * (100 - share) // sum(others.values()) for name, percent in others.items()}
    scaled[max(others, key=lambda name: others[name])] += 100 - share - sum(scaled.values())
    return {**scaled, newcomer: share}


class Endpoint:
    """An endpoint as it was last read. Each change reads it again."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self.name = name
        self.refresh()

    def refresh(self) -> None:
        self._described = self.connection.read(
            f"read {self.name}", "Endpoint.GetEndpoint", {"name": self.name}
        )

    @property
    def split(self) -> dict[str, int]:
        return dict(self._described.get("trafficSplit", {}))

    @property
    def deployments(self) -> list[Deployment]:
        """All that is deployed, oldest first."""
        return [
            Deployment(
                each["id"],
                each["model"].partition("@")[0],
                each["modelVersionId"],
                self.split.get(each["id"], 0),
                each.get("dedicatedResources", {}).get("machineSpec", {}).get("machineType", "automatic"),
                each.get("dedicatedResources", {}).get("minReplicaCount", 1),
            )
            for each in sorted(self._described.get("deployedModels", ()), key=lambda each: each["createTime"])
        ]

    @property
    def in_service(self) -> Deployment | None:
        """The deployment that has the most traffic. Of two equal ones, it is the older."""
        return max(
            (each for each in self.deployments if each.traffic), key=lambda each: each.traffic, default=None
        )

    def split_request(self, split: Mapping[str, int]) -> dict[str, Any]:
        """The request that sets the traffic. Its etag makes it fail if another has changed the endpoint."""
        changed = {"name": self.name, "trafficSplit": dict(split), "etag": self._described.get("etag", "")}
        return {"endpoint": changed, "updateMask": "trafficSplit"}

    def set_split(self, split: Mapping[str, int]) -> None:
        self.connection.change("move the traffic", "Endpoint.UpdateEndpoint", self.split_request(split))
        self.refresh()

    def undeploy(self, deployment: Deployment) -> None:
        """Removes a deployment that has no traffic, or else is the only one with any."""
        log.info(f"undeploying {deployment}")
        request = {"endpoint": self.name, "deployedModelId": deployment.id}
        self.connection.change(f"undeploy {deployment}", "Endpoint.UndeployModel", request)
        self.refresh()

    def finish(self) -> dict[str, Any]:
        """Moves the alias `live`, says what is billed, and returns the commands' result."""
        live = self.in_service
        if live:
            request = {"name": live.name, "versionAliases": [_LIVE_ALIAS]}
            try:
                self.connection.change(f"name {live} {_LIVE_ALIAS}", "Model.MergeVersionAliases", request)
            except CtrforgeError as error:  # the traffic has moved all the same
                log.warning(error)
        for each in self.deployments:
            machines = f"{each.min_replicas} or more {each.machine_type}"
            log.info(
                f"{each} has {each.traffic}% of the traffic, and is billed for {machines} while deployed"
            )
        traffic = {str(each): each.traffic for each in self.deployments}
        return {"endpoint": self.name, "live": live and str(live), "traffic": traffic}
