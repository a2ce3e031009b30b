"""The stand-in's state: memory, the order of work between streams, counters and planted faults.

Order is kept by vector clocks. A clock maps each stream to how many of its operations are known to be done.
"""

import collections
import contextlib
import json
import threading
import weakref
from pathlib import Path

import torch
from torch.utils._python_dispatch import _disable_current_modes

MEMORY_BYTES = 80 << 30


class Fault(AssertionError):
    """A breach of CUDA's or NCCL's rules. It is also noted in `MACHINE.faults`, in case it is caught."""

    def __init__(self, message):
        super().__init__(message)
        MACHINE.faults.append(message)


class Queue:
    """The work of one stream."""

    def __init__(self):
        self.clock = {self: 0}
        self.graph = None  # the graph that is capturing this stream
        MACHINE.streams.append(self)


class Machine:
    """`counts` has the main thread's "kernels", its "launches" of those or of graphs, and its "waits"."""

    def reset(self, faults_file):
        self.faults, self.streams, self.uploads = [], [], []
        self.counts = collections.Counter()
        self.known_done = {}
        self.default_stream = Queue()
        self.free_bytes = MEMORY_BYTES
        self.is_poisoned = False
        # The pools of failed captures, to which the allocator would still give its memory.
        self.open_pools = []
        # The types and constants of each Triton kernel that has been launched.
        self.compiled = []
        self._faults_file = Path(faults_file)
        vars(THREAD).clear()

    @contextlib.contextmanager
    def planting(self, fault, gpu=None):
        """Plants a fault on one GPU, or on all, within a block.

        "compile": Triton fails. "skip KERNEL" or "skip all": Triton's kernels do nothing. "illegal address":
        a kernel fails, and so does all later work. "capture": a capture fails. "replay": a replay does
        nothing. "hang": NCCL hangs in a replay.
        """
        self._faults_file.write_text(json.dumps([fault, gpu]))
        try:
            yield
        finally:
            self._faults_file.unlink()
            self.is_poisoned = False

    def has_planted(self, fault):
        file = self._faults_file
        return file.exists() and json.loads(file.read_text()) in ([fault, None], [fault, THREAD.device.index])


class Thread(threading.local):
    device = torch.device("cuda", 0)
    stream = None
    # The GPU of the PyTorch function that is running, on which its inner operations make their tensors.
    making_on = None


MACHINE, THREAD = Machine(), Thread()


@contextlib.contextmanager
def on_the_cpu():
    """Lets the stand-in itself work on tensors, unseen by its own rules."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def current_stream():
    return THREAD.stream or MACHINE.default_stream


def count(name, number=1):
    if threading.current_thread() is threading.main_thread():
        MACHINE.counts[name] += number


def refuse_in_capture(what):
    if current_stream().graph:
        raise Fault(f"{what} during a capture")


def merge(clock, other):
    for stream, done in list(other.items()):
        clock[stream] = max(clock.get(stream, 0), done)


def wait_for(*finished):
    """Makes the host wait for streams or events."""
    refuse_in_capture("waiting for the GPU")
    if MACHINE.is_poisoned:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    count("waits")
    for each in finished:
        merge(MACHINE.known_done, each.clock)
    for upload in list(MACHINE.uploads):
        stream, number, source, sent = upload
        if MACHINE.known_done.get(stream, 0) >= number:
            MACHINE.uploads[:] = [other for other in MACHINE.uploads if other is not upload]
            with on_the_cpu():
                if source.storage() is not None and bytes_of(source.tensor()) != sent:
                    raise Fault("a pinned buffer was changed before the copy from it had finished")


def bytes_of(tensor):
    return tensor.numpy().tobytes()


class Memory:
    """One allocation on a GPU, with the last operation of each stream that wrote it or read it."""

    def __init__(self, device):
        self.device, self.stream = device, current_stream()
        self.graph = self.stream.graph and weakref.ref(self.stream.graph)
        self.writes, self.reads, self.recorded_streams = {}, {}, set()

    def use(self, stream, writes):
        for earlier in (self.writes, self.reads) if writes else (self.writes,):
            if any(stream.clock.get(other, 0) < number for other, number in earlier.items()):
                raise Fault("two streams use one tensor, with no event or wait between them")
        (self.writes if writes else self.reads)[stream] = stream.clock[stream]

    def free(self, known_done):
        for stream, number in [*self.reads.items(), *self.writes.items()]:
            is_done = max(self.stream.clock.get(stream, 0), known_done.get(stream, 0)) >= number
            if not (is_done or self.graph or stream in self.recorded_streams):
                Fault("a tensor was freed while another stream used it, without record_stream")
                return


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def memory_of(tensor):
    """Returns a tensor's allocation on a GPU, or None if it is on the host."""
    return getattr(storage_of(tensor), "memory", None)


def allocate(tensor, device):
    storage = storage_of(tensor)
    if not hasattr(storage, "memory"):
        storage.memory = Memory(device)
        weakref.finalize(storage, storage.memory.free, MACHINE.known_done).atexit = False
        if graph := current_stream().graph:
            graph.pool.append(storage)


class Address:
    """Where a tensor lies. Like a pointer, it does not keep the memory allocated."""

    def __init__(self, tensor):
        with on_the_cpu():
            self.storage = weakref.ref(tensor.untyped_storage())
            self._type, self._place = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        if (storage := self.storage()) is None:
            raise Fault("a graph uses memory that was freed after its capture")
        return torch.empty(0, dtype=self._type).set_(storage, *self._place)


def enqueue(read, written):
    """Puts one operation on the current stream, after checking that it is ordered with all earlier ones."""
    stream = current_stream()
    merge(stream.clock, MACHINE.known_done)
    stream.clock[stream] += 1
    for tensors, writes in (read, False), (written, True):
        for memory in filter(None, map(memory_of, [each for each in tensors if storage_of(each).nbytes()])):
            memory.use(stream, writes)


def launch(work, arguments, read, written):
    """Runs `work(*arguments)` as one kernel, or adds it to the graph that is capturing."""
    if graph := current_stream().graph:
        return graph.add(work, arguments)
    count("kernels")
    count("launches")
    enqueue(read, written)
    with on_the_cpu():
        return work(*arguments)
