"""A stand-in for NCCL, whose ranks exchange their tensors through torch.distributed's store."""

import functools
import itertools
import pickle
import threading
import time
import types
import weakref

import torch
from torch import distributed as dist

from tests.standins.gpu import machine
from tests.standins.gpu.machine import MACHINE, Fault

_PATIENCE_SECONDS = 300


class Group:
    def __init__(self, number):
        self._store = dist.PrefixStore(f"nccl{number}", dist.distributed_c10d._get_default_store())
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._calls = itertools.count()
        self.is_connected = self.is_aborted = self.is_replaying = False
        self.graphs = weakref.WeakSet()

    def size(self):
        return self._size

    def abort(self):
        self.is_aborted = True
        self._store.set("aborted", "")

    def exchange(self, description, tensor):
        """Returns every rank's tensor, after checking that all describe the same call."""
        # NCCL requires that a call comes from a graph on all ranks or on none.
        call, description = next(self._calls), (description, "replayed" if self.is_replaying else "launched")
        keys = [f"{call}/{rank}" for rank in range(self._size)]
        self._store.set(keys[self._rank], pickle.dumps((description, tensor.numpy())))
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._store.check(keys):
            if self.is_aborted or self._store.check(["aborted"]):
                raise RuntimeError("NCCL communicator was aborted")
            if time.monotonic() > deadline:
                raise Fault(f"some rank never joined {description}")
            time.sleep(0.005)
        descriptions, arrays = zip(*map(pickle.loads, self._store.multi_get(keys)), strict=True)
        if len(set(descriptions)) > 1:
            raise Fault(f"the ranks make different calls: {descriptions}")
        return list(map(torch.from_numpy, arrays))

    def all_reduce(self, tensor):
        tensor.copy_(sum(self.exchange(("all_reduce", tensor.shape, tensor.dtype), tensor)))

    def all_gather(self, output, tensor):
        parts = self.exchange(("all_gather", tensor.shape, tensor.dtype), tensor)
        output.copy_(torch.cat(parts).view_as(output))

    def reduce_scatter(self, output, tensor):
        total = sum(self.exchange(("reduce_scatter", tensor.shape, tensor.dtype), tensor))
        output.copy_(total.view(self._size, *output.shape)[self._rank])

    def all_to_all(self, output, tensor, receive_counts=None, send_counts=None):
        if len(tensor) % self._size and not send_counts:
            raise Fault("an all-to-all whose rows don't divide among the ranks")
        sent = self.exchange("counts", torch.tensor(send_counts or [len(tensor) // self._size] * self._size))
        parts = self.exchange(("all_to_all", tensor.shape[1:], tensor.dtype), tensor)
        own = [part.split(counts.tolist())[self._rank] for part, counts in zip(parts, sent, strict=True)]
        if list(map(len, own)) != (receive_counts or [len(output) // self._size] * self._size):
            raise Fault("a rank expects other counts of rows than the ranks send")
        output.copy_(torch.cat(own))


def _in_replay(method, group, *arguments):
    if MACHINE.has_planted("hang"):
        # Time passes, until this process's timers have run out.
        for timer in [thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)]:
            timer.function()
        if not group.is_aborted:
            raise Fault("NCCL hangs, and nothing aborts it")
        raise RuntimeError("NCCL communicator was aborted")
    group.is_replaying = True
    try:
        method(group, *arguments)
    finally:
        group.is_replaying = False


def _collective(real, method):
    def call(*arguments, group=None, async_op=False, **named):
        tensors = [value for value in arguments if torch.is_tensor(value)]
        if not isinstance(group, Group):
            return _by_gloo(real)(*arguments, group=group, async_op=async_op, **named)
        if not all(machine.memory_of(tensor) and tensor.is_contiguous() for tensor in tensors):
            raise Fault(f"NCCL's {method.__name__} was given a tensor that is strided or on the host")
        if group.is_aborted:
            raise RuntimeError("NCCL communicator was aborted")
        if not group.is_connected:
            machine.refuse_in_capture("connecting NCCL")
            group.is_connected = True
        work = functools.partial(method, group)
        if graph := machine.current_stream().graph:
            work = functools.partial(_in_replay, method, group)
            graph.groups.append(group)
            group.graphs.add(graph)
        machine.launch(work, arguments, tensors[1:], tensors[:1])
        done = torch.futures.Future()
        done.set_result(tensors[:1])
        return types.SimpleNamespace(get_future=lambda: done) if async_op else None

    return call


def _by_gloo(real):
    def call(*arguments, **named):
        if any(torch.is_tensor(value) and machine.memory_of(value) for value in arguments):
            raise Fault("gloo was given a tensor on a GPU")
        machine.refuse_in_capture("an exchange by gloo")
        machine.count("gloo calls")
        with machine.on_the_cpu():
            return real(*arguments, **named)

    return call


def install(patch):
    new_group, destroy, numbers = dist.new_group, dist.destroy_process_group, itertools.count()
    groups = weakref.WeakSet()

    def new(backend, **named):
        if backend != "nccl":
            return new_group(backend=backend, **named)
        groups.add(group := Group(next(numbers)))
        return group

    def destroy_unless_held(group=None):
        for each in [group] if isinstance(group, Group) else groups:
            if any(each in graph.groups for graph in each.graphs):
                raise Fault("NCCL hangs when a group is destroyed before the graphs that hold its calls")
        if not isinstance(group, Group):
            destroy(group)

    patch.setattr(dist, "new_group", new)
    patch.setattr(dist, "destroy_process_group", destroy_unless_held)
    collectives = {
        "all_reduce": Group.all_reduce,
        "all_to_all_single": Group.all_to_all,
        **dict.fromkeys(["all_gather_single", "all_gather_into_tensor"], Group.all_gather),
        **dict.fromkeys(["reduce_scatter_single", "reduce_scatter_tensor"], Group.reduce_scatter),
    }
    for name, method in collectives.items():
        if hasattr(dist, name):
            patch.setattr(dist, name, _collective(getattr(dist, name), method))
    for name in (
        "all_gather_object",
        "broadcast_object_list",
        "send_object_list",
        "recv_object_list",
        "send",
        "recv",
    ):
        patch.setattr(dist, name, _by_gloo(getattr(dist, name)))
