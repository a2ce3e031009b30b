"""Collective operations between several processes, on torch.distributed."""

import contextlib
import copy
import datetime
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import distributed as dist

from ctrforge.engines.embedded.communicator import Communicator, T
from ctrforge.engines.embedded.distributed.traffic import Traffic

# The leader may spend long on files while the others wait. The watchdog notices a dead rank.
_TIMEOUT = datetime.timedelta(days=1)
_ABORT_SECONDS = 5


class ProcessGroup(Communicator):
    """A `Communicator` of several processes. The host's data goes by gloo, and a GPU's by NCCL."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.traffic = Traffic()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        self.device_group: Any = dist.group.WORLD
        self._uses_nccl = False
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._aborting: threading.Thread | None = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
            self.open_nccl()
        # The reader's thread has a group of its own, because a group's calls must come in one order.
        self.rows_group: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def open_nccl(self) -> None:
        """Makes a new NCCL group the one that carries the GPU's data."""
        self.traffic, self._graphs = Traffic(), weakref.WeakSet()
        self.device_group = dist.new_group(backend="nccl", timeout=_TIMEOUT)
        self._uses_nccl = True

    @contextlib.contextmanager
    def spare(self) -> Iterator["ProcessGroup"]:
        """Gives a copy with an NCCL group of its own, which can be aborted without harm to this one."""
        spare = copy.copy(self)
        spare.open_nccl()
        try:
            yield spare
        except BaseException:
            spare.abort()  # an orderly end could wait for a rank that has already aborted
            raise
        finally:
            spare.release_graphs()
            dist.destroy_process_group(spare.device_group)

    def first_problem(self, problem: str | None) -> str | None:
        problems: list[str | None] = [None] * self.size
        dist.all_gather_object(problems, problem)
        return next((f"on rank {rank}, {each}" for rank, each in enumerate(problems) if each), None)

    def recording(self, graph: torch.cuda.CUDAGraph) -> contextlib.AbstractContextManager[Callable[[], None]]:
        self._graphs.add(graph)
        return self.traffic.recording()

    def broadcast(self, value: T) -> T:
        objects = [value]
        dist.broadcast_object_list(objects, src=0)
        return objects[0]

    def scatter(self, parts: Sequence[T]) -> T:
        return self._scatter(parts, 0, None)

    def scatter_rows(self, parts: Sequence[T], source: int) -> T:
        """Scatters `parts` from rank `source`, on a group that is reserved for the reader's thread."""
        return self._scatter(parts, source, self.rows_group)

    def _scatter(self, parts: Sequence[T], source: int, group: Any) -> T:
        if self.rank != source:
            objects: list[Any] = [None]
            dist.recv_object_list(objects, src=source, group=group)
            return objects[0]
        for other in range(self.size):
            if other != source:
                dist.send_object_list([parts[other]], dst=other, group=group)
        return parts[source]

    def gather(self, pieces: Iterable[T]) -> Iterator[T]:
        if not self.is_leader:
            for piece in pieces:
                dist.send_object_list([piece], dst=0)
            dist.send_object_list([None], dst=0)  # marks the end
            return
        yield from pieces
        objects: list[Any] = [None]
        for other in range(1, self.size):
            while dist.recv_object_list(objects, src=other) is not None and objects[0] is not None:
                yield objects[0]

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        with self.traffic.exchanging(values.device):
            dist.all_reduce(values, group=self.device_group)
        return values / self.size

    def counting_traffic(self) -> contextlib.AbstractContextManager[None]:
        return self.traffic.counting()

    def all_to_all_counts(self, counts: np.ndarray) -> list[int]:
        """Sends each rank its entry of `counts`, and returns the count that each rank sent to this one."""
        ones = [1] * self.size
        return self.all_to_all(torch.from_numpy(counts), ones, ones).tolist()

    def all_to_all(
        self,
        rows: torch.Tensor,
        send_counts: list[int] | None = None,
        receive_counts: list[int] | None = None,
    ) -> torch.Tensor:
        """Sends rank `r` the next `send_counts[r]` rows, and returns the rows received, rank by rank.

        Without counts, every rank sends an equal part to each.
        """
        received = rows.new_empty((sum(receive_counts) if receive_counts else len(rows), *rows.shape[1:]))
        with self.traffic.exchanging(rows.device):
            group = self.device_group if rows.is_cuda else None
            dist.all_to_all_single(received, rows.contiguous(), receive_counts, send_counts, group=group)
        kept = send_counts[self.rank] if send_counts else len(rows) // self.size
        self.traffic.sent(rows.nbytes * (len(rows) - kept) // max(len(rows), 1))
        return received

    def all_gather(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the rows of all ranks, rank by rank. Every rank must give as many."""
        gathered = rows.new_empty((self.size * len(rows), *rows.shape[1:]))
        collective = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in PyTorch
        with self.traffic.exchanging(rows.device):
            collective(gathered, rows, group=self.device_group)
        self.traffic.sent(gathered.nbytes - rows.nbytes)
        return gathered

    def reduce_scatter(self, rows: torch.Tensor, output: torch.Tensor) -> None:
        """Adds up all ranks' rows, and writes this rank's part of the sum to `output`."""
        collective = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # renamed in PyTorch
        with self.traffic.exchanging(rows.device):
            collective(output, rows, group=self.device_group)
        self.traffic.sent(rows.nbytes - output.nbytes)

    def abort(self) -> None:
        """Aborts the NCCL group, which would wait forever for a dead rank. Any thread may call it."""
        if self._uses_nccl:
            self._uses_nccl = False
            # NCCL stops its kernels at once, but returns only when no CUDA graph holds any of them.
            aborting = threading.Thread(target=self.device_group.abort, daemon=True)
            aborting.start()
            self._aborting = aborting
            aborting.join(0 if self._graphs else _ABORT_SECONDS)

    def release_graphs(self) -> None:
        """Destroys the CUDA graphs that hold NCCL's kernels, without which its group can't end."""
        for graph in list(self._graphs):
            graph.reset()
        if self._aborting:
            self._aborting.join(_ABORT_SECONDS)

    def close(self) -> None:
        self.release_graphs()
        del self.device_group, self.rows_group
        dist.destroy_process_group()
