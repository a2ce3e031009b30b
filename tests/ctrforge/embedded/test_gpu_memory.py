"""How the embedded engine holds and releases memory. The GPU is a stand-in that counts bytes."""

import gc
import shutil
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ctrforge.engines.choice import choose_engine
from ctrforge.engines.embedded.tables.growing import GrowingTable
from ctrforge.engines.embedded.tables.interface import RowChunk
from ctrforge.engines.interface import TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.optimizer import Optimizer
from ctrforge.store.key_index import StoredVectors
from ctrforge.store.model import SavedModel
from ctrforge.store.weights import TableRows, map_array
from tests.support.graphs import declared_case
from tests.support.helpers import ROOT, make_dataset, random_table

GPU_BYTES = 1_000_000


@pytest.fixture
def gpu(monkeypatch):
    """`gpu.tensor` is its tensor class. As in PyTorch, freed memory stays taken until `empty_cache`."""
    gpu = SimpleNamespace(live={}, cached=0, peak=0, allocations=0)

    def free_bytes():
        return GPU_BYTES - sum(gpu.live.values()) - gpu.cached

    def release(address):
        gpu.cached += gpu.live.pop(address)

    class OnGpu(torch.Tensor):
        is_cpu = False

        def cpu(self):
            return self.as_subclass(torch.Tensor).clone()

        @classmethod
        def __torch_function__(cls, function, types, arguments=(), named=None):
            result = super().__torch_function__(function, types, arguments, named)
            with torch._C.DisableTorchFunctionSubclass():
                storage = result.untyped_storage() if isinstance(result, cls) else None
            if storage is not None and storage.nbytes() and storage.data_ptr() not in gpu.live:
                if storage.nbytes() > free_bytes():
                    raise torch.OutOfMemoryError
                gpu.live[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, release, storage.data_ptr())
                gpu.peak, gpu.allocations = max(gpu.peak, sum(gpu.live.values())), gpu.allocations + 1
            return result

    gpu.tensor = OnGpu
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(gpu, "cached", 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes(), GPU_BYTES))
    return gpu


def test_a_growing_table_can_fill_the_gpu_and_keeps_its_rows_when_it_is_full(gpu):
    table = GrowingTable(10, Optimizer("adam"), [1.0], 0, None, torch.device("cpu"))
    table.blocks = table.blocks.as_subclass(gpu.tensor)
    blocks, zeros = np.random.default_rng(0).random((9000, 3, 10), np.float32), np.zeros(50, np.int32)

    def fill():
        for keys in np.arange(len(blocks)).reshape(-1, 50):
            table.add(RowChunk(keys, zeros, blocks[keys], zeros), 0)
            assert gpu.peak == table.blocks.nbytes  # never two copies

    with pytest.raises(torch.OutOfMemoryError):
        fill()
    assert len(table) * 120 > 0.99 * GPU_BYTES
    assert gpu.allocations < 40
    np.testing.assert_array_equal(table.blocks.cpu()[: len(table)], blocks[: len(table)])


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def training_in(folder, schema, **choices):
    data = make_dataset(folder / "data", random_table(schema, 90), schema)
    return TrainConfig(data, data, 9, **choices)


def check_that_closing_frees_the_model(kernels, compiles, tmp_path):
    declared, schema = declared_case("deepfm", 0.25)
    engine = choose_engine(EngineSettings(engine="embedded", kernels=kernels))
    learner = engine.start(declared.graph, declared.schema, training_in(tmp_path, schema, compiles=compiles))
    learner.train(2)
    gc.collect()  # compiling leaves cycles behind, which a longer run would have collected
    learner.train(2)
    learner.validate()
    state = learner._network.state
    held = [weakref.ref(part) for part in (learner._network._step, state, state.dense, state.tables[0])]
    del state
    learner.close()
    assert [part() for part in held] == [None] * 4


@pytest.mark.parametrize("kernels", ["auto", "reference", "triton"])
@pytest.mark.slow
def test_closing_a_learner_frees_its_model_at_once(kernels, no_collector, tmp_path, monkeypatch):
    if kernels == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr("ctrforge.engines.embedded.engine.check_compiler", lambda *arguments: None)
    check_that_closing_frees_the_model(kernels, False, tmp_path)


@pytest.mark.slow
def test_closing_a_compiled_learner_frees_its_model_at_once(tmp_path):
    """It has a process of its own, because torch.compile keeps global state from other tests."""
    code = f"""
import functools, gc, pathlib, torch
import {__name__} as test
from ctrforge.engines.embedded import engine
torch.compile = functools.partial(torch.compile, backend="eager")
engine.check_compiler = lambda *arguments: None
gc.disable()
test.check_that_closing_frees_the_model("reference", True, pathlib.Path({str(tmp_path)!r}))
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_dropping_a_scorer_frees_its_table_at_once(model, no_collector):
    scorer = choose_engine(EngineSettings(engine="embedded"), "score").load(SavedModel.find(model))
    table = weakref.ref(scorer._network.state.tables[0])
    del scorer
    assert table() is None


@pytest.mark.parametrize(
    ("folder", "free_bytes", "is_copied"),
    [("gcs/b", 10**9, True), ("gcs/b", 10, False), ("local", 10**9, False)],
)
def test_a_table_in_a_mounted_bucket_is_read_from_a_local_copy(
    folder, free_bytes, is_copied, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("CTRFORGE_BUCKET_MOUNT", str(tmp_path / "gcs"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes))
    monkeypatch.setattr("ctrforge.store.key_index._BYTES_PER_COPY", 100)
    (home := tmp_path / folder).mkdir(parents=True)
    keys, vectors = np.arange(100) * 7, np.arange(300, dtype=np.float32).reshape(100, 3)
    keys.tofile(home / "key")
    vectors.tofile(home / "emb_vector")
    stored = StoredVectors(
        TableRows(map_array(home / "key", "<i8"), None, map_array(home / "emb_vector", "<f4").reshape(-1, 3))
    )
    np.testing.assert_array_equal(stored.of(keys[::-1].copy()), vectors[::-1])
    with open("/proc/self/maps") as maps:
        assert sum(str(home) in line for line in maps) == (0 if is_copied else 2)
    assert ("no room for a copy" in capsys.readouterr().err) == (free_bytes == 10)
