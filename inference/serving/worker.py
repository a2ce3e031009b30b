"""A worker process: it serves requests, and loads each model that the supervisor announces."""

import gc
import os
import signal
import socket
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import uvicorn

from ctrforge.errors import cause_of
from ctrforge.runtime.processes import end_with_parent
from inference.serving.app import App
from inference.serving.batching import InService
from inference.serving.metrics import Counters, ModelCounters
from inference.serving.requests import parse_json
from inference.serving.settings import ServeSettings
from inference.serving.versions import ServedModel

# The time that open requests get after SIGTERM.
DRAIN_SECONDS = 25
# Longer than a load balancer keeps an idle connection, or it would send requests into a closing one.
_KEEP_ALIVE_SECONDS = 620


def run_worker(
    settings: ServeSettings,
    number: int,
    listener: socket.socket,
    counters: Counters,
    supervisor: Connection,
    first: Path | None,
) -> None:
    """Serves until SIGTERM. A worker that replaces a dead one loads the model `first` before it accepts."""
    end_with_parent()
    # uvicorn raises the signal that stopped it again, and Ctrl-C reaches the supervisor too.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    counters.become_worker(number)
    app = App(settings, counters)

    def load(root: Path) -> None:
        served = ServedModel.load(root, settings)
        parse_json(b'{"warming": [%b0]}' % (b"[]," * settings.max_nesting), settings)
        app.model = InService(served, ModelCounters(served, settings.worker_count, number))

    def follow_supervisor() -> None:
        while True:
            try:
                root = supervisor.recv()
            except (EOFError, OSError):
                os.kill(os.getpid(), signal.SIGTERM)
                return
            try:
                load(root)
                supervisor.send(None)
            except Exception as error:
                supervisor.send(cause_of(error))
            gc.collect()  # unmaps the model that was replaced

    gc.freeze()  # a full collection then looks only at what the worker has made
    if first:
        load(first)
    threading.Thread(target=follow_supervisor, daemon=True).start()
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    uvicorn.Server(config).run([listener])
