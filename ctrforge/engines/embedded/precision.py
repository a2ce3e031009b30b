"""The number format of a training step's dense layers. Weights, optimizers and scoring stay in float32."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from ctrforge.engines.embedded.communicator import Communicator
from ctrforge.engines.interface import PrecisionName

_FIRST_SCALE = 2.0**16
_MAX_SCALE = 2.0**24
_GOOD_STEPS_TO_DOUBLE = 2000


class Precision:
    """The number format of training, with loss scaling for fp16.

    Unlike PyTorch's GradScaler, it detects overflow on the device, so that no step waits for the host.
    """

    def __init__(self, name: PrecisionName, loss_scale: float | None, device: torch.device) -> None:
        self.name = name
        self.scales_loss = name == "fp16"
        self._device = device
        self._is_dynamic = loss_scale is None
        # The scale, the steps since it last changed, and the steps that overflowed.
        self.counters = torch.tensor([loss_scale or _FIRST_SCALE, 0, 0], device=device)

    @property
    def is_mixed(self) -> bool:
        return self.name in ("bf16", "fp16")

    @contextlib.contextmanager
    def matmul_precision(self) -> Iterator[None]:
        """Lets matrix products use TF32 within a block, if that is the format. Wrap both passes in it."""
        previous = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.name == "tf32" else "highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(previous)

    @property
    def product_type(self) -> torch.dtype:
        """The type in which training computes its matrix products."""
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.name, torch.float32)

    def autocast(self, training: bool = True) -> torch.autocast:
        """Returns the autocast context for the forward pass."""
        dtype = torch.float16 if self.name == "fp16" else torch.bfloat16
        return torch.autocast(self._device.type, dtype, self.is_mixed and training, cache_enabled=False)

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """Multiplies a loss by the loss scale, if the format is fp16."""
        return loss * self.counters[0] if self.scales_loss else loss

    def unscaled(
        self, gradients: Sequence[torch.Tensor], communicator: Communicator
    ) -> Sequence[torch.Tensor]:
        """Divides gradients by the loss scale, and adjusts a dynamic scale.

        If any gradient has overflowed on any rank, all are returned as zeros.
        """
        if not self.scales_loss:
            return gradients
        scale, good_steps, overflows = self.counters
        is_finite = torch.stack([gradient.isfinite().all() for gradient in gradients]).all()
        is_good = communicator.mean((~is_finite).float()) == 0
        results = [torch.where(is_good, gradient / scale, 0.0) for gradient in gradients]
        overflows += ~is_good
        if self._is_dynamic:
            good_steps.add_(1).mul_(is_good)
            doubles = good_steps >= _GOOD_STEPS_TO_DOUBLE
            scale.mul_(torch.where(is_good, 1.0 + doubles, 0.5)).clamp_(1, _MAX_SCALE)
            good_steps.mul_(~doubles)
        return results

    def restore(self, counters: Sequence[float]) -> None:
        """Restores the counters from a checkpoint. A fixed loss scale keeps this run's value."""
        start = 0 if self._is_dynamic else 1
        self.counters[start:] = torch.tensor(counters[start:])

    def statistics(self) -> dict[str, float]:
        """Returns the loss scale and the count of overflowed steps, if the format is fp16."""
        scale, _, overflows = self.counters.tolist()
        return {"loss_scale": scale, "overflowed_steps": int(overflows)} if self.scales_loss else {}
