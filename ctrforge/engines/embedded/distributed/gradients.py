"""Averages the dense gradient over the ranks. PowerSGD is the communication hook of PyTorch's DDP."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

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
        self._traffic = group.traffic
        self._traffic.bytes.clear()
        self._traffic.seconds = 0.0
        if training.compression == "powersgd":
            self._hook_state = powerSGD_hook.PowerSGDState(
                group.device_group, training.compression_rank, start_powerSGD_iter=_UNCOMPRESSED_STEPS
            )

    def __call__(self, gradient: torch.Tensor) -> None:
        if not len(gradient):
            return
        saved_before = self._values_saved()
        with self._traffic.exchanging(gradient.device):
            if self._compression == "powersgd":
                bucket: Any = _Bucket(gradient, self._state)
                mean = powerSGD_hook.powerSGD_hook(self._hook_state, bucket).wait()
            else:
                mean = (gradient.half() if self._compression == "fp16" else gradient).div_(self._group.size)
                dist.all_reduce(mean, group=self._group.device_group)
            if mean is not gradient:
                gradient.copy_(mean)
        values = len(gradient) - (self._values_saved() - saved_before)
        self._traffic.sent(values * mean.element_size(), uncompressed=gradient.nbytes)

    def _values_saved(self) -> int:
        """Returns how many fewer values PowerSGD has sent so far than a plain all-reduce would have."""
        if self._compression != "powersgd":
            return 0
        _, before, after = self._hook_state.compression_stats()
        return before - after

    def totals(self) -> dict[str, Any]:
        """Returns the traffic counters, for a checkpoint."""
        sent = self._traffic.bytes
        dense = [sent["uncompressed"], sent["dense"]]
        return {"seconds": self._traffic.seconds, "bytes": sent["all"], "dense": dense}

    def restore(self, totals: dict[str, Any]) -> None:
        """Restores the traffic counters from what `totals` returned."""
        sent = self._traffic.bytes
        self._traffic.seconds, sent["all"] = totals["seconds"], totals["bytes"]
        sent["uncompressed"], sent["dense"] = totals["dense"]

    def statistics(self) -> Metrics:
        """Returns the figures on communication that a run's result reports."""
        sent = self._traffic.bytes
        return {
            "ranks": self._group.size,
            "communication_seconds": self._traffic.seconds,
            "communication_bytes": sent["all"],
            "compression_ratio": sent["uncompressed"] / sent["dense"] if sent["dense"] else 1.0,
        }
