"""The exit codes of a Vertex AI job's replicas. The service retries 134, and fails the job on 1 or 143."""

import signal

import pytest

from tests.support.launching import as_flags
from tests.support.replicas import replicas

pytestmark = pytest.mark.slow


@pytest.fixture
def start(small, tmp_path):
    """A function that starts a job's two replicas, which are killed after the test."""
    started = []

    def start(**overrides):
        settings = {**small, "model_dir": tmp_path, "device": "cpu", "max_iter": 10**6, **overrides}
        started.extend(replicas(as_flags(settings)))
        return started

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("lost", "signal_number", "message"),
    [
        (0, signal.SIGKILL, "has gone"),
        (1, signal.SIGKILL, "has gone"),
        (1, signal.SIGTERM, "stopped by SIGTERM"),
    ],
)
def test_the_survivor_of_a_lost_replica_exits_with_a_retried_code(lost, signal_number, message, start):
    processes = start(snapshot_interval=16)
    next(line for line in processes[0].stderr if "saved " in line)
    processes[lost].send_signal(signal_number)
    survivor = processes[1 - lost]
    assert message in survivor.communicate(timeout=60)[1]
    assert survivor.returncode == 134
    assert processes[lost].wait(60) == (134 if signal_number == signal.SIGTERM else -signal_number)


def test_divergence_is_not_retried(start):
    for process in start(optimizer="sgd", lr=1e30):
        assert "diverged" in process.communicate(timeout=100)[1]
        assert process.returncode == 1
