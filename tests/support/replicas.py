"""Starts the replicas of a Vertex AI job on this machine."""

import json
import os
import socket
import subprocess

from tests.support.cloud import ENTRYPOINT

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def replicas(flags, *environments):
    """Starts a primary and a worker with these flags, and returns their processes.

    `environments`, if given, are two dicts of further variables, one for each replica.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = {"workerpool0": [f"127.0.0.1:{probe.getsockname()[1]}"], "workerpool1": ["127.0.0.1:1"]}
    started = []
    for rank, (pool, extra_variables) in enumerate(zip(cluster, environments or [{}, {}], strict=True)):
        spec = json.dumps({"cluster": cluster, "task": {"type": pool, "index": 0}})
        # Vertex AI's RANK and WORLD_SIZE count machines, not GPUs.
        environment = {
            **os.environ,
            "CLUSTER_SPEC": spec,
            "RANK": str(rank),
            "WORLD_SIZE": "2",
            **extra_variables,
        }
        started.append(subprocess.Popen([ENTRYPOINT, *flags], env=environment, **PIPES))
    return started
