"""The dense layers on a GPU: PyTorch's operations, with the optimizer update as one Triton kernel."""

from dataclasses import replace
from typing import cast

import torch

from ctrforge.data.batch import Batch
from ctrforge.engines.embedded.cuda import kernels
from ctrforge.engines.embedded.cuda.embedder import (
    VALUES_PER_PROGRAM,
    DeviceRows,
    launch,
    optimizer_constants,
)
from ctrforge.engines.embedded.memory import to_device
from ctrforge.engines.embedded.reference.backend import DeviceBatch, ReferenceBackend
from ctrforge.engines.embedded.tables.direct import DirectTable


class TritonBackend(ReferenceBackend):
    """The reference backend, changed so that keys and step sizes are read on the device."""

    def stage(self, batch: Batch) -> DeviceBatch:
        staged = super().stage(batch)
        if self._state.communicator.size > 1:  # the keys go to other ranks first
            return staged
        device = self._state.device
        sparse = []
        for table, keys in zip(self._state.tables, batch.sparse, strict=True):
            rows = keys.values - cast(DirectTable, table).first_key  # an unsharded table holds every key
            offsets = None if keys.offsets is None else to_device(keys.offsets, device)
            sparse.append(DeviceRows(to_device(rows, device), offsets))
        return replace(staged, sparse=sparse)

    def update_dense(self, gradient: torch.Tensor, step_size: torch.Tensor) -> None:
        launch(
            kernels.update_dense,
            len(gradient),
            VALUES_PER_PROGRAM,
            self._state.dense,
            gradient,
            step_size,
            COUNT=len(gradient),
            VALUES=VALUES_PER_PROGRAM,
            **optimizer_constants(self._state.optimizer),
        )
