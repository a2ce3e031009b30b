"""The self-check on a stand-in GPU whose memory is nearly full."""

import weakref

import pytest
import torch

from ctrforge import graph as g
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.network import Network
from ctrforge.engines.embedded.self_check.verdict import Verdict, check_training
from ctrforge.engines.interface import TrainConfig
from ctrforge.errors import EngineError
from ctrforge.graph.declare import declare
from ctrforge.optimizer import Optimizer
from tests.support.fitting import in_files
from tests.support.helpers import make_schema

pytest.importorskip("triton")
from tests.support.gpus import standin_gpus

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in replaces an absent GPU"),
]
SCHEMA = make_schema((7,))


def verdict_on(folder, **choices):
    declared = declare(lambda x: g.reduce_sum(g.flatten(g.embedding(x.sparse, 1))), SCHEMA)
    data = in_files(folder, SCHEMA, 400)
    training = TrainConfig(data, data, optimizer=Optimizer("sgd"), **choices)
    with standin_gpus(folder) as machine:
        device = torch.device("cuda:0")
        verdict = check_training(declared.graph, declared.schema, training, device, Communicator())
        assert machine.faults == []
    return verdict


def test_a_batch_that_fits_only_in_16_bits_passes(tmp_path, monkeypatch):
    step = Network.step

    def step_in_little_memory(network, batch, rate):
        if len(batch) * network.state.precision.product_type.itemsize > 200 * 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return step(network, batch, rate)

    monkeypatch.setattr(Network, "step", step_in_little_memory)
    assert verdict_on(tmp_path, batch_size=200, precision="fp16") == Verdict("triton", records=True)


def test_a_batch_too_large_for_the_reference_path_gets_its_own_remedy(tmp_path, monkeypatch):
    def step_without_memory(network, batch, rate):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(Network, "step", step_without_memory)
    with pytest.raises(EngineError, match="memory is full .* --kernels triton"):
        verdict_on(tmp_path, batch_size=12)


def test_a_graph_is_given_up_if_validation_does_not_fit_beside_it(tmp_path, monkeypatch):
    """The tables' memory can be taken only once at a time."""
    scores, empty, taken = Network.scores, torch.empty, []

    def scores_in_little_memory(network, batch):
        if network.records and len(batch) >= 400:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return scores(network, batch)

    def empty_in_little_memory(*arguments, **named):
        tensor = empty(*arguments, **named)
        if tensor.numel() > 1 << 24:
            if any(earlier() is not None for earlier in taken):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            taken.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(Network, "scores", scores_in_little_memory)
    monkeypatch.setattr(torch, "empty", empty_in_little_memory)
    assert verdict_on(tmp_path, batch_size=12, eval_batch_size=400) == Verdict("triton", records=False)
    assert len(taken) == 2
