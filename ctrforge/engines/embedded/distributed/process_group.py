"""A team of several ranks, connected."""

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

# The leader may spend long on files while the others wait. It is watch.py that notices a dead rank.
_PATIENCE = datetime.timedelta(days=1)


class Traffic:
    """What this rank sent in training steps, and the time that it spent exchanging or waiting to."""

    def __init__(self) -> None:
        self.bytes, self.seconds = 0, 0.0
        self._is_counting = False
        self._events: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Ends after the device has finished."""
        self._is_counting = True
        yield
        self._is_counting = False
        self.seconds += sum(start.elapsed_time(end) for start, end in self._events) / 1000
        self._events.clear()

    @contextlib.contextmanager
    def exchanging(self, device: torch.device) -> Iterator[None]:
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
        self.bytes += size * self._is_counting


class ProcessGroup(Communicator):
    """The host's data goes by gloo, and a GPU's by NCCL."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.traffic = rank, size, Traffic()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        self.device_group: Any = dist.group.WORLD
        self._uses_nccl = device.type == "cuda"
        if self._uses_nccl:
            torch.cuda.set_device(device)
            self.device_group = dist.new_group(backend="nccl", timeout=_PATIENCE)
        # The reader's thread has its own, as a group's calls must come in one order.
        self._rows_group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def broadcast(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]

    def scatter(self, parts: Sequence[T]) -> T:
        return self._scatter(parts, 0, None)

    def scatter_rows(self, parts: Sequence[T], dealer: int) -> T:
        return self._scatter(parts, dealer, self._rows_group)

    def _scatter(self, parts: Sequence[T], dealer: int, group: Any) -> T:
        box: list[Any] = [parts[dealer] if self.rank == dealer else None]
        if self.rank != dealer:
            dist.recv_object_list(box, src=dealer, group=group)
        for other in range(self.size) if self.rank == dealer else ():
            if other != dealer:
                dist.send_object_list([parts[other]], dst=other, group=group)
        return box[0]

    def gather(self, pieces: Iterable[T]) -> Iterator[T]:
        if not self.is_leader:
            for piece in pieces:
                dist.send_object_list([piece], dst=0)
            dist.send_object_list([None], dst=0)
            return
        yield from pieces
        box: list[Any] = [None]
        for other in range(1, self.size):
            while dist.recv_object_list(box, src=other) is not None and box[0] is not None:
                yield box[0]

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        with self.traffic.exchanging(values.device):
            dist.all_reduce(values, group=self.device_group)
        return values / self.size

    def all_to_all_counts(self, counts: np.ndarray) -> list[int]:
        ones = [1] * self.size
        return self.all_to_all(torch.from_numpy(counts), ones, ones).tolist()

    def all_to_all(self, rows: torch.Tensor, sending: list[int], receiving: list[int]) -> torch.Tensor:
        """Sends each rank its count of the rows, and returns those received, rank by rank."""
        received = rows.new_empty((sum(receiving), *rows.shape[1:]))
        with self.traffic.exchanging(rows.device):
            group = self.device_group if rows.is_cuda else None
            dist.all_to_all_single(received, rows.contiguous(), receiving, sending, group=group)
        self.traffic.sent(rows.nbytes * (len(rows) - sending[self.rank]) // max(len(rows), 1))
        return received

    def abort(self) -> None:
        """NCCL would wait for the dead. Any thread may call it."""
        if self._uses_nccl:
            self._uses_nccl = False
            self.device_group.abort()

    def close(self) -> None:
        del self.device_group, self._rows_group
        dist.destroy_process_group()
