"""numba settings shared by every kernel."""

import functools
import os
from collections.abc import Callable
from typing import Any, Protocol

import numba
import numpy as np
from numba.core import event

from ctrforge.log import log
from ctrforge.runtime.startup import hiding

# Loading any kernel imports it. Without SciPy, only numba's convolutions change, to plain loops.
with hiding("scipy.linalg"):
    import numba.np.arraymath

# OpenMP first: PyTorch uses it too, and two thread pools would fight over the cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

Kernel = Callable[..., Any]
prange: Callable[..., range] = numba.prange
_without_the_lock = functools.partial(numba.njit, nogil=True)


class _CompilingNotice(event.Listener):
    """Tells someone at a terminal why nothing seems to happen."""

    is_given = False

    def on_start(self, happening: Any) -> None:
        is_ours = str(happening.data["dispatcher"].py_func.__module__).startswith(
            ("ctrforge.", "preprocess.")
        )
        if is_ours and not self.is_given and os.isatty(2):
            _CompilingNotice.is_given = True
            log.info("compiling kernels for this processor; later runs find them cached")

    def on_end(self, happening: Any) -> None:
        pass


event.register("numba:compile", _CompilingNotice())


def _compiler(decorator: Any = _without_the_lock, **options: Any) -> Callable[[Kernel], Kernel]:
    # No fast-math: results must not depend on how a loop is vectorised, and NaN must reach the loss.
    options.update(error_model="numpy")

    def with_cache(function: Kernel) -> Kernel:
        try:
            return decorator(cache=True, **options)(function)
        except RuntimeError:  # nowhere to write the cache, as in a read-only container
            return decorator(**options)(function)

    return with_cache


serial = _compiler()
parallel = _compiler(parallel=True)
# numba's cache misses edits to a helper in another file, so keep each helper beside its callers.
inline = _compiler(forceinline=True)


class Floats(Protocol):
    """A bare pointer to float32."""

    def __getitem__(self, position: int) -> np.float32: ...

    def __setitem__(self, position: int, value: Any) -> None: ...


class Integers(Protocol):
    """A bare pointer to int64."""

    def __getitem__(self, position: int) -> int: ...


class Native:
    """A kernel that other kernels call by its address. It takes `Floats`, `Integers` and `int`s."""

    def __init__(self, function: Kernel) -> None:
        self._function = function
        self.parameter_count = function.__code__.co_argcount

    @functools.cached_property
    def compiled(self) -> Any:
        pointers = {Floats: numba.types.CPointer(numba.float32), Integers: numba.types.CPointer(numba.int64)}
        kinds = [kind for name, kind in self._function.__annotations__.items() if name != "return"]
        signature = numba.void(*(pointers.get(kind, numba.int64) for kind in kinds))
        return _compiler(functools.partial(numba.cfunc, signature))(self._function)
