"""The watchdog that ends every rank soon after any one fails, and the errors that it raises.

Without it, NCCL would wait forever for a dead rank, and gloo for a frozen one.
"""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

from torch import distributed as dist

from ctrforge.errors import CtrforgeError, DataError, EngineError, ModelError, OutputError, SettingsError
from ctrforge.io import mirror
from ctrforge.log import log
from ctrforge.runtime.environment import job_id

# A rank that sends no heartbeat for this long counts as lost.
HEARTBEAT_TIMEOUT_SECONDS = 30.0
_HEARTBEAT_SECONDS = 0.2
# After a failure, rank 0's main thread has this long to leave a collective call before the process is ended.
_CLEANUP_SECONDS = 10


def retried_exit_code(default: int) -> int:
    """Returns an exit code that Vertex AI retries if this is one of its jobs, and otherwise `default`.

    Vertex AI fails a job for good on any code but those of SIGABRT and SIGSEGV.
    """
    return 128 + signal.SIGABRT if job_id() else default


class Stopped(CtrforgeError):
    """The run was stopped by a signal to rank 0."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.exit_code = retried_exit_code(128 + signal.SIGTERM)


class RankLost(EngineError):
    """Another rank has gone or fallen silent without reporting an error, so a new start may succeed."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.exit_code = retried_exit_code(EngineError.exit_code)


# The errors that keep their type between ranks, which send its index. Subclasses come before their bases.
_ERROR_TYPES = [Stopped, DataError, ModelError, OutputError, SettingsError, RankLost, EngineError]


