"""Several ranks compute what one process does. Each class keeps one set of processes for all its tests."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from ctrforge import graph as g
from ctrforge import models
from ctrforge.data import reader
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.interface import Resume, TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.optimizer import Optimizer, Schedule
from ctrforge.store.bare_model import BareModel
from ctrforge.store.weights import Weights
from tests.support.fitting import FILES, REGULARIZED, fit, in_files
from tests.support.graphs import CASES, declared_case, with_history
from tests.support.helpers import make_dataset, make_schema, random_table, weight_files
from tests.support.launching import assert_same_weights

pytestmark = pytest.mark.slow

SCHEMA = make_schema((7, 50, 3), lists=(1,))


def sharded(x, by, width=6):
    vectors = g.embedding(x.sparse, 3, shard_by=by, combiner="mean")
    return g.mlp(g.concat(g.flatten(vectors), x.dense), [width, width, 1], dropout=0.2)


def one_process():
    return choose_engine(EngineSettings(engine="embedded", device="cpu"))


@pytest.fixture
def training(tmp_path):
    data = in_files(tmp_path, SCHEMA, 100, 7, 0)
    return TrainConfig(data, data, 24, schedule=Schedule(0.01))


class SeveralRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def ranks(cls):
        gpus = [list(range(cls.size))]
        with choose_engine(
            EngineSettings(engine="embedded", device="cpu", gpus=gpus, kernels=cls.kernels)
        ) as engine:
            yield engine

    @pytest.mark.parametrize("kind", ["adam", "momentum"])
    @pytest.mark.parametrize("by", ["slot", "key"])
    def test_it_gives_the_weights_of_one_process(self, by, kind, ranks, training, tmp_path):
        declared, training = declare(sharded, SCHEMA, by=by), replace(training, optimizer=Optimizer(kind))
        losses, metrics, weights, _ = fit(ranks, declared, training, tmp_path / "ranks")
        expected = fit(one_process(), declared, training, tmp_path / "one_process")
        assert losses == pytest.approx(expected[0], abs=1e-5)
        assert metrics == pytest.approx(expected[1], abs=1e-6)
        assert metrics["rows"] == 107
        assert_same_weights(weights, expected[2])
        rows = weights.tables[0]
        owners = (rows.slots if by == "slot" else rows.keys) % self.size
        assert (np.diff(owners) >= 0).all()

    @pytest.mark.parametrize("by", ["slot", "key"])
    def test_checkpoints_and_models_move_between_counts_of_ranks(self, by, ranks, training, tmp_path):
        declared = declare(sharded, SCHEMA, by=by)
        expected = fit(one_process(), declared, training, tmp_path / "unbroken", 9)[2]
        resume = None
        for step, engine in [(3, ranks), (6, one_process()), (9, ranks)]:
            weights = fit(engine, declared, replace(training, resume=resume), tmp_path / str(step), 3)[2]
            resume = Resume(step, tmp_path / str(step), FILES)
        assert_same_weights(weights, expected)
        continued = replace(training, initial=expected)
        assert_same_weights(
            *(fit(e, declared, continued, tmp_path / e.device, 2)[2] for e in (ranks, one_process()))
        )

    def test_a_regularized_run_resumes_to_the_weights_of_one_process(self, ranks, training, tmp_path):
        declared = declare(sharded, SCHEMA, by="key")
        training = replace(
            training, optimizer=Optimizer(**REGULARIZED), embedding_lr=0.02, embedding_init=0.3
        )
        expected = fit(one_process(), declared, training, tmp_path / "unbroken", 6)
        fit(ranks, declared, training, tmp_path / "first", 3)
        resumed = replace(training, resume=Resume(3, tmp_path / "first", FILES))
        _, metrics, weights, _ = fit(ranks, declared, resumed, tmp_path / "second", 3)
        assert metrics == pytest.approx(expected[1], abs=1e-6)
        assert_same_weights(weights, expected[2])

    def test_checkpoints_change_nothing_even_if_their_writing_fails(self, ranks, training, tmp_path):
        declared = declare(sharded, SCHEMA, by="slot")
        expected = fit(ranks, declared, training, tmp_path / "undisturbed", 5)[2]
        blocked = [f"{FILES.table(0)}/key", FILES.dense, "state/table0_rows", "state/table0_sums"]
        with contextlib.closing(ranks.start(declared.graph, declared.schema, training)) as learner:
            learner.save_checkpoint(tmp_path, FILES)  # before the first step
            for number, name in enumerate(blocked):
                learner.train(1)
                (tmp_path / str(number) / name).mkdir(parents=True)
                with pytest.raises(IsADirectoryError):
                    learner.save_checkpoint(tmp_path / str(number), FILES)
            learner.train(1)
            learner.save(tmp_path, FILES)
        assert_same_weights(Weights.read(tmp_path.joinpath, FILES, declared.graph), expected, 0)


class TestTwoRanksOnTheReferencePath(SeveralRanks):
    size, kernels = 2, "reference"

    def test_a_resumed_run_has_the_same_files(self, ranks, training, tmp_path):
        declared = declare(sharded, SCHEMA, by="key")
        unbroken = fit(ranks, declared, training, tmp_path / "unbroken", 9)[3]
        fit(ranks, declared, training, tmp_path / "first", 4)
        resumed = replace(training, resume=Resume(4, tmp_path / "first", FILES))
        statistics = fit(ranks, declared, resumed, tmp_path / "second", 5)[3]
        assert weight_files(tmp_path / "second") == weight_files(tmp_path / "unbroken")
        assert statistics["communication_bytes"] == unbroken["communication_bytes"]

    @pytest.mark.parametrize("compression", ["none", "fp16", "powersgd"])
    def test_compression_sends_less_and_still_learns(self, compression, ranks, training, tmp_path):
        if compression == "powersgd" and torch.cuda.is_available():
            pytest.skip("PyTorch's PowerSGD fails on a CPU beside a GPU")
        declared = declare(lambda x: g.mlp(x.dense, [64, 64, 1]), SCHEMA)
        chosen = replace(training, compression=compression, compression_rank=2)
        losses, _, weights, statistics = fit(ranks, declared, chosen, tmp_path / "ranks", 110)
        expected = fit(one_process(), declared, training, tmp_path / "one_process", 110)
        count = len(weights.dense)
        # After ten steps, PowerSGD sends the 64 x 64 matrix as two of 64 x 2.
        sent = {"none": 440 * count, "fp16": 220 * count, "powersgd": 440 * count - 400 * (4096 - 256)}[
            compression
        ]
        assert statistics["communication_bytes"] == sent
        assert statistics["compression_ratio"] == pytest.approx(440 * count / sent)
        assert statistics["communication_seconds"] > 0
        assert np.mean(losses[-18:]) == pytest.approx(np.mean(expected[0][-18:]), rel=0.05)
        assert np.allclose(weights.dense, expected[2].dense, atol=1e-4) == (compression == "none")

    def test_an_overflow_is_skipped_on_every_rank(self, ranks, training, tmp_path):
        declared, half = (
            declare(sharded, SCHEMA, by="slot"),
            replace(training, precision="fp16", loss_scale=2.0**30),
        )
        *_, weights, statistics = fit(ranks, declared, half, tmp_path / "ranks")
        assert statistics["overflowed_steps"] == 12
        assert_same_weights(
            weights,
            fit(one_process(), declared, replace(training, schedule=Schedule(0)), tmp_path / "still")[2],
            0,
        )


class TestTwoRanksOnTriton:
    """gloo stands for NCCL. test_on_gpus.py has the other tests of this path."""

    def test_it_gives_the_weights_of_one_process(self, training, tmp_path):
        pytest.importorskip("triton")
        settings = EngineSettings(engine="embedded", device="cpu", gpus=[[0, 1]], kernels="triton")
        training = replace(training, eval_batch_size=200)
        with choose_engine(settings) as ranks:
            for by in ("slot", "key"):
                declared = declare(
                    lambda x, by=by: g.reduce_sum(g.flatten(g.embedding(x.sparse, 2, shard_by=by))), SCHEMA
                )
                ours = fit(ranks, declared, training, tmp_path / by, 2)
                expected = fit(one_process(), declared, training, tmp_path / f"one_{by}", 2)
                assert ours[1] == pytest.approx(expected[1], abs=1e-6)
                assert_same_weights(ours[2], expected[2])


class TestFourRanksOnTheTunedPath(SeveralRanks):
    size, kernels = 4, "auto"

    @pytest.mark.parametrize(
        "name", ["deepfm", "dlrm, no sparse", "two tables", "weightless", "two labels", "din", "two towers"]
    )
    def test_other_graphs_and_tiny_batches(self, name, ranks, tmp_path):
        declared, schema = declared_case(name, 0.25)
        data = in_files(tmp_path, schema, 3, 0, 60)
        training = TrainConfig(data, data, 4, Optimizer("sgd"), Schedule(0.05), max_eval_batches=9)
        ours, theirs = (
            fit(engine, declared, training, tmp_path / engine.device, 20) for engine in (ranks, one_process())
        )
        assert_same_weights(ours[2], theirs[2])
        assert ours[1] == pytest.approx(theirs[1], abs=1e-6)
        assert ours[1]["rows"] == 36

    @pytest.mark.parametrize("name", ["bst", "two towers", "mmoe", "esmm"])
    def test_histories_and_missing_labels_resume_exactly(self, name, ranks, tmp_path):
        if name in CASES:
            declared, schema = declared_case(name, 0.25)
            data = in_files(tmp_path, schema, 60)
        else:
            schema = replace(with_history(), labels=("click", "buy"), known_after={"buy": "click"})
            declared = declare(getattr(models, name), schema, dim=3, hidden=(5,))
            table = random_table(schema, 60)
            bought = np.where(table["click"].to_numpy(), table["buy"], np.nan)
            data = make_dataset(
                tmp_path / "data", table.drop_columns("buy").append_column("buy", [bought]), schema
            )
        training = TrainConfig(data, data, 12, Optimizer("momentum"), Schedule(0.05))
        _, metrics, weights, _ = fit(ranks, declared, training, tmp_path / "unbroken", 7)
        fit(ranks, declared, training, tmp_path / "first", 3)
        resumed = replace(training, resume=Resume(3, tmp_path / "first", FILES))
        fit(ranks, declared, resumed, tmp_path / "second", 4)
        assert weight_files(tmp_path / "second") == weight_files(tmp_path / "unbroken")
        expected = fit(one_process(), declared, training, tmp_path / "one_process", 7)
        assert metrics == pytest.approx(expected[1], abs=1e-6)
        assert ("labelled_rows/buy" in metrics) == (name not in CASES)
        assert_same_weights(weights, expected[2])

    def test_each_rank_decodes_its_share_and_scores_keep_their_order(self, ranks, tmp_path, monkeypatch):
        schema = make_schema((7, 50, 3))
        data = in_files(tmp_path, schema, *[reader.WINDOW_ROWS] * 4, 5, 0, 1000)
        declared, decoded = declare(sharded, schema, by="key"), []
        training = TrainConfig(
            data, data, 65_536, Optimizer("sgd"), Schedule(0.1), max_eval_batches=1, shuffle=False
        )
        expected = fit(one_process(), declared, training, tmp_path / "one_process", 9)[2]
        model = BareModel(tmp_path / "one_process", data)
        scores = np.concatenate([scores for _, scores in one_process().load(model).score(data, 50_000)])

        real = reader.Reader._decode
        monkeypatch.setattr(reader.Reader, "_decode", lambda *a: decoded.append(a[1].path.name) or real(*a))
        together = np.concatenate([scores for _, scores in ranks.load(model).score(data, 50_000)])
        np.testing.assert_allclose(together, scores, atol=1e-6)
        assert decoded == ["0.parquet", "4.parquet"]

        del decoded[:]
        with contextlib.closing(ranks.start(declared.graph, declared.schema, training)) as learner:
            learner.train(6)
            assert decoded[0] == "0.parquet"
            assert not {"1.parquet", "2.parquet"} & set(decoded)
            learner.train(3)
            learner.save(tmp_path / "one_process", FILES)
        assert_same_weights(
            Weights.read((tmp_path / "one_process").joinpath, FILES, declared.graph), expected
        )
