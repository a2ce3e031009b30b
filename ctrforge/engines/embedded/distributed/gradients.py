"""Averages the dense gradient over the ranks, through the communication hooks of PyTorch's DDP."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from ctrforge.engines.embedded.distributed.process_group import ProcessGroup
from ctrforge.engines.embedded.state import State
from ctrforge.engines.interface import TrainConfig
from ctrforge.metrics.stream import Metrics

# Low-rank gradients harm the first steps most.
_UNCOMPRESSED_STEPS = 10


@dataclass(frozen=True)
class _Bucket:
    """A stand-in for DDP's GradBucket, which Python can't construct. It holds the whole dense gradient."""

    flat: torch.Tensor
    state: State

    def buffer(self) -> torch.Tensor:
        return self.flat

    def gradients(self) -> list[torch.Tensor]:
        return [gradient for layer in self.state.by_layer(self.flat).values() for gradient in layer]

    def index(self) -> int:
        return 0

    def is_last(self) -> bool:
        return True


class DenseAllReduce:
    """A callable that replaces the dense gradient by its mean over all ranks, with optional compression."""

    def __init__(self, state: State, group: ProcessGroup, training: TrainConfig) -> None:
        self._state = state
        self._group = group
        self._compression = training.compression
        self._uncompressed_bytes = self._sent_bytes = 0
        group.traffic.bytes = 0
        group.traffic.seconds = 0.0
        self._hook: Any = (
            default_hooks.fp16_compress_hook
            if training.compression == "fp16"
            else default_hooks.allreduce_hook
        )
        self._hook_state = group.device_group
        if training.compression == "powersgd":
            self._hook = powerSGD_hook.powerSGD_hook
            self._hook_state = powerSGD_hook.PowerSGDState(
                group.device_group, training.compression_rank, start_powerSGD_iter=_UNCOMPRESSED_STEPS
            )

    def __call__(self, gradient: torch.Tensor) -> None:
        if not len(gradient):
            return
        saved_before = self._values_saved()
        with self._group.traffic.exchanging(gradient.device):
            gradient.copy_(self._hook(self._hook_state, _Bucket(gradient, self._state)).wait())
        values = len(gradient) - (self._values_saved() - saved_before)
        sent = values * (2 if self._compression == "fp16" else 4)
        self._group.traffic.sent(sent)
        self._uncompressed_bytes += gradient.nbytes
        self._sent_bytes += sent

    def _values_saved(self) -> int:
        """Returns how many fewer values PowerSGD has sent so far than a plain all-reduce would have."""
        if self._compression != "powersgd":
            return 0
        _, before, after = self._hook_state.compression_stats()
        return before - after

    def totals(self) -> dict[str, Any]:
        """Returns the traffic counters, for a checkpoint."""
        traffic = self._group.traffic
        return {
            "seconds": traffic.seconds,
            "bytes": traffic.bytes,
            "dense": [self._uncompressed_bytes, self._sent_bytes],
        }

    def restore(self, totals: dict[str, Any]) -> None:
        """Restores the traffic counters from what `totals` returned."""
        self._group.traffic.seconds = totals["seconds"]
        self._group.traffic.bytes = totals["bytes"]
        self._uncompressed_bytes, self._sent_bytes = totals["dense"]

    def statistics(self) -> Metrics:
        """Returns the figures on communication that a run's result reports."""
        return {
            "ranks": self._group.size,
            "communication_seconds": self._group.traffic.seconds,
            "communication_bytes": self._group.traffic.bytes,
            "compression_ratio": self._uncompressed_bytes / self._sent_bytes if self._sent_bytes else 1.0,
        }
