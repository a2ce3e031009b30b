"""Runs Triton's launches on the stand-in GPU, in Triton's interpreter."""

import functools
import json

import numpy as np
import torch
from triton.runtime import interpreter

from tests.standins.gpu import machine
from tests.standins.gpu.machine import MACHINE, THREAD, Fault

_POINTER_TYPES = {
    torch.bool: "*u1",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}
# The first and the last address of each tensor of the running launch.
_extents = []


def install(patch):
    run = interpreter.InterpretedFunction.run
    patch.setattr(interpreter.InterpretedFunction, "run", lambda *a, **k: _launch(run, *a, **k))
    for name, mask_position in ("masked_load", 1), ("masked_store", 2), ("atomic_rmw", 3):
        access = getattr(interpreter.InterpreterBuilder, f"create_{name}")
        patch.setattr(interpreter.InterpreterBuilder, f"create_{name}", _checked(access, mask_position))


def _type_of(value):
    """Returns an argument's type in Triton's words, followed by what Triton may specialise it for."""
    if torch.is_tensor(value):
        return _POINTER_TYPES[value.dtype], value.storage_offset() * value.element_size() % 16 == 0
    if isinstance(value, float):
        return "fp32", None
    return "i32" if value < 2**31 else "i64", "one" if value == 1 else value % 16 == 0


def _launch(run, kernel, *arguments, grid, warmup, **constants):
    name = kernel.fn.__name__
    tensors = [value for value in arguments if torch.is_tensor(value)]
    if any(tensor.device != THREAD.device for tensor in tensors):
        raise Fault(f"{name} was given a tensor that is not on the current GPU")
    if MACHINE.has_planted("compile"):
        raise RuntimeError("PTXAS error: Internal Triton PTX codegen error")
    if MACHINE.has_planted("illegal address"):
        MACHINE.is_poisoned = True
        raise RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered")
    variant = json.dumps([kernel.fn.__module__, name, list(map(_type_of, arguments)), constants])
    if variant not in MACHINE.compiled:
        machine.refuse_in_capture(f"loading the kernel {name}")
        MACHINE.compiled.append(variant)
    is_skipped = MACHINE.has_planted(f"skip {name}") or MACHINE.has_planted("skip all")
    work = (lambda *_: None) if is_skipped else functools.partial(_interpret, run, kernel, grid, constants)
    machine.launch(work, arguments, [], tensors)


def _interpret(run, kernel, grid, constants, *arguments):
    for tensor in filter(torch.is_tensor, arguments):
        if tensor.numel():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            _extents.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()))
    try:
        with np.errstate(all="ignore"):
            run(kernel, *arguments, grid=grid, warmup=False, **constants)
    finally:
        _extents.clear()


def _checked(access, mask_position):
    def checked(builder, *arguments):
        pointers = arguments[1 if mask_position == 3 else 0].data
        used = pointers[np.broadcast_to(arguments[mask_position].data, pointers.shape).astype(bool)]
        if used.size:
            low, high = used.min(), used.max()
            if not any(first <= low and high <= last for first, last in _extents):
                raise Fault("a kernel reads or writes outside its tensors")
        return access(builder, *arguments)

    return checked
