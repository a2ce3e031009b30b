"""numba settings shared by every kernel."""

from collections.abc import Callable
from typing import Any

import numba

from ctrforge.startup import hiding

# Loading any kernel imports it. Without SciPy, only numba's convolutions change, to plain loops.
with hiding("scipy.linalg"):
    import numba.np.arraymath

# OpenMP first: PyTorch uses it too, and two thread pools would fight over the cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

Kernel = Callable[..., Any]
prange: Callable[..., range] = numba.prange


def _compiler(**options: Any) -> Callable[[Kernel], Kernel]:
    # No fast-math: results must not depend on how a loop is vectorised, and NaN must reach the loss.
    options.update(nogil=True, error_model="numpy")

    def compile_lazily(function: Kernel) -> Kernel:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # nowhere to write the cache, as in a read-only container
            return numba.njit(**options)(function)

    return compile_lazily


serial = _compiler()
parallel = _compiler(parallel=True)
# numba's cache misses edits to a helper in another file, so keep each helper beside its callers.
inline = _compiler(forceinline=True)
