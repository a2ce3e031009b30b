"""Starts the replicas of a Vertex AI job on this machine."""

import json
import os
import socket
import subprocess

from tests.support.cloud import ENTRYPOINT

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def replicas(flags, *environments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = {"workerpool0": [f"127.0.0.1:{probe.getsockname()[1]}"], "workerpool1": ["127.0.0.1:1"]}
    started = []
    for rank, (pool, more) in enumerate(zip(cluster, environments or [{}, {}], strict=True)):
        spec = json.dumps({"cluster": cluster, "task": {"type": pool, "index": 0}})
        # Vertex AI sets these two by machine.
        environment = {**os.environ, "CLUSTER_SPEC": spec, "RANK": str(rank), "WORLD_SIZE": "2", **more}
        started.append(subprocess.Popen([ENTRYPOINT, *flags], env=environment, **PIPES))
    return started
