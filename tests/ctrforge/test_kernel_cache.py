"""An image's kernels load on the processors that they suit, and a bad cache costs only a compilation."""

import errno
import os
import shutil
import tempfile

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile
from numba.core.codegen import CPUCodegen

from ctrforge.jit import cache, shipped, target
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
    monkeypatch.delenv(shipped.FOLDER_VARIABLE, raising=False)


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


@pytest.fixture
def ship(monkeypatch, tmp_path_factory):
    """Returns a function that compiles `fill` as an image's build does, and gives the folder."""
    folder = tmp_path_factory.mktemp("kernels")
    monkeypatch.setenv(shipped.FOLDER_VARIABLE, str(folder))
    monkeypatch.setattr(target, "LEVEL", target.LEVELS[1])

    def ship(kind):
        with monkeypatch.context() as building:
            building.setattr(target, "PRECOMPILED_LEVEL", target.LEVEL)
            assert run_anew(kind) == (7, False)
        return folder

    return ship


@pytest.mark.parametrize("kind", ["serial", "native"])
def test_shipped_kernels_load_on_another_processor_with_nothing_writable(kind, ship, monkeypatch, tmp_path):
    def refuse(**_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setenv(shipped.FOLDER_VARIABLE, shutil.move(ship(kind), str(tmp_path / "moved")))
    monkeypatch.setattr(CPUCodegen, "magic_tuple", lambda _: ("another", "processor"))
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert run_anew(kind) == (7, True)


@pytest.mark.parametrize("change", ["level", "release", "damage"])
def test_unfit_shipped_kernels_are_left_alone_and_compiled_again(change, ship, monkeypatch):
    (file,) = ship("serial").rglob("*.nbc")
    if change == "level":
        monkeypatch.setattr(target, "LEVEL", target.LEVELS[0])
    elif change == "release":
        monkeypatch.setattr(shipped, "__version__", "999")
    else:
        os.truncate(file, 100)
    content = file.read_bytes()
    assert run_anew("serial") == (7, False)
    assert run_anew("serial") == (7, True)
    assert file.read_bytes() == content


NEHALEM = "cmov cx16 popcnt sahf sse sse2 sse3 sse4.1 sse4.2 ssse3"
HASWELL = f"{NEHALEM} aes avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
SKYLAKE = f"{HASWELL} avx512bw avx512cd avx512dq avx512f avx512vl"


@pytest.mark.parametrize(
    ("features", "has_large_l1", "name"),
    [
        (NEHALEM, False, "x86-64-v2"),
        (HASWELL, False, "x86-64-v3"),
        (SKYLAKE, False, "x86-64-v4"),
        (f"{SKYLAKE} avx512vbmi amx-tile", True, "x86-64-v4-large-l1"),
        (f"{NEHALEM} avx", False, None),
        (f"{HASWELL} avx512cd avx512f", False, None),
        (HASWELL.replace("fma ", ""), False, None),
        ("neon fp-armv8", False, None),
    ],
)
def test_a_processor_gets_a_level_that_it_can_run_at_its_full_width(features, has_large_l1, name):
    level = target.level_for(frozenset(features.split()), has_large_l1)
    assert (level and level.name) == name
