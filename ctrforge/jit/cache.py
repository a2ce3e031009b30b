"""Finds a kernel's compiled code: among an image's shipped kernels, or else in numba's cache.

A damaged file or a full disk costs only another compilation.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from numba.core.caching import FunctionCache, NullCache

from ctrforge.jit import target
from ctrforge.jit.shipped import ShippedCache, shipped_folder
from ctrforge.log import log


class _TolerantCache(FunctionCache):
    """A kernel's cache whose failures only cost another compilation."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling a damaged file can raise anything
            self._remove_index()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:
            # numba writes the index first, which may now point at an older kernel's file.
            self._remove_index()
            _warn_once(getattr(error, "strerror", None) or "its index is damaged")

    def _remove_index(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._cache_file._index_path)  # noqa: SLF001


@functools.cache
def _warn_once(cause: str) -> None:
    log.warning(
        f"compiled kernels can't be saved in numba's cache ({cause}), so the next run compiles them again. "
        "Point $NUMBA_CACHE_DIR at a writable folder with free space."
    )


class _ShippedFirst(NullCache):
    """Loads a kernel's shipped code if there is any, and leaves all else to numba's cache."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @functools.cached_property
    def _local(self) -> Any:
        return _local_cache(self._function)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with contextlib.suppress(Exception):  # unpickling a damaged file can raise anything
            if compiled := ShippedCache(self._function).load_overload(signature, target_context):
                return compiled
        return self._local.load_overload(signature, target_context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        self._local.save_overload(signature, compiled)


def cache_for(function: Callable[..., Any]) -> Any:
    """The cache for a kernel's compiled code."""
    if not shipped_folder():
        return _local_cache(function)
    return ShippedCache(function) if target.PRECOMPILED_LEVEL else _ShippedFirst(function)


def _local_cache(function: Callable[..., Any]) -> Any:
    try:
        return _TolerantCache(function)
    except RuntimeError:  # nowhere to write the cache, as in a read-only container
        return NullCache()
