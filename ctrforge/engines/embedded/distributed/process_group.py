"""Collective operations between several processes, on torch.distributed."""

import contextlib
import datetime
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import distributed as dist

from ctrforge.engines.embedded.communicator import Communicator, T
from ctrforge.engines.embedded.tracing import span

# The leader may spend long on files while the others wait. The watchdog notices a dead rank.
_TIMEOUT = datetime.timedelta(days=1)


class Traffic:
    """Counters of the bytes that this rank sends in training steps, and of the time taken."""

    def __init__(self) -> None:
        self.bytes = 0
        self.seconds = 0.0
        self._is_counting = False
        self._events: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Counts the exchanges within a block. The device must have finished its work when the block ends."""
        self._is_counting = True
        yield
        self._is_counting = False
        self.seconds += sum(start.elapsed_time(end) for start, end in self._events) / 1000
        self._events.clear()

    @contextlib.contextmanager
    def exchanging(self, device: torch.device) -> Iterator[None]:
        """Times one exchange, and names it in a profile."""
        with span("communication"), self._timing(device):
            yield

    @contextlib.contextmanager
    def _timing(self, device: torch.device) -> Iterator[None]:
        if not self._is_counting:
            yield
        elif device.type == "cuda":  # the host runs ahead of the device
            self._events.append((torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
            self._events[-1][0].record()
            yield
            self._events[-1][1].record()
        else:
            started = time.perf_counter()
            yield
            self.seconds += time.perf_counter() - started

    def sent(self, size: int) -> None:
        """Adds sent bytes to the count, inside a `counting` block."""
        self.bytes += size * self._is_counting


class ProcessGroup(Communicator):
    """A `Communicator` of several processes. The host's data goes by gloo, and a GPU's by NCCL."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.traffic = Traffic()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        self.device_group: Any = dist.group.WORLD
        self._uses_nccl = device.type == "cuda"
        if self._uses_nccl:
            torch.cuda.set_device(device)
            self.device_group = dist.new_group(backend="nccl", timeout=_TIMEOUT)
        # The reader's thread has a group of its own, because a group's calls must come in one order.
        self._rows_group: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)

    def broadcast(self, value: T) -> T:
        objects = [value]
        dist.broadcast_object_list(objects, src=0)
        return objects[0]

    def scatter(self, parts: Sequence[T]) -> T:
        return self._scatter(parts, 0, None)

    def scatter_rows(self, parts: Sequence[T], source: int) -> T:
        """Scatters `parts` from rank `source`, on a group that is reserved for the reader's thread."""
        return self._scatter(parts, source, self._rows_group)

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
        self, rows: torch.Tensor, send_counts: list[int], receive_counts: list[int]
    ) -> torch.Tensor:
        """Sends rank `r` the next `send_counts[r]` rows, and returns the rows received, rank by rank."""
        received = rows.new_empty((sum(receive_counts), *rows.shape[1:]))
        with self.traffic.exchanging(rows.device):
            group = self.device_group if rows.is_cuda else None
            dist.all_to_all_single(received, rows.contiguous(), receive_counts, send_counts, group=group)
        self.traffic.sent(rows.nbytes * (len(rows) - send_counts[self.rank]) // max(len(rows), 1))
        return received

    def abort(self) -> None:
        """Aborts the NCCL group, which would wait forever for a dead rank. Any thread may call it."""
        if self._uses_nccl:
            self._uses_nccl = False
            self.device_group.abort()

    def close(self) -> None:
        del self.device_group, self._rows_group
        dist.destroy_process_group()
