"""The Norm, Raw and RawAsync readers, and the data that `hugectr.tools.DataGenerator` writes."""

import json
import struct
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from ctrforge.compat import api as hugectr
from ctrforge.compat.readers import norm
from tests.ctrforge.compat.pieces import async_param, finished, norm_bytes, started, write_norm, write_raw
from tests.support.scripts import DISTRIBUTED, save, session

SUM = {"check_type": hugectr.Check_t.Sum}
INPUTS = {"a": [2, 1], "b": [3]}
ROWS = [
    (1, [0.5, -2], [[7, 2**32 - 1], [9], []]),
    (0, [1.5, 3], [[], [8], [1, 2, 3]]),
    (1, [2.5, 4], [[5], [6], [4]]),
]


def model_on(kind, reader=None, inputs=INPUTS, **settings):
    model = started(kind, inputs, reader, **settings)
    for name in inputs:
        model.add(hugectr.SparseEmbedding(DISTRIBUTED, 1, 2, "sum", f"of_{name}", name))
    return finished(model, {f"of_{name}": 2 * len(nnz) for name, nnz in inputs.items()})


def trained_rows(model, steps):
    """The rows of each training batch, in the form of ROWS."""
    batches = []
    while len(batches) < steps and model.train():
        batch = model._runner.latest_batches["Train"]
        batches.append([])
        for row in range(len(batch)):
            bags = [
                bag.tolist()
                for keys in batch.slice(row, row + 1).sparse
                for bag in np.split(keys.values, keys.cell_offsets()[1:-1])
            ]
            batches[-1].append((batch.labels[row, 0], batch.dense[row].tolist(), bags))
    return batches


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("key", ["I", "q"])
def test_norm_rows_run_on_through_the_files_and_get_no_offsets(checksums, key, monkeypatch, capsys):
    monkeypatch.setattr(norm, "_ROWS_PER_BLOCK", 2)
    write_norm(norm_bytes(ROWS, checksums, key), norm_bytes(ROWS[:2], checksums, key))
    reader = {"slot_size_array": [10, 10, 10], **(SUM if checksums else {})}
    first, second, third = ROWS
    expected = [[first, second], [third, first], [second, first]]
    assert trained_rows(model_on("Norm", reader, i64_input_key=key == "q"), 3) == expected
    once = model_on(
        "Norm", reader, i64_input_key=key == "q", repeat_dataset=False, drop_incomplete_batch=False
    )
    assert trained_rows(once, 9) == [*expected[:2], [second]]
    assert "warning" not in capsys.readouterr().err


def test_inference_reads_norm_files(tmp_path):
    write_norm(norm_bytes(ROWS))
    model = model_on("Norm", SUM)
    model.fit(max_iter=2)
    model.eval()
    scorer = session(save(model, tmp_path), 2, 2, hugectr.inference.InferenceModel, i64_input_key=False)
    scores = scorer.predict(1, "data", hugectr.DataReaderType_t.Norm, hugectr.Check_t.Sum)
    np.testing.assert_allclose(scores, model.check_out_tensor("logit", hugectr.Tensor_t.Evaluate), atol=1e-6)
    assert scorer.check_out_tensor("dense").tolist() == [ROWS[0][1], ROWS[1][1]]


GOOD = norm_bytes(ROWS)


