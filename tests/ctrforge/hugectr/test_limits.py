"""What would abort, hang or go wrong in silence on HugeCTR is avoided or refused."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from ctrforge import graph as g
from ctrforge.engines.hugectr.cudf_support import cudf_can_decode
from ctrforge.engines.hugectr.sources import evaluation_shape, reader_workers
from tests.standins import install  # noqa: F401
from tests.support.helpers import GOLDEN, make_dataset, make_schema, random_table, weight_files
from tests.support.launching import as_flags
from trainer import train

# ruff: noqa: F811


@pytest.fixture
def settings(small, tmp_path):
    return {**small, "model_dir": tmp_path / "model", "engine": "hugectr", "gpus": [[0]], "max_iter": 3}


def with_model(settings, model):
    return {**{name: settings[name] for name in settings.keys() - {"hidden", "dim"}}, "model": model}


def test_a_regularizer_trains_without_a_cuda_graph(install, settings):
    def model(x):
        return g.binary_cross_entropy(g.linear(g.flatten(g.embedding(x.sparse, 2)), 1), l2=0.1)

    calls = install()
    train(**with_model(settings, model))
    train(**settings)
    assert [call.get("use_cuda_graph") for call in calls.of("CreateSolver")] == [False, None]


@pytest.mark.parametrize("name", ["deepfm.v2", "modèle"])
def test_any_model_name_can_be_scored_in_little_host_memory(name, install, settings):
    calls = install()
    assert train(**settings, model_name=name)["rows"] == 1111
    assert {call["allocation_rate"] for call in calls.of("VolatileDatabaseParams")} == {8 << 20}


@pytest.mark.parametrize(
    ("options", "is_readable"),
    [
        ({"compression": "snappy", "data_page_version": "1.0"}, True),
        ({"compression": "zstd", "data_page_version": "1.0", "use_dictionary": False}, True),
        ({"compression": "none", "data_page_version": "2.0"}, True),
        ({"compression": "snappy", "data_page_version": "2.0"}, False),
        ({"compression": "lz4", "data_page_version": "1.0"}, False),
        (
            {
                "compression": "none",
                "use_dictionary": False,
                "column_encoding": {"C1": "DELTA_BINARY_PACKED"},
            },
            False,
        ),
        (
            {"compression": "none", "use_dictionary": False, "column_encoding": {"I1": "BYTE_STREAM_SPLIT"}},
            False,
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_parquet_that_cudf_cant_decode_is_rewritten(
    options, is_readable, install, settings, capsys, tmp_path
):
    install()
    folder = shutil.copytree(GOLDEN / "criteo/train", tmp_path / "foreign")
    settings |= {"train_data": folder, "valid_data": folder, "max_iter": 6}
    train(**settings)
    expected = weight_files(settings["model_dir"])
    pq.write_table(pq.read_table(folder / "part_1.parquet"), folder / "part_1.parquet", **options)
    capsys.readouterr()
    train(**settings)
    assert (
        ("copying" not in capsys.readouterr().err)
        == cudf_can_decode(folder / "part_1.parquet")
        == is_readable
    )
    assert weight_files(settings["model_dir"]) == expected


def test_our_own_files_have_version_1_pages(data):
    file = data / "train/part_0.parquet"
    start = pq.read_metadata(file).row_group(0).column(0).data_page_offset
    assert file.read_bytes()[start : start + 2] == b"\x15\x00"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"beta1": 0}, "divides by --beta1"),
        ({"optimizer": "momentum", "momentum": 0}, "divides by --momentum"),
        ({"model": "dlrm", "per_gpu_batch_size": 65_536}, "at most 65,535 rows on each GPU"),
    ],
)
def test_settings_that_would_fail_are_refused(more, message, install, settings, cli):
    calls = install()
    cli("train", *as_flags({**with_model(settings, "deepfm"), **more})).refused(message)
    assert calls == []


def test_a_zero_beta1_trains_with_local_updates(install, settings):
    install()
    assert np.isfinite(train(**settings, beta1=0, update_type="local")["logloss"])


def test_a_sum_over_vectors_warns_of_a_batch_that_overruns(install, settings, capsys):
    def model(x):
        return g.linear(g.flatten(g.reduce_sum(g.embedding(x.sparse, 3), axis=2)), 1)

    install()
    for rows, is_warned in [(100, True), (256, False)]:
        train(**{**with_model(settings, model), "per_gpu_batch_size": rows}, dry_run=True)
        assert ("writes past the end" in capsys.readouterr().err) == is_warned


def test_a_layer_that_nothing_reads_is_left_out(install, settings, own_model):
    (own_model / "manifest.json").unlink()
    content = json.loads((own_model / "deepfm.json").read_text())
    content["layers"].insert(
        -1, {"type": "ReLU", "bottom": content["layers"][-1]["bottom"][0], "top": "forgotten"}
    )
    (own_model / "deepfm.json").write_text(json.dumps(content))
    calls = install()
    train(**{**with_model(settings, None), "model_dir": own_model.with_name("next")}, init_from=own_model)
    assert ["forgotten"] not in [call["top_names"] for call in calls.of("DenseLayer")]
    assert "forgotten" in (own_model.with_name("next") / "deepfm.json").read_text()


@pytest.mark.parametrize(
    ("rows", "most", "workers"),
    [
        ([100] * 8, 4, 4),
        ([100] * 8, 3, 2),
        ([100] * 3, 4, 3),
        ([100, 10], 4, 1),
        ([100] * 42 + [80], 4, 2),
        ([100] * 200 + [1], 4, 4),
    ],
)
def test_reader_workers_get_even_shares(rows, most, workers, tmp_path):
    (tmp_path / "_metadata.json").write_text(
        json.dumps({"file_stats": [{"num_rows": count} for count in rows]})
    )
    assert reader_workers(tmp_path / "_file_list.txt", most) == workers


def test_no_evaluation_batch_is_empty_or_too_large(tmp_path):
    schema = make_schema()
    for rows in range(4, 20):
        data = make_dataset(tmp_path / str(rows), random_table(schema, rows), schema)
        for batch_size in (4, 8, 12):
            batches, size = evaluation_shape(data, batch_size, None, gpus=4)
            assert (0 < size <= batch_size, size % 4) == (True, 0)
            assert rows - 4 * batches < batches * size <= rows


def test_eval_batch_flags_count_rows_over_all_gpus(install, settings):
    calls = install()
    result = train(
        **{**settings, "gpus": [[0, 1, 2, 3]]}, eval_batch_size=64, eval_batches=2, max_eval_batches=3
    )
    (solver,) = calls.of("CreateSolver")
    assert (result["rows"], solver["batchsize_eval"], solver["max_eval_batches"]) == (128, 64, 3)
