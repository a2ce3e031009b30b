"""The engine on one stand-in GPU and on four: its results, its budgets, its self-check and its fallbacks."""

import contextlib
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from ctrforge import graph as g
from ctrforge import models
from ctrforge.engines.interface import Resume, TrainConfig
from ctrforge.errors import EngineError, SettingsError
from ctrforge.graph.declare import declare
from ctrforge.optimizer import Optimizer, Schedule
from tests.support.fitting import FILES, REGULARIZED, fit, in_files
from tests.support.graphs import CASES, declared_case, with_history
from tests.support.helpers import make_dataset, make_schema, random_table, weight_files
from tests.support.launching import assert_same_weights

pytest.importorskip("triton")
from ctrforge.engines.embedded.cuda import recording
from tests.support.gpus import engine_on, standin_gpus, unchecked

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in replaces an absent GPU"),
]
SCHEMA = make_schema((7, 50, 3), lists=(1,))
PASSED, FELL_BACK, UNRECORDED = "and is used", "uses the slower reference path", "launched one by one"
# These cases of the CPU's tests hold no pattern that the others lack.
ALIKE = {
    "dcnv2",
    "deepfm",
    "deepfm, no dense",
    "deepfm, one column of width one",
    "din",
    "dlrm, no sparse",
    "dlrm, one column",
    "experts, one loss",
    "logistic, no dense",
    "neumf",
    "wdl",
    "wdl, own wide columns",
}


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    with standin_gpus(tmp_path_factory.mktemp("gpus")) as machine:
        yield machine


@pytest.fixture(autouse=True)
def machine(gpus):
    """The stand-in, which must have seen no breach of its rules when the test ends."""
    gpus.faults.clear()
    yield gpus
    assert gpus.faults == []


def training_on(schema, folder, **choices):
    data = in_files(folder, schema, 50, 0, 11)
    choices = {"optimizer": Optimizer("nesterov"), "max_eval_batches": 1, **choices}
    return TrainConfig(data, data, 12, schedule=Schedule(0.02, 3), **choices)


def tiny(x, by="slot"):
    return g.reduce_sum(g.flatten(g.embedding(x.sparse, 2, shard_by=by, combiner="mean")))


def assert_like_the_cpu(engine, declared, training, folder, steps):
    """Returns the run's statistics."""
    ours = fit(engine, declared, training, folder / "gpu", steps)
    theirs = fit(engine_on((), "reference"), declared, training, folder / "cpu", steps)
    assert ours[0] == pytest.approx(theirs[0], abs=1e-5)
    assert ours[1] == pytest.approx(theirs[1], abs=1e-5)
    assert_same_weights(ours[2], theirs[2])
    return ours[3]


def counts_of_a_deepfm_step(engine, machine, folder):
    """Returns what the stand-in counts in a call of one step, and what each further step adds to that."""
    declared = declare(models.deepfm, make_schema((5,) * 26, dense=13), hidden=(9, 9, 9))
    training = training_on(declared.schema, folder, optimizer=Optimizer("adam"))
    with (
        machine.planting("skip all"),
        contextlib.closing(engine.start(declared.graph, declared.schema, training)) as learner,
    ):
        learner.train(3)
        counts = []
        for steps in (1, 2):
            machine.counts.clear()
            learner.train(steps)
            counts.append(machine.counts.copy())
    print(f"a step has {dict(counts[1] - counts[0])}")
    return counts[0], counts[1] - counts[0]


