"""Spilling, Dask and many files change nothing in the result."""

import os
import signal
import subprocess
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrforge import DataError, SettingsError
from ctrforge.data.dataset import Dataset
from preprocess import Categorify, FillMedian, Normalize, Workflow, memory, preprocess
from preprocess.execution import encoding, shuffle
from preprocess.readers import lines, partitions
from preprocess.vocabulary import counting, vocabulary
from tests.support.cloud import ENTRYPOINT
from tests.support.derived import every_operator, log
from tests.support.helpers import contents


def result_files(folder):
    return {
        name: content
        for name, content in contents(folder).items()
        if name.endswith((".parquet", "workflow.json"))
    }


def many_values(rows, seed):
    random = np.random.default_rng(seed)
    words = [
        None if rank % 50 == 0 else f"é{rank}" * (1 + rank % 3) for rank in random.zipf(1.1, rows) % 9000
    ]
    tags = [random.integers(3000, size=length) for length in random.integers(4, size=rows)]
    return pa.table(
        {
            "word": words,
            "tags": tags,
            "few": np.arange(rows) % 3,
            "x": random.random(rows),
            "y": np.arange(rows) % 2,
        }
    )


@pytest.mark.parametrize(
    "options", [{}, {"freq_threshold": 2, "num_buckets": 3}, {"max_size": 2000}], ids=str
)
@pytest.mark.slow
def test_counts_and_vocabularies_on_disk_give_the_same_files(options, tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "_BLOCK_ROWS", 500)
    monkeypatch.setattr(vocabulary, "ROWS_PER_CHUNK", 100)
    features = (["word", "tags", "few"] >> Categorify(**options)) + ("x" >> FillMedian() >> Normalize())

    def run(name):
        first = preprocess(
            train=many_values(4000, 0),
            valid=many_values(900, 1),
            workflow=Workflow(features, label="y"),
            output=tmp_path / name,
        )
        second = preprocess(
            train=many_values(3000, 2),
            workflow=first["workflow"],
            extend=True,
            output=tmp_path / name / "next",
        )
        tables = {
            file.relative_to(tmp_path / name): pq.read_table(file)
            for file in (tmp_path / name).rglob("*.parquet")
        }
        return first["columns"], second["columns"], tables

    expected, spills, real = run("memory"), [], counting.ValueCounts.spill
    monkeypatch.setattr(counting.ValueCounts, "spill", lambda self: spills.append(real(self)))
    monkeypatch.setattr(memory.Budget, "of", lambda *_: memory.Budget(2, 30_000, 200 << 20, 12_000))
    assert run("disk") == expected
    assert len(spills) > 10
    assert contents(tmp_path / "disk").keys() == contents(tmp_path / "memory").keys()


def derived_rows(folder, **settings):
    """Every kind of derived feature: the rows of both datasets, and the workflow's fingerprint."""
    preprocess(train=log(1500), valid_fraction=0.2, workflow=every_operator(), output=folder, **settings)
    rows = [pq.read_table(folder / part / "part_0.parquet") for part in ("train", "valid")]
    return rows, Dataset.open(folder / "train").provenance


@pytest.mark.slow
def test_encoders_on_disk_and_in_small_blocks_give_the_same_rows(tmp_path, monkeypatch):
    expected, splits, real = derived_rows(tmp_path / "memory"), [], encoding.partition_table
    monkeypatch.setattr(partitions, "_BLOCK_ROWS", 400)
    monkeypatch.setattr(encoding, "partition_table", lambda *given: splits.append(1) or real(*given))
    monkeypatch.setattr(memory.Budget, "of", lambda *_: memory.Budget(2, 16_000, 200 << 20, 3000))
    assert derived_rows(tmp_path / "disk") == expected
    assert splits


@pytest.mark.slow
def test_two_dask_workers_give_the_local_files(raw, tmp_path, monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr(lines, "CHUNK_BYTES", 100_000)
    settings = {"train": raw / "train.tsv", "valid_fraction": 0.2, "label": "label"}
    settings["names"] = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    preprocess(**settings, output=tmp_path / "local", num_workers=1)
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **quiet) as cluster:
        preprocess(**settings, output=tmp_path / "dask", scheduler=cluster.scheduler_address)
        with cluster.get_client() as client:
            assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        with pytest.raises(DataError, match="line 1, column 'C1'.* is not a number"):
            preprocess(
                **settings, continuous="C1", output=tmp_path / "bad", scheduler=cluster.scheduler_address
            )
        monkeypatch.setattr(partitions, "_BLOCK_ROWS", 400)
        assert derived_rows(tmp_path / "a", scheduler=cluster.scheduler_address) == derived_rows(
            tmp_path / "b"
        )
    assert result_files(tmp_path / "dask") == result_files(tmp_path / "local") != {}


def test_rows_sorted_by_label_give_every_file_the_overall_click_rate(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "BYTES_IN_MEMORY", 40_000)
    for number, (label, rows) in enumerate([(0, 50_000), (0, 25_001), (1, 25_000)]):
        pq.write_table(
            pa.table({"x": np.arange(rows), "y": np.full(rows, label)}), tmp_path / f"{number}.parquet"
        )
    settings = {
        "train": tmp_path / "*.parquet",
        "workflow": Workflow(["x"], label="y"),
        "output": tmp_path / "out",
    }
    preprocess(**settings, output_files=7)
    labels = [pq.read_table(part.path)["y"].to_numpy() for part in Dataset.open(tmp_path / "out/train").parts]
    assert sorted(map(len, labels)) == [14_285] + [14_286] * 6
    assert [part.mean() for part in labels] == pytest.approx([0.25] * 7, abs=0.015)
    with pytest.raises(SettingsError, match="at least 700MiB"):
        preprocess(**settings, memory_limit="0.5GB")


@pytest.mark.slow
def test_a_killed_run_never_looks_complete_and_the_next_clears_it_away(raw, data, tmp_path):
    files = ["--train", *[raw / "train.tsv"] * 200, "--output", tmp_path]
    with subprocess.Popen(
        [ENTRYPOINT, "preprocess", "--preset=criteo", *files], stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("writing"))
        time.sleep(0.3)
        os.kill(process.pid, signal.SIGKILL)
    assert contents(tmp_path)
    with pytest.raises(DataError, match="not a finished dataset"):
        Dataset.open(tmp_path / "train")
    preprocess(train=raw / "train.tsv", valid=raw / "valid.tsv", preset="criteo", output=tmp_path)
    assert contents(tmp_path).keys() == contents(data).keys()
    assert result_files(tmp_path) == result_files(data)
