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
    """With fp16 the loss is scaled. That is decided on the device, so that no step waits for an answer."""

    def __init__(self, name: PrecisionName, loss_scale: float | None, device: torch.device) -> None:
        self.name, self._device, self._is_dynamic = name, device, loss_scale is None
        # The scale, the steps since it last changed, and the steps that overflowed.
        self.counters = torch.tensor([loss_scale or _FIRST_SCALE, 0, 0], device=device)

    @property
    def is_mixed(self) -> bool:
        return self.name in ("bf16", "fp16")

    @contextlib.contextmanager
    def matrix_products(self) -> Iterator[None]:
        """Around both passes."""
        previous = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.name == "tf32" else "highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(previous)

    def forward_pass(self) -> torch.autocast:
        dtype = torch.float16 if self.name == "fp16" else torch.bfloat16
        return torch.autocast(self._device.type, dtype, enabled=self.is_mixed, cache_enabled=False)

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss * self.counters[0] if self.name == "fp16" else loss

    def unscaled(
        self, gradients: Sequence[torch.Tensor], communicator: Communicator
    ) -> Sequence[torch.Tensor]:
        """If any overflowed, on any rank, all count as zero."""
        if self.name != "fp16":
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
        start = 0 if self._is_dynamic else 1
        self.counters[start:] = torch.tensor(counters[start:])

    def statistics(self) -> dict[str, float]:
        scale, _, overflows = self.counters.tolist()
        return {"loss_scale": scale, "overflowed_steps": int(overflows)} if self.name == "fp16" else {}