class TestOneGpu:
    @pytest.mark.parametrize("name", [name for name in CASES if name not in ALIKE])
    def test_a_replayed_step_gives_the_results_of_the_cpu(self, name, machine, tmp_path, monkeypatch):
        monkeypatch.setattr(recording, "WARM_UP_STEPS", 1)
        declared, schema = declared_case(name, 0.25)
        machine.counts.clear()
        assert_like_the_cpu(engine_on([1], "triton"), declared, training_on(schema, tmp_path), tmp_path, 2)
        assert machine.counts["replays"] == 1

    def test_replays_follow_the_rates_the_masks_and_the_missing_labels(self, tmp_path, monkeypatch):
        monkeypatch.setattr(
            "ctrforge.engines.embedded.cuda.embedder._FIRST_STEPS_RESERVED", 5
        )  # records twice

        def model(x):
            hidden = g.mlp(g.flatten(g.embedding(x.sparse, 2)), [3, 2], dropout=0.3)
            first, second = g.split(hidden, [1, 1])
            loss = g.binary_cross_entropy(first, "a")
            return [
                replace(loss, layer=replace(loss.layer, loss_weight=0.5)),
                g.binary_cross_entropy(second, "b"),
            ]

        schema = replace(make_schema(lists=(1,), labels=("a", "b")), allows_missing_labels=True)
        table = random_table(schema, 60)
        table = table.drop_columns("b").append_column("b", pa.array([None, 1.0, 0.0] * 20, pa.float32()))
        data, declared = make_dataset(tmp_path / "data", table, schema), declare(model, schema)
        training = TrainConfig(data, data, 12, Optimizer(**REGULARIZED), Schedule(0.02, 9), accumulation=2)
        assert_like_the_cpu(
            engine_on([0], "triton"), declared, replace(training, eval_batch_size=60), tmp_path, 6
        )

    def test_the_reference_path_keeps_the_rules(self, tmp_path):
        declared, schema = declared_case("deepfm, multi-hot", 0.25)
        assert_like_the_cpu(engine_on([0], "reference"), declared, training_on(schema, tmp_path), tmp_path, 3)

    def test_a_deepfm_step_keeps_its_budget(self, machine, tmp_path):
        call, step = counts_of_a_deepfm_step(engine_on([0], "triton"), machine, tmp_path)
        assert 30 < step["kernels"] <= 45
        assert (step["launches"], step["replays"], step["waits"], call["waits"]) == (4, 1, 0, 1)

    def test_the_check_makes_up_rows_for_sequences_and_their_lengths(self, tmp_path, capsys):
        declared, schema = declared_case("din", 0.25)
        engine_on([0]).start(declared.graph, declared.schema, training_on(schema, tmp_path)).close()
        assert PASSED in capsys.readouterr().err

    def test_the_check_leaves_no_trace(self, tmp_path, capsys):
        declared, training = declare(tiny, SCHEMA), training_on(SCHEMA, tmp_path, precision="fp16")
        random_states = np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        checked = fit(engine_on([0]), declared, training, tmp_path / "checked", 3)
        assert PASSED in capsys.readouterr().err
        unchecked = fit(engine_on([0], "triton"), declared, training, tmp_path / "unchecked", 3)
        assert PASSED not in capsys.readouterr().err
        assert checked[:2] == unchecked[:2]
        assert checked[3]["loss_scale"] == unchecked[3]["loss_scale"]
        assert weight_files(tmp_path / "checked") == weight_files(tmp_path / "unchecked")
        assert (np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == random_states

    @pytest.mark.parametrize(
        ("fault", "cause", "outcome"),
        [
            ("compile", "PTXAS error", FELL_BACK),
            ("skip merge_gradients", "the rows of sparse_embedding1 are", FELL_BACK),
            ("capture", "could not be recorded", UNRECORDED),
            ("replay", "failed its check as a CUDA graph", UNRECORDED),
        ],
    )
    def test_a_fault_gives_one_warning_and_the_right_results(
        self, fault, cause, outcome, machine, tmp_path, capsys
    ):
        with machine.planting(fault):
            assert_like_the_cpu(
                engine_on([0]), declare(tiny, SCHEMA), training_on(SCHEMA, tmp_path), tmp_path, 3
            )
        (warning,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
        assert cause in warning
        assert outcome in warning

    def test_a_fault_that_ruins_the_gpu_ends_the_job_with_the_remedy(self, machine, tmp_path):
        declared = declare(tiny, SCHEMA)
        with machine.planting("illegal address"), pytest.raises(EngineError, match="--kernels reference"):
            engine_on([0]).start(declared.graph, declared.schema, training_on(SCHEMA, tmp_path))
        machine.faults.clear()  # such a GPU can't be waited for before its tensors are freed

    def test_a_table_that_cant_be_reserved_grows_on_the_reference_path(self, tmp_path, capsys):
        schema = make_schema((10**12, 3))
        assert_like_the_cpu(engine_on([0]), declare(tiny, schema), training_on(schema, tmp_path), tmp_path, 2)
        assert "for the tables, and the GPU has" in capsys.readouterr().err

    def test_keys_beyond_the_slot_sizes_are_kept_on_the_reference_path(self, tmp_path, capsys):
        declared, training = declare(tiny, SCHEMA), training_on(SCHEMA, tmp_path)
        initial = fit(engine_on((), "reference"), declared, training, tmp_path / "first", 1)[2]
        initial.tables[0].keys[0] = 999
        training = replace(training, initial=initial)
        assert_like_the_cpu(engine_on([0]), declared, training, tmp_path, 1)
        assert "keys beyond the slot sizes" in capsys.readouterr().err
        with pytest.raises(SettingsError, match="beyond the slot sizes. Leave --kernels out"):
            engine_on([0], "triton").start(declared.graph, declared.schema, training)

    @pytest.mark.parametrize("fault", ["none", "skip activate"])
    def test_scoring_takes_the_triton_path_if_it_passes(self, fault, machine, tmp_path, capsys):
        declared, schema = declared_case("wdl", 0)
        training, cpu = training_on(schema, tmp_path), engine_on((), "reference")
        model = declared.graph, declared.schema, fit(cpu, declared, training, tmp_path / "model", 1)[2]
        with machine.planting(fault):
            scorer = engine_on([0], purpose="score").scorer(*model)
            machine.compiled.clear()
            ((_, scores),) = scorer.score(training.valid, 100)
        ((_, expected),) = cpu.scorer(*model).score(training.valid, 100)
        np.testing.assert_allclose(scores, expected, atol=1e-6)
        assert bool(machine.compiled) == (FELL_BACK not in capsys.readouterr().err) == (fault == "none")


class TestFourGpus:
    """One set of processes serves all these tests."""

    @pytest.fixture(scope="class")
    @classmethod
    def ranks(cls, gpus):
        with engine_on(range(4)) as engine:
            yield engine

    def test_recorded_steps_resume_to_and_from_one_cpu(self, ranks, machine, tmp_path, capsys):
        def model(x):
            by_key = tiny(x.select("c1", "c2"), "key")
            return by_key + g.linear(
                g.flatten(g.embedding(x.select("c0", "c2", "c3", "c4", "c5").sparse, 3)), 1
            )

        schema = make_schema((7, 50, 3, 1, 9, 4), lists=(1,))
        declared = declare(model, schema)
        training = training_on(schema, tmp_path, optimizer=Optimizer(**REGULARIZED), max_eval_batches=None)
        training = replace(training, eval_batch_size=256)
        cpu, resume = engine_on((), "reference"), None
        expected = fit(cpu, declared, training, tmp_path / "unbroken", 6)
        machine.counts.clear()
        for step, engine, steps in [(1, cpu, 1), (5, ranks, 4), (6, cpu, 1)]:
            last = fit(engine, declared, replace(training, resume=resume), tmp_path / str(step), steps)
            resume = Resume(step, tmp_path / str(step), FILES)
            if engine is ranks:
                assert last[1] == pytest.approx(
                    fit(cpu, declared, training, tmp_path / "five", 5)[1], abs=1e-5
                )
                statistics = last[3]
        assert_same_weights(last[2], expected[2])
        assert (PASSED in capsys.readouterr().err, machine.counts["replays"]) == (True, 2 + 2)
        # In each of 4 steps, rank 0 has 3 rows. It sends its keys to 3 ranks, and to each the vectors and
        # gradients of one batch: those of 2 slots of the table by slot, and of all slots of the other.
        keys = 3 * 4 * (3 * 5 + (3 * 2 + 1 + 3 * 5))
        vectors = 2 * 3 * 4 * (3 * 2 * 3 + 3 * 2 * 2)
        assert statistics["communication_bytes"] == 4 * (keys + vectors + 4 * 16)
        assert statistics["communication_seconds"] == pytest.approx(0.001 * (4 * 7 + 1))

    def test_a_shared_table_of_sequences_gives_the_results_of_the_cpu(self, ranks, tmp_path):
        def model(x):
            table = g.Table(2)
            past = g.embedding(x.select("history").sparse, table, combiner=None)
            return g.linear(
                g.concat(g.flatten(past), g.flatten(g.embedding(x.select("item").sparse, table))), 1
            )

        schema = with_history()
        with unchecked(ranks):
            assert_like_the_cpu(ranks, declare(model, schema), training_on(schema, tmp_path), tmp_path, 3)

    @pytest.mark.parametrize(
        ("fault", "gpu", "cause", "outcome"),
        [
            ("compile", 2, "on rank 2, RuntimeError: PTXAS", FELL_BACK),
            ("capture", 3, "on rank 3, RuntimeError: CUDA error", UNRECORDED),
            ("hang", 0, "as a CUDA graph", UNRECORDED),
        ],
    )
    def test_all_ranks_fall_back_when_one_fails(
        self, fault, gpu, cause, outcome, ranks, machine, tmp_path, capsys
    ):
        with machine.planting(fault, gpu):
            assert_like_the_cpu(ranks, declare(tiny, SCHEMA), training_on(SCHEMA, tmp_path), tmp_path, 3)
        (warning,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
        assert cause in warning
        assert outcome in warning

    @pytest.mark.filterwarnings("ignore:CUDA is not available")
    def test_no_rank_replays_a_step_that_the_leader_profiles(self, ranks, machine, tmp_path):
        declared, training = declare(tiny, SCHEMA), training_on(SCHEMA, tmp_path)
        with (
            unchecked(ranks),
            machine.planting("skip all"),
            contextlib.closing(ranks.start(declared.graph, declared.schema, training)) as learner,
        ):
            learner.train(2)
            machine.counts.clear()
            learner.start_profile()
            learner.train(1)
            learner.stop_profile(tmp_path / "trace.json")
            assert machine.counts["replays"] == 0
            learner.train(1)
            assert machine.counts["replays"] == 1

    def test_a_deepfm_step_keeps_its_budget(self, ranks, machine, tmp_path):
        with unchecked(ranks):
            call, step = counts_of_a_deepfm_step(ranks, machine, tmp_path)
        assert 30 < step["kernels"] <= 60
        assert (step["launches"], step["replays"], step["waits"], step["gloo calls"]) == (4, 1, 0, 0)
        assert call["waits"] == 1
