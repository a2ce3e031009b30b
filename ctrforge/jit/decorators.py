"""The decorators that compile kernels with numba: `serial`, `parallel`, `inline` and `Native`."""

import functools
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any, Protocol

import numba
import numpy as np
from numba.core import event
from numba.core.ccallback import CFunc

from ctrforge.jit.cache import cache_for
from ctrforge.log import log
from ctrforge.runtime.forking import has_stale_numba_threads
from ctrforge.runtime.startup import hiding

# Loading any kernel imports numba.np.arraymath, which would import SciPy and slow the start. Hiding SciPy
# changes only numba's convolutions, to plain loops.
with hiding("scipy.linalg"):
    import numba.np.arraymath

# OpenMP first: PyTorch uses it too, and two thread pools would fight over the cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

Kernel = Callable[..., Any]
prange: Callable[..., range] = numba.prange
# No fast-math: results must not depend on how a loop is vectorised, and NaN must reach the loss.
_OPTIONS: dict[str, Any] = {"error_model": "numpy"}


class _CompilingNotice(event.Listener):
    """A numba listener that tells a user at a terminal, once, that kernels are being compiled."""

    is_given = False

    def on_start(self, compile_event: Any) -> None:
        module = str(compile_event.data["dispatcher"].py_func.__module__)
        is_our_kernel = module.startswith(("ctrforge.", "preprocess."))
        if is_our_kernel and not self.is_given and os.isatty(2):
            _CompilingNotice.is_given = True
            log.info("compiling kernels for this processor; later runs find them cached")

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompilingNotice())


def _compiler(**options: Any) -> Callable[[Kernel], Kernel]:
    """Returns a decorator that compiles with these numba options, and caches the code on disk."""

    def with_cache(function: Kernel) -> Kernel:
        kernel = numba.njit(nogil=True, **_OPTIONS, **options)(function)
        kernel._cache = cache_for(function)  # noqa: SLF001
        return kernel

    return with_cache


serial = _compiler()
# numba's cache misses edits to a helper in another file, so keep each helper beside its callers.
inline = _compiler(forceinline=True)


def parallel(function: Kernel) -> Kernel:
    """Compiles a kernel whose `prange` loops run on several threads. Only Python code can call it.

    numba ends a forked process that uses its parent's threads, so such a process runs a serial copy.
    """
    threaded = _compiler(parallel=True)(function)

    @functools.cache
    def serial_copy() -> Kernel:
        copy = FunctionType(function.__code__, function.__globals__)
        copy.__qualname__ = f"{function.__qualname__}_serial"  # numba's cache goes by name, not by options
        return serial(copy)

    @functools.wraps(function)
    def kernel(*arguments: Any) -> Any:
        return (serial_copy() if has_stale_numba_threads() else threaded)(*arguments)

    vars(kernel).update(threaded=threaded, serial_copy=serial_copy)  # for docker/precompile.py
    return kernel


class Floats(Protocol):
    """The annotation of a kernel's argument that is a raw pointer to float32."""

    def __getitem__(self, position: int) -> np.float32: ...

    def __setitem__(self, position: int, value: Any) -> None: ...


class Integers(Protocol):
    """The annotation of a kernel's argument that is a raw pointer to int64."""

    def __getitem__(self, position: int) -> int: ...

    def __setitem__(self, position: int, value: Any) -> None: ...


class Native:
    """A decorator that compiles a kernel as a C function, so that other kernels can call it by address.

    Each of the kernel's parameters is annotated as `Floats`, `Integers` or `int`.
    """

    def __init__(self, function: Kernel) -> None:
        self._function = function
        self.parameter_count = function.__code__.co_argcount

    @functools.cached_property
    def compiled(self) -> Any:
        """The numba `cfunc`, which is compiled or loaded from the cache on first use."""
        pointers = {Floats: numba.types.CPointer(numba.float32), Integers: numba.types.CPointer(numba.int64)}
        annotations = [
            annotation for name, annotation in self._function.__annotations__.items() if name != "return"
        ]
        parameters = tuple(pointers.get(annotation, numba.int64) for annotation in annotations)
        # `numba.cfunc` would compile at once, before the cache could be set.
        kernel: Any = CFunc(self._function, (parameters, numba.void), locals={}, options=dict(_OPTIONS))
        kernel._cache = cache_for(self._function)  # noqa: SLF001
        kernel.compile()
        return kernel
