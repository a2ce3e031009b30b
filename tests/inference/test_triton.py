"""The Triton export, in the real server from NVIDIA's PyTriton wheel."""

# ruff: noqa: F811 (the fixtures are imported)
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig

import pytest
import tritonclient.http as triton

from ctrforge.errors import OutputError, SettingsError
from inference import Predictor, export
from tests.inference.test_serve import FIELDS, check_v2, rows_and_scores
from tests.support.helpers import ROOT
from tests.support.scored import shop, two_labels  # noqa: F401
from tests.support.serving import wait_for

ENVIRONMENT = ROOT / ".venv-triton"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def triton_server(repository, work):
    """Starts Triton on loopback, in an environment that has the export's requirements but not ctrforge."""
    version = "{}.{}".format(*sys.version_info)
    packages = ENVIRONMENT / f"lib/python{version}/site-packages"
    shipped = packages / "pytriton/tritonserver"
    shutil.copytree(shipped / "backends", work / "backends")
    shutil.copy(
        shipped / f"python_backend_stubs/{version}/triton_python_backend_stub", work / "backends/python"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        shipped / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={work}/backends",
    ]
    command += [
        "--http-address=127.0.0.1",
        f"--http-port={port}",
        "--allow-grpc=false",
        "--allow-metrics=false",
    ]
    environment = {
        "PATH": f"{ENVIRONMENT}/bin:{os.defpath}",
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{packages}/nvidia_pytriton.libs",
    }
    log = work / "triton.log"
    with (
        open(log, "w") as stream,
        subprocess.Popen(command, env=environment, cwd=work, stdout=stream, stderr=stream) as process,
    ):
        try:
            wait_for(lambda: is_listening(port) or process.poll() is not None, 300)
            assert process.poll() is None, log.read_text()
            yield port
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.skipif(not (ENVIRONMENT / ".installed").exists(), reason="run `make triton` first")
def test_triton_loads_the_export_and_agrees(shop, tmp_path):
    rows, expected = rows_and_scores(shop, tmp_path)
    export(model_dir=shop / "model", output=tmp_path / "written", format="triton")
    with triton_server((tmp_path / "written").rename(tmp_path / "moved"), tmp_path) as port:
        check_v2(port, rows, expected[:, 0])
        with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
            assert [each["name"] for each in client.get_model_metadata("model")["inputs"]] == FIELDS


def test_an_export_replaces_only_an_export(shop, two_labels, tmp_path):
    settings = {"output": tmp_path / "repository", "format": "triton"}
    export(model_dir=shop / "model", **settings, model_name="old")
    export(model_dir=two_labels / "model", **settings)
    assert sorted(os.listdir(tmp_path / "repository")) == ["model", "requirements.txt", "triton.json"]
    assert Predictor(tmp_path / "repository/model/1/model").labels == ("bought", "clicked")
    with pytest.raises(OutputError, match="holds files that are not an export's"):
        export(model_dir=shop / "model", output=tmp_path, format="triton")
    with pytest.raises(SettingsError, match="--model_name can't be '../up'"):
        export(model_dir=shop / "model", **settings, model_name="../up")
