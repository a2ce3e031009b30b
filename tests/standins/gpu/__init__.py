"""A stand-in for a machine with NVIDIA GPUs, on PyTorch's CPU build. It shares no code with ctrforge.

Tensors on a stand-in GPU are CPU tensors whose storage carries a device, and Triton runs in its interpreter.
So real numbers are computed, and a breach of any of these rules raises `Fault`:

- Devices: an operation takes tensors of one device, and numpy sees none on a GPU. Triton gets tensors of the
  current GPU, and reads and writes only inside them.
- Streams: work on one stream that touches memory after another stream is ordered by an event or a wait.
  Memory that another stream still uses is not freed without `record_stream`. A pinned buffer is not changed
  while a copy from it is under way.
- Capture: nothing waits for the GPU, copies from the host, loads a kernel, connects NCCL or uses gloo.
  A capture changes no memory. A replay repeats the captured work with the captured numbers and addresses,
  which must still be allocated.
- NCCL: it takes contiguous tensors on the GPU, and gloo takes none. All ranks make the same calls with
  fitting sizes. A group is not destroyed while a graph holds its calls.

`torch.empty` gives NaN. What the stand-in can't show: speed, races within a kernel, cuBLAS and the driver.
"""

import contextlib
import threading
import types

import pytest
import torch

from tests.standins.gpu import kernels, machine, nccl, streams, tensors
from tests.standins.gpu.machine import MACHINE, Fault

__all__ = ["Fault", "installed"]


@contextlib.contextmanager
def installed(faults_file):
    """Gives this process four stand-in GPUs within a block, and returns their `Machine`.

    Processes that share `faults_file` see the faults that any of them plants.
    """
    MACHINE.reset(faults_file)
    answers = {
        "device_count": 4,
        "get_device_name": "Stand-in",
        "get_device_capability": (9, 0),
        "get_arch_list": ["sm_90"],
        "get_device_properties": types.SimpleNamespace(total_memory=machine.MEMORY_BYTES),
    }
    functions = {
        **{name: lambda *device, answer=answer: answer for name, answer in answers.items()},
        "mem_get_info": lambda device=None: (MACHINE.free_bytes, machine.MEMORY_BYTES),
        "empty_cache": streams.empty_cache,
        "graph_pool_handle": object,
        "set_device": lambda device: setattr(machine.THREAD, "device", torch.device(device)),
        "device": streams.on_device,
        "stream": streams.on_stream,
        "current_stream": lambda device=None: machine.current_stream(),
        "synchronize": lambda device=None: machine.wait_for(*MACHINE.streams),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "CUDAGraph": streams.Graph,
    }
    run, autocast = threading.Thread.run, torch.autocast

    def run_with_gpus(thread):
        with tensors.Functions(), tensors.Operations():
            run(thread)

    with pytest.MonkeyPatch.context() as patch, tensors.Functions(), tensors.Operations():
        for name, function in functions.items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch._C, "_cuda_endAllocateToPool", streams.end_allocating_to_pool, raising=False)
        patch.setattr(torch.cuda.nvtx, "range", lambda name: contextlib.nullcontext())
        patch.setattr(torch, "autocast", lambda _, *more, **named: autocast("cpu", *more, **named))
        patch.setattr(torch.Tensor, "record_stream", tensors.record_stream)
        patch.setattr(threading.Thread, "run", run_with_gpus)
        kernels.install(patch)
        nccl.install(patch)
        yield MACHINE
