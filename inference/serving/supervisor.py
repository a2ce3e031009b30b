"""The server's first process. It owns the socket, checks each model, and keeps the workers running."""

import contextlib
import gc
import multiprocessing
import shutil
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn

from ctrforge.errors import EngineError, SettingsError, listing
from ctrforge.io.scratch import local_scratch
from ctrforge.log import log
from inference.serving.metrics import Counters, ModelCounters
from inference.serving.settings import ServeSettings
from inference.serving.versions import ServedModel, Versions, array_layouts
from inference.serving.worker import DRAIN_SECONDS, STOP_SIGNALS, Announcement, run_worker

_BACKLOG = 2048
# A worker that dies sooner than this after its start is replaced only then, so that a fault doesn't spin.
_MIN_LIFE_SECONDS = 1.0


@dataclass(frozen=True)
class _Worker:
    process: BaseProcess
    connection: Connection
    started: float


@contextlib.contextmanager
def _listening(host: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise SettingsError(
            f"can't listen on {host}, port {port}: {cause}.", "Change --port or --host."
        ) from None
    with listener:
        yield listener


def run_server(settings: ServeSettings) -> NoReturn:
    """Serves until an exception such as KeyboardInterrupt. The workers then finish their requests."""
    # The socket opens first, because Vertex AI restarts a container that takes long to listen.
    with _listening(*settings.address) as listener, local_scratch() as scratch:
        supervisor = _Supervisor(settings, listener)
        try:
            supervisor.run(Versions(settings, scratch))
        finally:
            listener.close()
            supervisor.drain()


class _Supervisor:
    def __init__(self, settings: ServeSettings, listener: socket.socket) -> None:
        self._settings = settings
        self._listener = listener
        self._counters = Counters(settings.worker_count)
        self._workers: dict[int, _Worker] = {}
        self._current: Announcement | None = None

    def run(self, versions: Versions) -> NoReturn:
        settings = self._settings
        for number in range(settings.worker_count):
            self._start(number)
        self._announce_first(versions.first())
        gc.collect()  # frees the model that was checked
        next_look = 0.0
        while True:
            sentinels = [worker.process.sentinel for worker in self._workers.values()]
            wait(sentinels, max(next_look - time.monotonic(), 0) if settings.watch else None)
            self._replace_dead_workers()
            if settings.watch and time.monotonic() >= next_look:
                if self._announce_newer(versions.newer()):
                    gc.collect()
                next_look = time.monotonic() + settings.seconds_between_looks

    def _announce_first(self, served: ServedModel) -> None:
        for problem in self._announce(served):
            raise EngineError(f"a worker can't load the model: {problem}")
        host, port = self._listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        fields = array_layouts(served.fitted, self._settings)[-1]
        log.info(f"a row is an object, or an array of {listing(fields, 50)}")
        workers = f"{len(self._workers)} worker{'s' * (len(self._workers) > 1)}"
        log.info(
            f"serving version {served.version} of {self._settings.model_location} with {workers} on {url}"
        )

    def _announce_newer(self, served: ServedModel | None) -> bool:
        if served:
            for problem in self._announce(served):
                log.warning(f"a worker can't load the new model, and is replaced: {problem}")
            self._counters.add("model_swaps")
            log.info(f"now serving version {served.version}")
        return served is not None

    def _announce(self, served: ServedModel) -> list[str]:
        """Has the workers load a model. Those that fail are stopped, and their problems are returned."""
        ModelCounters(served, len(self._workers))
        previous = self._current
        # Clients that send arrays can't know of a swap, so the first model's order holds for all.
        layouts = previous.layouts if previous else array_layouts(served.fitted, self._settings)
        self._current = Announcement(served.saved.root, layouts)
        problems = []
        # One at a time, so that the others answer at full speed.
        for worker in self._workers.values():
            with contextlib.suppress(OSError, EOFError):  # a dead worker's successor loads the current model
                worker.connection.send(self._current)
                if problem := worker.connection.recv():
                    problems.append(problem)
                    worker.process.terminate()
        if previous:
            shutil.rmtree(previous.root, ignore_errors=True)
        return problems

    def _start(self, number: int) -> None:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        arguments = self._settings, number, self._listener, self._counters, theirs, self._current
        process = context.Process(target=run_worker, args=arguments, name=f"ctrforge-worker-{number}")
        # A signal must wait until the worker has handlers of its own, in place of this process's.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            process.start()
            self._workers[number] = _Worker(process, ours, time.monotonic())
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        theirs.close()

    def _replace_dead_workers(self) -> None:
        for number, worker in list(self._workers.items()):
            if not worker.process.is_alive():
                log.warning(
                    f"worker {worker.process.pid} has ended with code {worker.process.exitcode}; replacing it"
                )
                time.sleep(max(worker.started + _MIN_LIFE_SECONDS - time.monotonic(), 0))
                worker.connection.close()
                self._counters.add("worker_restarts")
                self._start(number)

    def drain(self) -> None:
        """Stops the workers, which first finish their open requests."""
        deadline = time.monotonic() + DRAIN_SECONDS + 2
        try:
            for worker in self._workers.values():
                worker.process.terminate()
            for worker in self._workers.values():
                worker.process.join(max(deadline - time.monotonic(), 0))
        finally:
            for worker in self._workers.values():
                worker.process.kill()
                worker.process.join()
