"""Starts this machine's other ranks, and connects all the ranks of a run through a TCP store."""

import contextlib
import datetime
import functools
import itertools
import os
import pickle
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import distributed as dist

from ctrforge.engines.embedded.devices import Layout
from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.multiprocess.watchdog import RankLost, Watchdog
from ctrforge.engines.embedded.requirements import use_gpu
from ctrforge.errors import EngineError, SettingsError
from ctrforge.log import log
from ctrforge.runtime.launch import LOOPBACK, Launch, mpi_world
from ctrforge.runtime.processes import end_with_parent, python_command

# The wait is long because Vertex AI starts each machine only as it becomes available.
_JOIN_TIMEOUT_SECONDS = 3600
_EXIT_TIMEOUT_SECONDS = 20
_POLL_SECONDS = 0.05
# Several runs in one process share a store, so each run's keys get a numbered prefix.
_run_numbers = itertools.count()


@dataclass(frozen=True)
class RankInfo:
    """Everything that one rank needs to join a run: the store's address, its rank and its device."""

    host: str
    port: int
    prefix: str
    is_on_one_machine: bool
    rank: int
    size: int
    device: torch.device
    ranks_on_machine: int
    kernels: str
    threads: int | None = None

    def connect_store(self) -> dist.Store:
        """Returns a new connection to the rendezvous store."""
        try:
            client = dist.TCPStore(
                self.host, self.port, timeout=datetime.timedelta(seconds=_JOIN_TIMEOUT_SECONDS)
            )
        except RuntimeError as error:
            raise EngineError(
                f"rank {self.rank} can't reach rank 0 at {self.host}:{self.port}.",
                "Check that rank 0 has started.",
            ) from error
        return dist.PrefixStore(self.prefix, client)


def find_rank_info(launch: Launch, layout: Layout, kernels: str) -> RankInfo:
    """Returns this process's `RankInfo`. Rank 0 first starts the store, unless torchrun provides one."""
    if dist.is_initialized():
        raise SettingsError(
            "torch.distributed is already in use in this process.",
            "Train before you initialise its process group, or after you destroy that group.",
        )
    port = launch.port
    host = LOOPBACK if launch.is_on_one_machine and launch.by != "torchrun" else launch.host
    launcher_hosts_store = (
        launch.by == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    )
    if layout.rank == 0 and not launcher_hosts_store:
        port = _host_store(port, launch.is_on_one_machine).port
    if launch.by == "mpirun":
        port = mpi_world().bcast(port)
    prefix = f"ctrforge/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_run_numbers)}"
    return RankInfo(
        host=host,
        port=port,
        prefix=prefix,
        is_on_one_machine=launch.is_on_one_machine,
        rank=layout.rank,
        size=layout.size,
        device=layout.devices[layout.rank],
        ranks_on_machine=layout.ranks_on_machine,
        kernels=kernels,
        threads=layout.threads,
    )


@functools.cache
def _host_store(port: int, is_on_one_machine: bool) -> dist.TCPStore:
    """Starts the rendezvous store, which lasts as long as this process.

    The socket is opened here because TCPStore would listen on every address, even for a run on one machine.
    """
    try:
        listener = socket.create_server((LOOPBACK if is_on_one_machine else "", port))
    except OSError as error:
        raise EngineError(
            f"the ranks can't meet at port {port}: {error.strerror}.", "Free that port."
        ) from None
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class Rendezvous:
    """One rank's membership of a run: its store, watchdog, process group and child processes.

    A process that a launcher or the user started passes its `layout`, and starts the layout's other ranks as
    children. A child passes None.
    """

    def __init__(self, rank_info: RankInfo, layout: Layout | None) -> None:
        self._rank_info = rank_info
        self._store = rank_info.connect_store()
        devices = layout.devices if layout else {}
        self._children = {
            rank: _start_rank(replace(rank_info, rank=rank, device=device))
            for rank, device in devices.items()
            if rank != rank_info.rank
        }
        self.watchdog = Watchdog(
            rank_info.connect_store(), rank_info.rank, rank_info.size, self._children, is_quiet=layout is None
        )
        self.group: ProcessGroup | None = None

    def connect(self) -> ProcessGroup:
        """Waits for all ranks to start, and returns their process group."""
        rank_info = self._rank_info
        store = self._store
        if store.add(f"joined/{rank_info.rank}", 1) > 1:
            raise RankLost("it was restarted without the others. The same command resumes the run.")
        if rank_info.device.type == "cuda":
            use_gpu(rank_info.device, announce=rank_info.rank == 0)
        store.add("joined", 1)
        if rank_info.rank == 0:
            log.info(f"waiting for {rank_info.size} ranks")
        if not self._wait(lambda: store.add("joined", 0) >= rank_info.size, _JOIN_TIMEOUT_SECONDS):
            raise self.watchdog.failure or EngineError(
                f"only {store.add('joined', 0)} of {rank_info.size} ranks have started in an hour.",
                "See the logs of the missing ranks.",
            )
        with _on_loopback() if rank_info.is_on_one_machine else contextlib.nullcontext():
            self.group = ProcessGroup(store, rank_info.rank, rank_info.size, rank_info.device)
            self.watchdog.on_failure = self.group.abort
            self.group.mean(torch.zeros(1, device=rank_info.device))  # NCCL connects at its first call
        return self.group

    def leave(self, is_orderly: bool) -> None:
        """Closes the process group and ends the children. Rank 0 leaves last, as it may host the store.

        If `is_orderly` is false, pending collectives are aborted and nothing is waited for.
        """
        self.watchdog.stop()
        rank_info = self._rank_info
        store = self._store
        if self.group:
            if not is_orderly:
                self.group.abort()
            self.group.close()
        for child in self._children.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_TIMEOUT_SECONDS if is_orderly else 0)
            child.kill()
            child.wait()
        with contextlib.suppress(RuntimeError):
            if is_orderly and store.add("left", 1) < rank_info.size and rank_info.rank == 0:
                self._wait(lambda: store.add("left", 0) >= rank_info.size, _EXIT_TIMEOUT_SECONDS)

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> bool:
        """Polls until `is_done()`. Returns False if the time runs out or a rank fails first."""
        deadline = time.monotonic() + seconds
        while not is_done():
            if self.watchdog.failure or time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True


def _start_rank(rank_info: RankInfo) -> subprocess.Popen:
    """Starts a child process that runs as this rank, and is killed if its parent dies."""
    child = subprocess.Popen(
        python_command("ctrforge.engines.embedded.multiprocess.follower", "main"),
        stdin=subprocess.PIPE,
        # A terminal's signals must reach only the parent, which then ends the run in order.
        start_new_session=True,
        preexec_fn=functools.partial(end_with_parent, signal.SIGKILL),
    )
    assert child.stdin
    with child.stdin:
        pickle.dump(rank_info, child.stdin)
    return child


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Makes gloo and NCCL use the loopback interface, unless the user has chosen another."""
    unset = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(dict.fromkeys(unset, loopback))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]
