"""Which launcher started this process, and its place among the others that it started."""

import json
import os
import socket
from dataclasses import dataclass
from typing import Any, Literal

from ctrforge.errors import SettingsError, missing_extra

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Launch:
    by: Literal["hand", "torchrun", "mpirun", "CLUSTER_SPEC"] = "hand"
    index: int = 0
    count: int = 1
    # Among the processes on this machine.
    local_index: int = 0
    local_count: int = 1
    # Where they meet. With port 0, the first process chooses one.
    host: str = LOOPBACK
    port: int = 0

    @property
    def is_on_one_machine(self) -> bool:
        return self.local_count == self.count or self.host in (LOOPBACK, "localhost")


def find_launch() -> Launch:
    """Vertex AI may set RANK and WORLD_SIZE too, by machine, so those alone prove nothing."""
    environment = os.environ
    if "TORCHELASTIC_RUN_ID" in environment and int(environment["WORLD_SIZE"]) > 1:
        places = (int(environment[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        index, count, local_index, local_count = places
        host, port = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
        return Launch("torchrun", index, count, local_index, local_count, host, port)
    if any(environment.get(name, "1") != "1" for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")):
        return _from_mpi()
    return _from_cluster_spec(environment["CLUSTER_SPEC"]) if environment.get("CLUSTER_SPEC") else Launch()


def mpi_world() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise missing_extra("a start by mpirun", "mpi") from None
    return MPI.COMM_WORLD


def _from_mpi() -> Launch:
    world = mpi_world()
    if world.size == 1:
        raise SettingsError(
            "mpi4py sees only this process, so it uses another MPI than mpirun's. Reinstall it."
        )
    hosts = world.allgather(socket.gethostname())
    here = [rank for rank, host in enumerate(hosts) if host == hosts[world.rank]]
    host = LOOPBACK if len(here) == world.size else hosts[0]
    return Launch("mpirun", world.rank, world.size, here.index(world.rank), len(here), host)


def _from_cluster_spec(text: str) -> Launch:
    try:
        spec = json.loads(text)
        pools, task = spec["cluster"], spec["task"]
        replicas = [(pool, index) for pool in sorted(pools) for index in range(len(pools[pool] or ()))]
        if len(replicas) <= 1:
            return Launch()
        host, _, port = pools[replicas[0][0]][0].rpartition(":")
        index = replicas.index((task["type"], int(task.get("index", 0))))
        launch = Launch("CLUSTER_SPEC", index, len(replicas), host=host, port=int(port))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SettingsError(
            f"CLUSTER_SPEC is malformed ({type(error).__name__}: {error}). Correct or unset it."
        ) from None
    if others := {pool for pool, _ in replicas} - {"workerpool0", "workerpool1"}:
        raise SettingsError(
            f"CLUSTER_SPEC has machines in {min(others)}. Use the first two worker pools only."
        )
    return launch
