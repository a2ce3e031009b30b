"""The kernels that an image ships already compiled, in a read-only folder for each level of processor.

`docker/precompile.py` fills the folder that $CTRFORGE_KERNEL_DIR names.
"""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile, InTreeCacheLocator

from ctrforge import __version__
from ctrforge.jit import target

FOLDER_VARIABLE = "CTRFORGE_KERNEL_DIR"


def shipped_folder() -> Path | None:
    """The folder of the shipped kernels that suit this processor, or None."""
    root = os.environ.get(FOLDER_VARIABLE)
    return Path(root, target.LEVEL.name) if root and target.LEVEL else None


@functools.cache
def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


class _Locator(InTreeCacheLocator):
    """Places a kernel's files by its module's name, so that they are found wherever the package lies."""

    def __init__(self, function: Callable[..., Any], file: str) -> None:
        super().__init__(function, file)
        self._cache_path = os.path.join(shipped_folder() or "", function.__module__)

    def ensure_cache_path(self) -> None:
        if target.PRECOMPILED_LEVEL:
            super().ensure_cache_path()

    def get_source_stamp(self) -> Any:
        # Unlike numba's own stamp, this one also changes with the helpers that a kernel inlines.
        folders = Path(self._py_file).parent, Path(__file__).parent
        return __version__, [_digest(file) for folder in folders for file in _modules_in(folder)]


@functools.cache
def _modules_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.py"))


class _Format(CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class ShippedCache(FunctionCache):
    """One kernel's shipped code. Unlike numba's cache, it serves every processor of a level."""

    _impl_class = _Format

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        signature, _processor, code_digests = super()._index_key(signature, codegen)
        return signature, code_digests

    def signatures(self, level_folder: Path) -> list[Any]:
        """The argument types for which a level's folder has the kernel."""
        folder, stamp = level_folder / self._py_func.__module__, self._impl.locator.get_source_stamp()
        index = IndexDataCacheFile(str(folder), self._impl.filename_base, stamp)
        return [signature for signature, _ in index._load_index()]  # noqa: SLF001
