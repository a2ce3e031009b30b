"""Makes CPU tensors behave as tensors on a GPU, through PyTorch's function and dispatch modes."""

import functools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.standins.gpu import machine
from tests.standins.gpu.machine import MACHINE, THREAD, Fault, memory_of, on_the_cpu, storage_of
from tests.standins.gpu.streams import making_on

_CPU = torch.device("cpu")
_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# The host must learn a value or a size from these.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _gpu_named(value):
    if isinstance(value, str | torch.device) and torch.device(value).type == "cuda":
        return THREAD.device if torch.device(value).index is None else torch.device(value)
    return None


def _pinned(tensor):
    machine.refuse_in_capture("pinning memory")
    storage_of(tensor).is_page_locked = True
    return tensor


def _copy(target, source, non_blocking=False):
    """Copies between the host and a GPU."""
    machine.refuse_in_capture("a copy between the host and the GPU")
    machine.launch(torch.Tensor.copy_, (target, source), [source], [target])
    stream = machine.current_stream()
    with on_the_cpu():
        if non_blocking and getattr(storage_of(source), "is_page_locked", False) and source.is_contiguous():
            sent = machine.bytes_of(source)
            MACHINE.uploads.append((stream, stream.clock[stream], machine.Address(source), sent))
        else:
            machine.wait_for(stream)
    return target


def _moved(tensor, device, non_blocking=False):
    with on_the_cpu():
        target = torch.empty_like(tensor)
    if device:
        machine.allocate(target, device)
    return _copy(target, tensor, non_blocking)


def record_stream(tensor, stream):
    if not memory_of(tensor):
        raise Fault("record_stream of a tensor on the host")
    memory_of(tensor).recorded_streams.add(stream)


class Functions(TorchFunctionMode):
    """Answers where a tensor is, and moves tensors between the host and a GPU."""

    def __torch_function__(self, function, types, arguments=(), named=None):
        named, name = dict(named or {}), getattr(function, "__name__", "")
        memory = next(filter(None, map(memory_of, _tensors(arguments))), None)
        if name == "__get__":
            device = memory.device if memory else _CPU
            answers = {"device": device, "is_cuda": bool(memory), "is_cpu": not memory}
            attribute = getattr(function.__self__, "__name__", "")
            return answers[attribute] if attribute in answers else function(*arguments)
        if memory and name in ("numpy", "__array__"):
            raise Fault("numpy was given a tensor on a GPU")
        if memory and name in ("cpu", "tolist"):
            return function(_moved(arguments[0], None))
        if name == "pin_memory":
            return _pinned(arguments[0].clone())
        if named.pop("pin_memory", False):
            return _pinned(function(*arguments, **named))
        if name == "to" and len(arguments) > 1 and isinstance(arguments[1], str | torch.device):
            if bool(memory) == bool(device := _gpu_named(arguments[1])):
                return arguments[0]
            return _moved(arguments[0], device, named.get("non_blocking", False))
        device = memory and memory.device
        if named.get("device") is not None and (device := _gpu_named(named["device"])):
            named["device"] = _CPU
        if device and name in ("tensor", "as_tensor", "new_tensor"):
            with on_the_cpu():
                on_host = function(*arguments, **named)
            return _moved(on_host, device)
        with making_on(device):
            return function(*arguments, **named)


def _into(operation, results, arguments, named):
    """Repeats an operation, and writes its results where the first ones lie."""
    for target, values in zip(results, _tensors([operation(*arguments, **named)]), strict=True):
        target.copy_(values)


def _call(operation, arguments, named):
    return operation(*arguments, **named)


class Operations(TorchDispatchMode):
    """Checks, counts and captures each of PyTorch's operations on a GPU."""

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        named, name = named or {}, operation.overloadpacket.__name__
        given = list(_tensors([*arguments, *named.values()]))
        devices = {memory.device for memory in map(memory_of, given) if memory}
        device = next(iter(devices), None if given else THREAD.making_on)
        is_view = operation.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in operation.tags
        if not device or is_view or operation.namespace != "aten":
            return operation(*arguments, **named)
        with torch._C.DisableTorchFunction():
            if len(devices) > 1:
                raise Fault(f"{operation} mixes two GPUs")
            if name == "copy_" and not all(map(memory_of, given)):
                return _copy(*arguments, **named)
            if any(tensor.dim() and not memory_of(tensor) for tensor in given):
                if name not in _INDEXING or not memory_of(given[0]):
                    raise Fault(f"{operation} mixes tensors on the host and on a GPU")
                machine.wait_for(machine.current_stream())
            if operation._schema.is_mutable:
                target = named.get("out", arguments[0] if arguments else None)
                machine.launch(functools.partial(_call, operation), (arguments, named), given, [target])
                return target
            return self._make(operation, name, device, given, arguments, named)

    def _make(self, operation, name, device, given, arguments, named):
        """Runs an operation that returns new tensors. In a capture it runs too, to give their shapes."""
        result = operation(*arguments, **named)
        results = list(_tensors([result]))
        for tensor in results:
            machine.allocate(tensor, device)
        if name in _ALLOCATING:
            if result.is_floating_point():
                result.fill_(torch.nan)
            elif result.numel() < 1 << 24:
                result.zero_()
        elif machine.current_stream().graph:
            machine.launch(functools.partial(_into, operation), (results, arguments, named), given, results)
        else:
            machine.launch(lambda: None, (), given, results)
        if name in _WAITING or (name == "index" and any(tensor.dtype == torch.bool for tensor in given[1:])):
            machine.wait_for(machine.current_stream())
        return result
