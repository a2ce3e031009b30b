"""A forked process works as its parent does, or says at once to use spawn."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pyarrow.csv
import pytest

from ctrforge import SettingsError
from ctrforge.data import criteo
from ctrforge.runtime import forking
from ctrforge.runtime.prefetch import prefetched
from inference import Predictor, evaluate
from tests.support.helpers import ROOT, weight_files
from trainer import train

pytestmark = pytest.mark.slow


def in_a_fork(function):
    """Returns what `function` returns or raises in a forked process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send():
        try:
            sender.send(function())
        except Exception as error:
            sender.send(error)

    child = context.Process(target=send)
    child.start()
    sender.close()
    try:
        assert receiver.poll(300), "the forked process hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def on_two_threads(function, *arguments):
    """Calls a function of this file in a new process with two threads, and returns what that logged."""
    code = f"import pickle, sys, {__name__} as m; m.{function.__name__}(*pickle.load(sys.stdin.buffer))"
    threads = {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps(arguments),
        env={**os.environ, **threads},
        cwd=ROOT,
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr.decode()
    return result.stderr.decode()


def score_on_both_sides(model, raw, data):
    names = [criteo.LABEL, *criteo.CONTINUOUS, *criteo.CATEGORICAL]
    rows = pyarrow.csv.read_csv(
        raw / "valid.tsv",
        pyarrow.csv.ReadOptions(column_names=names),
        pyarrow.csv.ParseOptions(delimiter="\t"),
    )
    predictor = Predictor(model)

    def results():
        vectors = predictor.embeddings("C1", predictor.vocabulary("C1"))
        return predictor.score(rows), vectors, evaluate(model_dir=model, data=data / "valid")["auc"]

    expected = results()
    np.testing.assert_equal(in_a_fork(results), expected)

    # Another thread is in the middle of scoring when the process forks.
    inside, leave = threading.Event(), threading.Event()
    real = predictor._engine.inner.score_tables

    def pausing(*arguments):
        predictor._engine.inner.score_tables = real
        inside.set()
        leave.wait()
        return real(*arguments)

    predictor._engine.inner.score_tables = pausing
    threading.Thread(target=predictor.score, args=[rows], daemon=True).start()
    inside.wait()
    np.testing.assert_equal(in_a_fork(results), expected)
    leave.set()
    np.testing.assert_equal(results(), expected)


def test_a_forked_process_scores_with_its_parents_predictor(model, raw, data):
    on_two_threads(score_on_both_sides, model, raw, data)


def train_on_both_sides(settings, folder, parent_trains):
    if parent_trains:
        train(**settings, model_dir=folder / "parent")
    else:
        import torch

        torch.ones(1 << 20).exp()  # starts PyTorch's threads
    result = in_a_fork(lambda: train(**settings, model_dir=folder / "child", threads=2))
    assert isinstance(result, dict), result


@pytest.mark.parametrize("parent_trains", [True, False])
def test_a_forked_process_trains_the_same_model(small, model, parent_trains, tmp_path):
    logged = on_two_threads(train_on_both_sides, small, tmp_path, parent_trains)
    assert logged.count("computes on one thread") == 1
    assert weight_files(tmp_path / "child") == weight_files(model)


def test_only_the_process_that_first_used_a_gpu_may_use_it(monkeypatch):
    import torch

    from ctrforge.engines.embedded.devices import adapt_to_fork
    from ctrforge.engines.embedded.requirements import use_gpu
    from ctrforge.engines.hugectr.runtime import calling

    monkeypatch.setattr(forking, "_gpu_process", None)
    assert in_a_fork(forking.claim_gpu) is None
    gpu = torch.device("cuda", 0)
    adapt_to_fork(gpu)
    for use in (lambda: use_gpu(gpu), lambda: adapt_to_fork(gpu), calling("score").__enter__):
        error = in_a_fork(use)
        assert isinstance(error, SettingsError)
        assert "spawn" in error.remedy


def test_reading_that_began_before_the_fork_is_refused():
    items = prefetched(iter([1, 2, 3]))
    assert next(items) == 1
    error = in_a_fork(lambda: list(items))
    assert isinstance(error, SettingsError)
    assert "spawn" in error.remedy
    assert list(items) == [2, 3]