@pytest.mark.parametrize(
    ("content", "reader", "message"),
    [
        (b"", SUM, "part0.data is empty"),
        (b"label,price\n1,2\n" * 9, SUM, "does not start with a Norm header"),
        (GOOD[:40], SUM, "does not start with a Norm header"),
        (GOOD, {}, "has checksums. Give the reader check_type=hugectr.Check_t.Sum"),
        (norm_bytes(ROWS, False), SUM, "has no checksums"),
        (GOOD[:-3], SUM, "damaged at row 3 of 3"),
        (GOOD + GOOD, SUM, "damaged after row 3 of 3"),
        (GOOD[:75] + b"\x01" + GOOD[76:], SUM, "damaged at row 1 of 3"),
        (norm_bytes(ROWS, False)[:76] + b"\xff" * 99, {}, "damaged at row 1 of 3"),
        (norm_bytes(ROWS, key="q"), SUM, "keys don't have 32 bits. Check i64_input_key"),
        (norm_bytes([(1, [1], [[1]])]), SUM, "takes 1 labels, 2 dense values and 3 slots, but"),
        (norm_bytes([ROWS[0], (1, [np.nan, 0], ROWS[0][2])]), SUM, "row 2: a label or dense value is not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_norm_file_is_named_with_its_fault(content, reader, message):
    write_norm(content)
    with pytest.raises(RuntimeError, match=message):
        model_on("Norm", reader).train()


def test_a_norm_list_may_have_extra_lines_but_not_too_few():
    write_norm(GOOD)
    Path("data").write_text("1\r\npart0.data\r\npart0.data\r\n")
    assert len(trained_rows(model_on("Norm", SUM, batchsize=1, repeat_dataset=False), 9)) == 3
    for text, message in [("2\npart0.data\n", "announces 2 files but lists 1"), ("1\ngone", "gone can't be")]:
        Path("data").write_text(text)
        with pytest.raises(RuntimeError, match=message):
            model_on("Norm", SUM).train()


@pytest.mark.parametrize(
    ("kind", "reader", "layout", "i64"),
    [
        ("Raw", {}, "3i3I", False),
        ("Raw", {"float_label_dense": True}, "3f3i", True),
        ("RawAsync", async_param(multi_hot_reader=False), "3i3I", False),
        ("RawAsync", async_param(), "i2f6q", True),
        ("RawAsync", async_param(is_dense_float=False), "3i6I", False),
    ],
)
def test_raw_rows_have_the_layout_that_the_reader_is_told(kind, reader, layout, i64):
    keys = [11, 12, 13, 14, 15, 2**40 if "q" in layout else 16][: int(layout[-2])]
    write_raw(layout, [(1, 0, 3, *keys), (0, 7, 1, *keys)])
    (batch,) = trained_rows(model_on(kind, {**reader, "slot_size_array": [20] * 3}, i64_input_key=i64), 1)
    labels, dense, bags = zip(*batch, strict=True)
    values = np.array([[0, 3], [7, 1]])
    np.testing.assert_allclose(dense, values if "f" in layout else np.log(values + 1), rtol=1e-6)
    assert labels == (1, 0)
    assert list(bags) == [[[11], [12], [13]] if len(keys) == 3 else [[11, 12], [13], keys[3:]]] * 2


def test_raw_batches_end_with_the_file_and_shuffling_keeps_them_whole(capsys):
    write_raw("3i3I", [(0, 0, 0, row, 0, 0) for row in range(13)])

    def order(kind, reader, steps, **solver):
        batches = trained_rows(model_on(kind, reader, **solver), steps)
        return [[bags[0][0] for _, _, bags in batch] for batch in batches]

    assert order("Raw", {"num_samples": 5}, 3) == [[0, 1], [2, 3], [0, 1]]
    assert order("Raw", {"num_samples": 3}, 3, drop_incomplete_batch=False) == [[0, 1], [2], [0, 1]]
    shuffled = order("RawAsync", async_param(True, multi_hot_reader=False), 6)
    assert shuffled != sorted(shuffled) == np.arange(12).reshape(6, 2).tolist()
    assert "warning" not in capsys.readouterr().err

    assert order("Raw", {"num_samples": 99}, 2, batchsize=20) == [list(range(13))] * 2
    warnings = capsys.readouterr().err
    assert "has 13 rows, but the reader is told of 99" in warnings
    assert "don't fill a batch of 20" in warnings


def test_a_bad_raw_file_is_named_with_its_fault():
    write_raw("3i3I", [(0, 1, 1, 1, 1, 1), (0, -2, 1, 1, 1, 1)])
    with pytest.raises(RuntimeError, match=r"row 2: .* can't be negative"):
        model_on("Raw").train()
    with pytest.raises(RuntimeError, match=r"48 bytes, which is no whole number of rows.* takes 36 bytes"):
        model_on("RawAsync", async_param()).train()
    with pytest.raises(RuntimeError, match="needs async_param"):
        model_on("RawAsync")


def generate(kind, sizes=(5, 1000), **more):
    settings = {"num_files": 2, "eval_num_files": 1, "num_samples_per_file": 50, "nnz_array": [1, 3]}
    params = hugectr.tools.DataGeneratorParams(
        getattr(hugectr.DataReaderType_t, kind), 1, 2, 2, False, "out/train.txt", "out/val.txt", list(sizes)
    )
    vars(params).update({**settings, "num_samples": 4, "eval_num_samples": 3, **more})
    hugectr.tools.DataGenerator(params).generate()


def test_generated_parquet_has_hugectrs_layout_and_trains():
    generate("Parquet")
    assert Path("out/train.txt").read_text() == "2\nout/train/gen_0.parquet\nout/train/gen_1.parquet\n"
    metadata = json.loads(Path("out/val/_metadata.json").read_text())
    assert metadata["file_stats"] == [{"file_name": "out/val/gen_0.parquet", "num_rows": 50}]
    assert metadata["cats"] == [{"col_name": "C3", "index": 3}, {"col_name": "C4", "index": 4}]
    columns = pq.read_table("out/val/gen_0.parquet").to_pydict()
    assert list(columns) == ["label0", "C1", "C2", "C3", "C4"]
    assert set(columns["C3"]) <= set(range(5))
    assert set(map(len, columns["C4"])) == {1, 2, 3}
    model = model_on("Parquet", {"slot_size_array": [5, 1000]}, {"a": [1, 3]}, source="out/train.txt")
    assert len(trained_rows(model, 2)) == 2


def test_generated_norm_has_checksums_and_offsets_and_an_existing_list_is_kept():
    generate("Norm")
    content = Path("out/train/gen_1.data").read_bytes()
    assert struct.unpack("<i8qB", content[:69]) == (64, 1, 50, 1, 2, 2, 0, 0, 0, 56)
    rows = list(struct.iter_unpack("<i3fiIi3IB", content[69:]))
    assert len(rows) == 50
    for length, _, _, _, one, first, three, *others, _ in rows:
        assert (length, one, three) == (36, 1, 3)
        assert first < 5 <= min(others) <= max(others) < 1005
    assert content[-1] == sum(content[-37:-1]) % 256
    generate("Norm")
    assert Path("out/train/gen_1.data").read_bytes() == content


@pytest.mark.parametrize(
    ("settings", "layout"), [({}, "<7I"), ({"float_label_dense": True, "i64_input_key": True}, "<3f4q")]
)
def test_generated_raw_rows_alternate_their_label(settings, layout):
    generate("Raw", **settings)
    rows = struct.iter_unpack(layout, Path("out/val.txt").read_bytes())
    assert [row[:3] for row in rows] == [(0, 0, 1), (1, 0, 1), (0, 0, 1)]


@pytest.mark.parametrize(
    ("settings", "alpha"),
    [
        ({}, 1.2),
        ({"power_law_type": hugectr.PowerLaw_t.Long}, 0.9),
        ({"dist_type": hugectr.Distribution_t.Uniform}, 0),
    ],
)
def test_generated_keys_follow_their_distribution(settings, alpha):
    generate("Raw", num_samples=40_000, **settings)
    keys = np.fromfile("out/train.txt", "<u4").reshape(-1, 7)[:, 4:]
    # A rank x from 1 to 1000 has a density in proportion to x ** -alpha. Key k has the ranks near k + 1.
    for key in (0, 9, 299):
        expected = ((key + 1.5) ** (1 - alpha) - 1) / (1000 ** (1 - alpha) - 1)
        assert (keys <= key).mean() == pytest.approx(expected, abs=0.01)  # seven standard errors


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": 1.0}, "must not be 1"),
        ({"sizes": [5]}, "slot_size_array has 1 entries, but num_slot is 2"),
        ({"sizes": [5, 0]}, "at least 1, not 0"),
        ({"sizes": [5, 2**33]}, "don't fit 32 bits"),
    ],
)
def test_the_generator_refuses_bad_parameters_before_writing(settings, message):
    with pytest.raises(RuntimeError, match=message):
        generate("Norm", **settings)
    assert not Path("out").exists()