class Watchdog:
    """Background threads that detect another rank's failure or silence, and then end this process.

    Each rank writes heartbeats to the rendezvous store, which also holds the run's first failure. Rank 0
    watches all other ranks, and they watch rank 0. `children` are the ranks that this process started. With
    `is_quiet`, another process logs the failure.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        children: Mapping[int, subprocess.Popen],
        is_quiet: bool,
    ) -> None:
        self._store = store
        self._rank = rank
        self._children = children
        self._is_quiet = is_quiet
        self._watched = range(1, size) if rank == 0 else [0]
        self._heartbeats: dict[int, int] = {}
        self._last_heard: dict[int, float] = {}
        self._stopped = threading.Event()
        self._failed = threading.Event()
        self.failure: CtrforgeError | None = None
        self._exit_lock = threading.Lock()
        self.on_failure: Callable[[], None] = lambda: None
        # Set when this rank gets SIGTERM. Rank 0 then signals itself, and stops the run in order.
        self.wants_to_stop = False
        # Whether the main thread may be waiting for another rank.
        self.is_communicating = rank != 0
        # The monitor has its own thread, because calls to the store hang if the store's machine does.
        self._threads = [
            threading.Thread(target=target, daemon=True)
            for target in (self._exchange_heartbeats, self._monitor)
        ]
        for thread in self._threads:
            thread.start()

    def report(self, error: BaseException) -> None:
        """Tells the other ranks why this rank is ending."""
        with contextlib.suppress(RuntimeError):
            self._post_failure(self._rank, as_ctrforge_error(error))

    def _post_failure(self, rank: int, error: CtrforgeError) -> None:
        """Writes a rank's failure to the store, unless an earlier failure is already there."""
        error_type = next((known for known in _ERROR_TYPES if isinstance(error, known)), EngineError)
        self._store.compare_set("failure", "", json.dumps([rank, _ERROR_TYPES.index(error_type), str(error)]))

    def wait_for_failure(self, seconds: float) -> CtrforgeError | None:
        """Waits up to `seconds` for another rank's failure to become known, and returns it or None."""
        self._failed.wait(seconds)
        return self.failure

    def stop(self) -> None:
        """Stops watching, so that ranks can exit without being taken for lost."""
        self._stopped.set()
        self._threads[0].join(1)

    def _fail(self, error: CtrforgeError) -> None:
        """Records a failure, unless one is already known, and wakes the threads that wait for one."""
        self.failure = self.failure or error
        self._failed.set()

    def _exchange_heartbeats(self) -> None:
        """Sends this rank's heartbeats, and reads the other ranks' heartbeats, failures and stop requests."""
        store = self._store
        has_signalled = False
        try:
            while not self._stopped.is_set():
                store.add(f"beats/{self._rank}", 1)
                for rank in self._watched:
                    heartbeats = store.add(f"beats/{rank}", 0)
                    if heartbeats != self._heartbeats.get(rank, 0):
                        self._heartbeats[rank] = heartbeats
                        self._last_heard[rank] = time.monotonic()
                self._report_dead_children()
                if store.check(["failure"]):
                    rank, type_index, message = json.loads(store.get("failure"))
                    if rank != self._rank:
                        return self._fail(_ERROR_TYPES[type_index](f"rank {rank}: {message}"))
                stop_requests = store.add("stop", int(self.wants_to_stop))
                if stop_requests and self._rank == 0 and not has_signalled:
                    has_signalled = True
                    os.kill(os.getpid(), signal.SIGTERM)
                self._stopped.wait(_HEARTBEAT_SECONDS)
        except RuntimeError:
            self._fail(RankLost("rank 0 has gone; see its log. The same command resumes the run."))

    def _report_dead_children(self) -> None:
        """Posts a failure for each child process that has exited with an error or been killed."""
        for rank, child in self._children.items():
            if code := child.poll():
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
                hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
                # Vertex AI would retry a job of one process that crashed, but not one that ran out of memory.
                error_type = RankLost if -code in (signal.SIGABRT, signal.SIGSEGV) else EngineError
                self._post_failure(rank, error_type(f"it {how}{hint}. The same command resumes the run."))

    def _monitor(self) -> None:
        """Waits for a failure or an overdue heartbeat, and then ends this process."""
        while not self._failed.wait(_HEARTBEAT_SECONDS) and not self._stopped.is_set():
            for rank, heard in list(self._last_heard.items()):
                if time.monotonic() - heard > HEARTBEAT_TIMEOUT_SECONDS:
                    message = f"rank {rank} has been silent for {HEARTBEAT_TIMEOUT_SECONDS:.0f} seconds"
                    self._fail(RankLost(f"{message}. The same command resumes the run."))
        if self.failure is None or self._stopped.is_set():
            return
        if self._rank == 0:
            # Rank 0 has files to clean up, so unblock its main thread and give it time to unwind.
            threading.Thread(target=self.report, args=[self.failure], daemon=True).start()
            threading.Thread(target=self.on_failure, daemon=True).start()
            for child in self._children.values():
                child.kill()
            while not self._stopped.wait(_CLEANUP_SECONDS) and not self.is_communicating:
                pass
        if not self._stopped.is_set():
            self.exit_process(self.failure)

    def exit_process(self, error: BaseException) -> NoReturn:
        """Reports and logs the error, and exits at once: other threads may be waiting for lost ranks."""
        self._exit_lock.acquire()
        if self.failure is None:
            self.report(error)
        failure = self.failure or as_ctrforge_error(error)
        is_expected = isinstance(error, CtrforgeError) or isinstance(failure, Stopped | RankLost)
        if self.failure is None and not is_expected:
            log.error(f"rank {self._rank} crashed", exc_info=error)
        elif not self._is_quiet:
            write = log.info if isinstance(failure, Stopped) else log.error
            write(failure)
        mirror.clean_up()
        os._exit(failure.exit_code)


def is_broken_connection(error: BaseException) -> bool:
    """Returns whether gloo or NCCL raised the error because it could not reach another rank."""
    text = str(error).lower()
    is_nccl = isinstance(error, dist.DistBackendError) and "ncclremoteerror" in text
    return isinstance(error, RuntimeError) and (is_nccl or "gloo" in text)


def as_ctrforge_error(error: BaseException) -> CtrforgeError:
    """Converts any exception into a `CtrforgeError` with the right message and exit code."""
    if is_broken_connection(error):
        cause = str(error).strip().partition("\n")[0]
        return RankLost(f"a rank has gone; see its log. The same command resumes the run. ({cause})")
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return Stopped("stopped by a signal")
    return error if isinstance(error, CtrforgeError) else EngineError(f"{type(error).__name__}: {error}")
