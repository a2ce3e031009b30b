"""Stand-ins for CUDA's streams, events and graphs."""

import contextlib
import gc

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.standins.gpu import machine
from tests.standins.gpu.machine import MACHINE, THREAD, Address, Fault, Queue, current_stream


def _wait_event(stream, event):
    machine.merge(stream.clock, event.clock)


def _record_event(stream, event=None):
    event = event or Event()
    event.record(stream)
    return event


Queue.wait_event = Queue.wait_stream = _wait_event
Queue.record_event = _record_event
Queue.synchronize = machine.wait_for


class Stream(Queue):
    def __init__(self, device=None, priority=0):
        super().__init__()


class Event:
    """Every pair of events is one millisecond apart."""

    def __init__(self, enable_timing=False, external=False):
        self._can_time, self._is_external = enable_timing, external
        self.clock = None

    def record(self, stream=None):
        stream = stream or current_stream()
        if not stream.graph:
            self.clock = dict(stream.clock)
        elif self._is_external:
            stream.graph.events.append(self)

    def synchronize(self):
        machine.wait_for(self)

    def query(self):
        return all(MACHINE.known_done.get(stream, 0) >= number for stream, number in self.clock.items())

    def elapsed_time(self, end):
        if not all(event._can_time and event.clock and event.query() for event in (self, end)):
            raise Fault(
                "timing an event that is not for timing, was never recorded or may not be reached yet"
            )
        return 1.0


@contextlib.contextmanager
def _setting(name, value):
    before = getattr(THREAD, name)
    setattr(THREAD, name, value)
    try:
        yield
    finally:
        setattr(THREAD, name, before)


def on_stream(stream):
    return _setting("stream", stream)


def on_device(device):
    return _setting("device", torch.device(device))


def making_on(device):
    return _setting("making_on", device)


def end_allocating_to_pool(device, pool):
    if pool not in MACHINE.open_pools:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    MACHINE.open_pools.remove(pool)


def empty_cache():
    machine.refuse_in_capture("emptying the cache")
    if MACHINE.open_pools:
        raise Fault("a failed capture has left the allocator in capture")


class Graph:
    def __init__(self):
        self.reset()

    def reset(self):
        # The memory that was allocated during the capture, and the NCCL groups that it used.
        self.pool, self.groups, self.events, self._work = [], [], [], []
        self._is_ready = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if current_stream() is MACHINE.default_stream:
            raise Fault("a capture on the default stream")
        if capture_error_mode == "global":
            raise Fault("a global capture, which any other thread's allocation would break")
        if gc.isenabled():
            raise Fault("a capture during which the collector could destroy another graph")
        current_stream().graph = self
        self._pool_handle = pool

    def add(self, work, arguments):
        def address(tensor):
            with machine.on_the_cpu():  # a number on the host is captured by value
                return Address(tensor) if machine.memory_of(tensor) else tensor.clone()

        self._work.append((work, tree_map_only(torch.Tensor, address, arguments)))

    def capture_end(self):
        current_stream().graph = None
        if MACHINE.has_planted("capture"):
            MACHINE.open_pools.append(self._pool_handle)  # as in PyTorch up to 2.12
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._is_ready = True

    def replay(self):
        if not self._is_ready:
            raise Fault("a replay of a graph that was not captured, or was reset")
        machine.count("launches")
        machine.count("replays")
        machine.count("kernels", len(self._work))
        with machine.on_the_cpu():
            work = [(run, tree_map_only(Address, Address.tensor, arguments)) for run, arguments in self._work]
            machine.enqueue([], [x for _, given in work for x in tree_leaves(given) if torch.is_tensor(x)])
            for run, arguments in [] if MACHINE.has_planted("replay") else work:
                run(*arguments)
        for event in self.events:
            event.record()
