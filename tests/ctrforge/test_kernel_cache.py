"""A damaged or full cache of compiled kernels costs only another compilation."""

import errno
import os

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile

from ctrforge.jit import cache
from ctrforge.jit.decorators import Floats, Native, serial


def fill(values: Floats) -> None:
    values[0] = 7


def run_anew(kind):
    """Runs `fill` as a new process would. Returns its result, and whether it came from the cache."""
    values = np.zeros(1, np.float32)
    if kind == "native":
        kernel = Native(fill).compiled
        kernel.ctypes(values.ctypes.data_as(kernel.ctypes.argtypes[0]))
        return values[0], bool(kernel.cache_hits)
    kernel = serial(fill)
    kernel(values)
    return values[0], bool(kernel.stats.cache_hits)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("kind", ["serial", "native"])
@pytest.mark.parametrize(("pattern", "length"), [("*.nbi", 0), ("*.nbi", 40), ("*.nbc", 100)])
def test_a_damaged_cache_is_filled_again(kind, pattern, length, tmp_path):
    run_anew(kind)
    (file,) = tmp_path.rglob(pattern)
    os.truncate(file, length)
    assert run_anew(kind) == (7, False)
    assert run_anew(kind) == (7, True)


def test_a_full_disk_gives_one_warning(monkeypatch, capsys, tmp_path):
    def save_data(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(IndexDataCacheFile, "_save_data", save_data)
    cache._warn_once.cache_clear()
    assert run_anew("serial") == run_anew("native") == (7, False)
    assert capsys.readouterr().err.count("numba's cache (No space left on device)") == 1
    assert not list(tmp_path.rglob("*.nbi"))
