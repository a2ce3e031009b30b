"""Counts what a rank sends in training steps, and how long that takes."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ctrforge.engines.embedded.tracing import span

# The CUDA events before and after each of some exchanges.
_Events = list[tuple[Any, Any]]


class Traffic:
    """Counters of the bytes that this rank sends in training steps, and of the time taken.

    In `bytes`, "all" is everything, "dense" is the dense gradients, and "uncompressed" is what those would
    take without compression.
    """

    def __init__(self) -> None:
        self.bytes: Counter[str] = Counter()
        self.seconds = 0.0
        self._is_counting = self._is_recording = False
        self._events: _Events = []
        self._replays: Counter[tuple[tuple[Any, Any], ...]] = Counter()

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Counts the exchanges within a block. The device must have finished its work when the block ends."""
        self._is_counting = True
        yield
        self._is_counting = False
        # A graph's events show only its last replay, which stands for all its replays in the block.
        for events, count in [(tuple(self._events), 1), *self._replays.items()]:
            self.seconds += count * sum(start.elapsed_time(end) for start, end in events) / 1000
        self._events.clear()
        self._replays.clear()

    @contextlib.contextmanager
    def recording(self) -> Iterator[Callable[[], None]]:
        """Sets aside the exchanges that a CUDA graph records. It gives a function that counts one replay."""
        sent: Counter[str] = Counter()
        events: _Events = []

        def count_replay() -> None:
            if self._is_counting:
                self.bytes.update(sent)
                self._replays[tuple(events)] += 1

        outside = self.bytes, self._events, self._is_counting, False
        self.bytes, self._events, self._is_counting, self._is_recording = sent, events, True, True
        try:
            yield count_replay
        finally:
            self.bytes, self._events, self._is_counting, self._is_recording = outside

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
            # Only an external event becomes a node of a CUDA graph, and can be timed after a replay.
            start, end = (torch.cuda.Event(enable_timing=True, external=self._is_recording) for _ in range(2))
            start.record()
            yield
            end.record()
            self._events.append((start, end))
        else:
            started = time.perf_counter()
            yield
            self.seconds += time.perf_counter() - started

    def sent(self, size: int, uncompressed: int | None = None) -> None:
        """Counts sent bytes, inside a `counting` block. `uncompressed` is given for a dense gradient."""
        if self._is_counting:
            self.bytes["all"] += size
            if uncompressed is not None:
                self.bytes.update(dense=size, uncompressed=uncompressed)
