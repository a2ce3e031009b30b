"""The stand-in GPU refuses what CUDA would refuse or get wrong. Each case plants one mistake."""

import gc

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from tests.standins.gpu import Fault, installed  # noqa: E402

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in replaces an absent GPU")


@pytest.fixture
def machine(tmp_path):
    with installed(tmp_path / "faults") as machine:
        yield machine


@triton.jit
def fill(values, COUNT: tl.constexpr):
    tl.store(values + tl.arange(0, COUNT), 7.0)


def ones(device="cuda:0"):
    return torch.ones(4, device=device)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    gc.disable()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            work()
            graph.capture_end()
    finally:
        gc.enable()
    return graph


def from_a_side_stream(waits):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        values = ones()
    if waits:
        torch.cuda.current_stream().wait_event(side.record_event())
    return values


def change_a_pinned_buffer():
    buffer = torch.ones(4).pin_memory()
    buffer.to("cuda", non_blocking=True)
    buffer.numpy()[0] = 2
    torch.cuda.synchronize()


def replay_on_freed_memory():
    held = [ones()]
    graph = captured(lambda: held[0].add_(1))
    held.clear()
    graph.replay()


MISTAKES = {
    "numpy was given": lambda: ones().numpy(),
    "on the host and on a GPU": lambda: ones() + torch.ones(4),
    "two GPUs": lambda: ones() + ones("cuda:1"),
    "not on the current GPU": lambda: fill[(1,)](ones("cuda:1"), COUNT=4),
    "outside its tensors": lambda: fill[(1,)](ones(), COUNT=8),
    "no event or wait": lambda: from_a_side_stream(waits=False) + 1,
    "pinned buffer was changed": change_a_pinned_buffer,
    "waiting for the GPU during": lambda: captured(lambda: ones().sum().item()),
    "between the host and the GPU during": lambda: captured(lambda: torch.tensor([1], device="cuda")),
    "loading the kernel fill": lambda: captured(lambda: fill[(1,)](ones(), COUNT=4)),
    "freed after its capture": replay_on_freed_memory,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused(message, machine):
    with pytest.raises((Fault, triton.TritonError), match=message):
        MISTAKES[message]()
    assert len(machine.faults) == 1


@pytest.mark.parametrize("records", [False, True])
def test_memory_of_a_side_stream_needs_record_stream(records, machine):
    values = from_a_side_stream(waits=True)
    values.add_(1)
    if records:
        values.record_stream(torch.cuda.current_stream())
    del values
    assert len(machine.faults) == (not records)


def test_a_capture_changes_nothing_and_a_replay_keeps_the_captured_numbers(machine):
    total, step, number = ones(), ones(), [10]
    graph = captured(lambda: total.add_(step * number[0]))
    assert total.tolist() == [1] * 4
    number[0] = 1000
    machine.counts.clear()
    graph.replay()
    step.fill_(2)
    graph.replay()
    assert machine.counts == {"kernels": 5, "launches": 3, "replays": 2}
    assert (total.tolist(), machine.faults) == ([31] * 4, [])
