import gc
import json
import os
import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from ctrforge.cli import main
from ctrforge.data.generator import generate
from preprocess import preprocess
from tests.support import warm_starts
from tests.support.clicks import FEATURES, click_log
from tests.support.cloud import bucket, offline, service, storage_port  # noqa: F401
from trainer import train

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Only the processes that mpirun starts need the real MPI, and they talk through memory or loopback.
sys.modules["mpi4py.MPI"] = None
os.environ.update(UCX_TLS="self,sm", FI_TCP_IFACE="lo", FI_SOCKETS_IFACE="lo")
# Collections are as rare as in the `ctrforge` command.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--cold-starts", action="store_true", help="start each subprocess as a new Python")


def pytest_configure(config):
    if not config.getoption("--cold-starts"):
        warm_starts.install()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Gives parallel workers the files with the most slow tests first, so that they finish together."""
    if hasattr(config, "workerinput"):
        slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
        items.sort(key=lambda item: -slow[item.path])


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, so no collection needs to scan it


@pytest.fixture(scope="session")
def shared():
    """The folder of real data sets, which can't be redistributed."""
    if not (folder := os.environ.get("CTRFORGE_TEST_DATA")):
        pytest.skip("needs real data sets; set CTRFORGE_TEST_DATA to their folder")
    return Path(folder).resolve(strict=True)


@pytest.fixture(scope="session")
def raw(tmp_path_factory):
    """A folder with a small synthetic train.tsv and valid.tsv."""
    folder = tmp_path_factory.mktemp("raw")
    generate(rows=4000, output=folder / "train.tsv", seed=1)
    generate(rows=1111, output=folder / "valid.tsv", seed=2)
    return folder


@pytest.fixture(scope="session")
def data(raw, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    preprocess(train=raw / "train.tsv", valid=raw / "valid.tsv", output=folder, preset="criteo")
    return folder


@pytest.fixture(scope="session")
def narrow_data(tmp_path_factory):
    """Like `data`, with three features. In a bucket, each further column's files would cost many requests."""
    folder = tmp_path_factory.mktemp("narrow")
    log = click_log(2500)[["click", *FEATURES]]
    preprocess(train=log[:2000], valid=log[2000:], output=folder, label="click")
    return folder


@pytest.fixture
def own_data(data, tmp_path):
    """A copy of `data` to damage."""
    return shutil.copytree(data, tmp_path / "data")


@pytest.fixture(scope="session")
def small(data):
    """Settings for a run of a moment."""
    folders = {"train_data": data / "train", "valid_data": data / "valid"}
    return {**folders, "hidden": [16, 8], "dim": 4, "per_gpu_batch_size": 128, "max_iter": 30, "lr": 0.01}


@pytest.fixture(scope="session")
def model(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    train(**small, model_dir=folder)
    return folder


@pytest.fixture
def own_model(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *fragments, code=2):
        assert (self.code, self.out) == (code, "")
        (message,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        for fragment in fragments:
            assert str(fragment) in message


@pytest.fixture
def cli(capsys):
    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return Outcome(code, *capsys.readouterr())

    return run
