"""Ends every rank soon after any one fails. NCCL would wait for a dead peer, and gloo for a frozen one."""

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

SILENCE_SECONDS = 30.0
_BEAT_SECONDS = 0.2
_UNWINDING_SECONDS = 10


def retried_exit_code(usual: int) -> int:
    """Inside a Vertex AI job, an exit code that the service retries. Elsewhere, `usual`.

    Vertex AI fails a job for good on any code but those of SIGABRT and SIGSEGV.
    """
    return 128 + signal.SIGABRT if job_id() else usual


class Stopped(CtrforgeError):
    """The leader took a signal."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.exit_code = retried_exit_code(128 + signal.SIGTERM)


class RankLost(EngineError):
    """Another rank has gone or fallen silent without reporting a fault, so a new start may succeed."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.exit_code = retried_exit_code(EngineError.exit_code)


_KINDS = [Stopped, DataError, ModelError, OutputError, SettingsError, RankLost, EngineError]


class Watchdog:
    """Ranks leave signs of life, and the first failure, in the store at which they met."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        children: Mapping[int, subprocess.Popen],
        is_quiet: bool,
    ) -> None:
        self._store, self._rank, self._children, self._is_quiet = store, rank, children, is_quiet
        self._watched = range(1, size) if rank == 0 else [0]
        self._beats: dict[int, int] = {}
        self._heard: dict[int, float] = {}
        self._ended, self._failed = threading.Event(), threading.Event()
        self.failure: CtrforgeError | None = None
        self._giving_up = threading.Lock()
        self.on_failure: Callable[[], None] = lambda: None
        self.wants_to_stop = False
        # Whether the main thread may be waiting for another rank.
        self.is_exchanging = rank != 0
        # Two, because the store's calls hang if its machine does.
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._listen, self._judge)]
        for thread in self._threads:
            thread.start()

    def report(self, error: BaseException) -> None:
        """Tells the others why this rank is ending."""
        with contextlib.suppress(RuntimeError):
            self._post(self._rank, as_fault(error))

    def _post(self, rank: int, fault: CtrforgeError) -> None:
        """Only the first counts."""
        kind = next((kind for kind in _KINDS if isinstance(fault, kind)), EngineError)
        self._store.compare_set("failure", "", json.dumps([rank, _KINDS.index(kind), str(fault)]))

    def wait_for_failure(self, seconds: float) -> CtrforgeError | None:
        self._failed.wait(seconds)
        return self.failure

    def end(self) -> None:
        self._ended.set()
        self._threads[0].join(1)

    def _fail(self, error: CtrforgeError) -> None:
        self.failure = self.failure or error
        self._failed.set()

    def _listen(self) -> None:
        store, has_signalled = self._store, False
        try:
            while not self._ended.is_set():
                store.add(f"beats/{self._rank}", 1)
                for rank in self._watched:
                    if (beats := store.add(f"beats/{rank}", 0)) != self._beats.get(rank, 0):
                        self._beats[rank], self._heard[rank] = beats, time.monotonic()
                self._report_dead_children()
                if store.check(["failure"]):
                    rank, kind, message = json.loads(store.get("failure"))
                    if rank != self._rank:
                        return self._fail(_KINDS[kind](f"rank {rank}: {message}"))
                if store.add("stop", int(self.wants_to_stop)) and self._rank == 0 and not has_signalled:
                    has_signalled = True
                    os.kill(os.getpid(), signal.SIGTERM)
                self._ended.wait(_BEAT_SECONDS)
        except RuntimeError:
            self._fail(RankLost("rank 0 has gone; see its log. The same command resumes the run."))

    def _report_dead_children(self) -> None:
        for rank, child in self._children.items():
            if code := child.poll():
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
                hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
                # Vertex AI would retry a job of one process that crashed, but not one that ran out of memory.
                kind = RankLost if -code in (signal.SIGABRT, signal.SIGSEGV) else EngineError
                self._post(rank, kind(f"it {how}{hint}. The same command resumes the run."))

    def _judge(self) -> None:
        while not self._failed.wait(_BEAT_SECONDS) and not self._ended.is_set():
            for rank, heard in list(self._heard.items()):
                if time.monotonic() - heard > SILENCE_SECONDS:
                    message = f"rank {rank} has been silent for {SILENCE_SECONDS:.0f} seconds"
                    self._fail(RankLost(f"{message}. The same command resumes the run."))
        if self.failure is None or self._ended.is_set():
            return
        if self._rank == 0:  # it has files to tidy, if the others' going lets it
            threading.Thread(target=self.report, args=[self.failure], daemon=True).start()
            threading.Thread(target=self.on_failure, daemon=True).start()
            for child in self._children.values():
                child.kill()
            while not self._ended.wait(_UNWINDING_SECONDS) and not self.is_exchanging:
                pass
        if not self._ended.is_set():
            self.give_up(self.failure)

    def give_up(self, error: BaseException) -> NoReturn:
        """Ends the process, whose other threads may be waiting for ranks that have gone."""
        self._giving_up.acquire()
        if self.failure is None:
            self.report(error)
        failure = self.failure or as_fault(error)
        is_expected = isinstance(error, CtrforgeError) or isinstance(failure, Stopped | RankLost)
        if self.failure is None and not is_expected:
            log.error(f"rank {self._rank} crashed", exc_info=error)
        elif not self._is_quiet:
            (log.info if isinstance(failure, Stopped) else log.error)(failure)
        mirror.clean_up()
        os._exit(failure.exit_code)


def is_broken_connection(error: BaseException) -> bool:
    """Whether gloo or NCCL raised the error because it could not reach another rank."""
    text = str(error).lower()
    is_nccl = isinstance(error, dist.DistBackendError) and "ncclremoteerror" in text
    return isinstance(error, RuntimeError) and (is_nccl or "gloo" in text)


def as_fault(error: BaseException) -> CtrforgeError:
    if is_broken_connection(error):
        cause = str(error).strip().partition("\n")[0]
        return RankLost(f"a rank has gone; see its log. The same command resumes the run. ({cause})")
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return Stopped("stopped by a signal")
    return error if isinstance(error, CtrforgeError) else EngineError(f"{type(error).__name__}: {error}")
