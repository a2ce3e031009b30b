"""A worker process: it serves requests, and loads each model that the supervisor announces."""

import gc
import os
import signal
import socket
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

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
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Longer than a load balancer keeps an idle connection, or it would send requests into a closing one.
_KEEP_ALIVE_SECONDS = 620
_MAX_HEADER_BYTES = 65_536


class Announcement(NamedTuple):
    """The private copy of the model to serve, and the fields of a row that is given as an array."""

    root: Path
    layouts: list[list[str]]


class _Protocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with the limit on a request's headers that it lacks."""

    _header_bytes = 0
    _is_in_body = False

    def data_received(self, data: bytes) -> None:
        if not self._is_in_body:
            self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {_MAX_HEADER_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._is_in_body = True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_in_body = False
        super().on_message_complete()


def run_worker(
    settings: ServeSettings,
    number: int,
    listener: socket.socket,
    counters: Counters,
    supervisor: Connection,
    first: Announcement | None,
) -> None:
    """Serves until SIGTERM. A worker that replaces a dead one loads the model `first` before it accepts."""
    end_with_parent()
    # uvicorn raises the signal that stopped it again, and Ctrl-C reaches the supervisor too.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    counters.become_worker(number)
    app = App(settings, counters)

    def load(announced: Announcement) -> None:
        served = ServedModel.load(announced.root)
        app.layouts = announced.layouts
        parse_json(b'{"warming": [%b0]}' % (b"[]," * settings.max_nesting), settings)
        app.model = InService(served, ModelCounters(served, settings.worker_count, number))

    def follow_supervisor() -> None:
        while True:
            try:
                announced = supervisor.recv()
            except (EOFError, OSError):
                os.kill(os.getpid(), signal.SIGTERM)
                return
            try:
                load(announced)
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
        http=_Protocol,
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
