"""The programs that compile an image's kernels keep up with the kernels and the models."""

import re
import runpy

import pytest

from ctrforge import models
from tests.support.helpers import ROOT


def test_every_kernel_is_found(tmp_path):
    precompile = runpy.run_path(str(ROOT / "docker/precompile.py"))
    declared = {
        ".".join([*file.relative_to(ROOT).with_suffix("").parts, name])
        for package in ("ctrforge", "inference", "preprocess", "trainer", "vertex")
        for file in (ROOT / package).rglob("*.py")
        for name in re.findall(r"@(?:serial|parallel|Native|numba\S*)\s+def (\w+)", file.read_text())
    }
    assert len(declared) > 40
    assert declared <= precompile["kernels"](tmp_path).keys()


@pytest.mark.slow
def test_the_workload_has_data_for_every_model(tmp_path):
    workload = runpy.run_path(str(ROOT / "docker/workload.py"))
    log = workload["click_log"]()
    datasets = workload["make_datasets"](tmp_path, log)
    fits = {model: workload["first_fit"](model, datasets) for model in models.__all__}
    assert (fits["din"][0].name, fits["neumf"][0].name) == ("sequences", "ranking")
    data, declared = fits["deepfm"]
    workload["save_untrained"](declared, data, tmp_path / "model")
    workload["score"](tmp_path / "model", log.slice(0, 3).to_pylist())
