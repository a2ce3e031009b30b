"""Detects which launcher started this process (torchrun, mpirun or Vertex AI), and the process's rank."""

import json
import os
import socket
from dataclasses import dataclass
from typing import Any, Literal

from ctrforge.errors import SettingsError, missing_extra

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Launch:
    """The launcher that started this process, and its rank. The defaults describe a process run by hand."""

    by: Literal["hand", "torchrun", "mpirun", "CLUSTER_SPEC"] = "hand"
    # This process's rank, and the world size.
    index: int = 0
    count: int = 1
    # The same two numbers among the processes on this machine.
    local_index: int = 0
    local_count: int = 1
    # The rendezvous address. With port 0, the first process chooses a port.
    host: str = LOOPBACK
    port: int = 0

    @property
    def is_on_one_machine(self) -> bool:
        return self.local_count == self.count or self.host in (LOOPBACK, "localhost")


def find_launch() -> Launch:
    """Detects this process's launcher and rank from environment variables.

    RANK and WORLD_SIZE alone don't prove torchrun, because Vertex AI may set them too, for each machine.
    """
    environment = os.environ
    if "TORCHELASTIC_RUN_ID" in environment and int(environment["WORLD_SIZE"]) > 1:
        return Launch(
            "torchrun",
            index=int(environment["RANK"]),
            count=int(environment["WORLD_SIZE"]),
            local_index=int(environment["LOCAL_RANK"]),
            local_count=int(environment["LOCAL_WORLD_SIZE"]),
            host=environment["MASTER_ADDR"],
            port=int(environment["MASTER_PORT"]),
        )
    if any(environment.get(name, "1") != "1" for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")):
        return _from_mpi()
    return _from_cluster_spec(environment["CLUSTER_SPEC"]) if environment.get("CLUSTER_SPEC") else Launch()


def mpi_world() -> Any:
    """MPI's world communicator. Importing mpi4py for it initialises MPI."""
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
    local_ranks = [rank for rank, host in enumerate(hosts) if host == hosts[world.rank]]
    host = LOOPBACK if len(local_ranks) == world.size else hosts[0]
    return Launch("mpirun", world.rank, world.size, local_ranks.index(world.rank), len(local_ranks), host)


def _from_cluster_spec(text: str) -> Launch:
    """The launch that Vertex AI's CLUSTER_SPEC describes, with one process on each machine."""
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
    others = {pool for pool, _ in replicas} - {"workerpool0", "workerpool1"}
    if others:
        raise SettingsError(
            f"CLUSTER_SPEC has machines in {min(others)}. Use the first two worker pools only."
        )
    return launch
