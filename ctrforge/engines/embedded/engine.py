"""The embedded engine on one device, and the choice of its kernels."""

from typing import Any

import torch

from ctrforge.data.schema import Schema
from ctrforge.engines.embedded import files as model_files
from ctrforge.engines.embedded.building import training_state
from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.embedded.devices import describe_device, share_cores
from ctrforge.engines.embedded.learner import EmbeddedLearner, reporting_out_of_memory, training_reader
from ctrforge.engines.embedded.memory import memory_bytes
from ctrforge.engines.embedded.network import Kernels
from ctrforge.engines.embedded.requirements import (
    check_compiler,
    check_triton,
    is_triton_interpreted,
    use_gpu,
    warn_of_competing_thread_pools,
)
from ctrforge.engines.embedded.scorer import EmbeddedScorer, load_scorer
from ctrforge.engines.embedded.self_check.verdict import Verdict, can_record, check_training, holds_all_keys
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.tables.direct import SlotRanges
from ctrforge.engines.interface import Engine, TrainConfig
from ctrforge.errors import NoGpuError, SettingsError
from ctrforge.graph.graph import Graph
from ctrforge.graph.summary import activation_bytes, bytes_text, dense_bytes
from ctrforge.store.model import Model
from ctrforge.store.weights import Weights


class EmbeddedEngine(Engine):
    """An engine that trains and scores with PyTorch on one device: alone, or as one of several ranks."""

    name = "embedded"

    def __init__(
        self,
        device: torch.device,
        kernels: str,
        communicator: Communicator | None = None,
        threads: int | None = None,
    ) -> None:
        self._threads = threads
        self._device = device
        self._kernels = kernels
        self._communicator = communicator or Communicator()
        self.device = str(device)
        # Each of several ranks has selected its GPU before it connected to the others.
        if device.type == "cuda" and communicator is None:
            use_gpu(device)

    def __enter__(self) -> "EmbeddedEngine":
        self._earlier_threads = torch.get_num_threads()
        share_cores(asked=self._threads)
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        share_cores(asked=self._earlier_threads)

    def hardware(self) -> dict[str, Any]:
        return describe_device(self._device)

    @reporting_out_of_memory()
    def start(self, graph: Graph, schema: Schema, training: TrainConfig) -> EmbeddedLearner:
        communicator, device = self._communicator, self._device
        kernels = choose_kernels(self._kernels, device, training, communicator.size)
        if communicator.is_leader:
            warn_of_competing_thread_pools()
        _check_dense_layers_fit(graph, training, device, communicator.size)
        reader = training_reader(training, schema, device)
        if communicator.size == 1:
            reader.begin(training.order_seed, training.rows_done)
        is_asked_for = self._kernels == "triton"
        verdict = Verdict(kernels, can_record(training))
        if kernels == "triton" and not is_asked_for:
            verdict = check_training(graph, schema, training, device, communicator)
        if verdict.kernels == "triton":
            state = self._loaded_state(graph, schema, training, SlotRanges.of(schema))
            if holds_all_keys(state, "training", is_asked_for):
                return EmbeddedLearner(state, "triton", schema, training, reader, verdict.records)
            verdict = Verdict("reference")
            del state
        state = self._loaded_state(graph, schema, training, None)
        return EmbeddedLearner(state, verdict.kernels, schema, training, reader, records=False)

    def _loaded_state(
        self, graph: Graph, schema: Schema, training: TrainConfig, slots: list[SlotRanges] | None
    ) -> State:
        """Returns the state that training starts from: a checkpoint's, a saved model's or a new one."""
        state = training_state(graph, schema, training, self._device, self._communicator, slots)
        if training.resume:
            model_files.load_state(state, training.resume)
        elif training.initial:
            model_files.load_weights(state, training.initial)
        else:
            state.initialise_dense()
            model_files.load_rows(state, training.initial_rows)
        return state

    def load(self, model: Model) -> EmbeddedScorer:
        return self.scorer(model.graph, model.schema, model.weights(mapped=True))

    @reporting_out_of_memory()
    def scorer(self, graph: Graph, schema: Schema, weights: Weights) -> EmbeddedScorer:
        """Returns a scorer for loaded weights. Of several ranks, only rank 0 needs the tables."""
        return load_scorer(graph, schema, weights, self._device, self._communicator, self._kernels)

    def dry_run(self, graph: Graph, schema: Schema, training: TrainConfig, options: object) -> None:
        choose_kernels(self._kernels, self._device, training, self._communicator.size)


def _check_dense_layers_fit(graph: Graph, training: TrainConfig, device: torch.device, ranks: int) -> None:
    """Refuses a model whose dense weights and activations are sure to exceed the device's memory."""
    needed = (
        dense_bytes(graph, training.optimizer) + activation_bytes(graph, training.pass_rows // ranks) // 4
    )
    present = memory_bytes(device)
    if needed > present:
        raise SettingsError(
            f"the dense layers need over {bytes_text(needed)} at this batch size, and {device} has "
            f"{bytes_text(present)}.",
            "Use narrower layers or a smaller batch.",
        )


def check_settings(kernels: str, has_gpu: bool, training: TrainConfig, ranks: int) -> None:
    """Refuses settings that contradict each other, the kind of device or the count of ranks."""
    no_gpu = SettingsError if torch.cuda.device_count() else NoGpuError
    if training.precision == "tf32" and not has_gpu:
        raise no_gpu("--precision tf32 is a format of NVIDIA's GPUs.", "On a CPU, leave --precision out.")
    if training.compression != "none" and ranks == 1:
        raise SettingsError(
            "--compression applies between ranks, and there is only one.", "Leave --compression out."
        )
    if kernels == "triton" and training.compiles:
        raise SettingsError("--compile applies to the reference path.", "Leave --compile or --kernels out.")
    if kernels == "triton" and not has_gpu and not is_triton_interpreted():
        raise no_gpu("--kernels triton needs a GPU.", "On a CPU, leave --kernels out.")


def choose_kernels(asked: str, device: torch.device, training: TrainConfig, ranks: int) -> Kernels:
    """Returns the kernels that a training job will use, given the value of --kernels.

    On a GPU, "auto" gives Triton's, which have yet to pass their check. The function raises SettingsError for
    what this machine, device or count of ranks can't do.
    """
    check_settings(asked, device.type == "cuda", training, ranks)
    if training.compression == "powersgd" and device.type == "cpu" and torch.cuda.is_available():
        raise SettingsError(
            "PyTorch's PowerSGD fails on a CPU beside a GPU.", "Set CUDA_VISIBLE_DEVICES to nothing."
        )
    if asked == "triton":
        check_triton(device, is_asked_for=True)
        return "triton"
    if training.compiles:
        check_compiler("--compile", device)
    if asked == "reference" or training.compiles:
        return "reference"
    if device.type == "cuda":
        return "triton"
    return "numba" if training.precision == "fp32" else "reference"
