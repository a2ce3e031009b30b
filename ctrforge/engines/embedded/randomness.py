"""Counter-based randomness: a value depends on what it is for, never on what was drawn before."""

import hashlib
from dataclasses import dataclass

import torch

_LOW_32_BITS = 0xFFFFFFFF


def stream(seed: int, purpose: str, *counters: int) -> int:
    """Derives a 63-bit seed for one use, such as a table or a step, from the seed of the run."""
    digest = hashlib.blake2b(repr((seed, purpose, counters)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@dataclass(frozen=True)
class DropoutMask:
    """One Dropout layer's mask for one step, which keeps the positions whose hash reaches `threshold`.

    The kernels in cpu/ and cuda/ compute the same hash.
    """

    stream: int
    threshold: int
    scale: float
    # Which of a batch's equal parts the mask covers, when ranks or micro-batches divide the batch.
    part: int = 0

    @classmethod
    def draw(cls, rate: float, seed: int, step: int, layer: int, part: int = 0) -> "DropoutMask":
        """Returns the mask of the `layer`-th Dropout layer at a step."""
        threshold = min(round(rate * 2**32), _LOW_32_BITS)
        return cls(stream(seed, "dropout", step, layer) & _LOW_32_BITS, threshold, 1 / (1 - rate), part)

    def kept(self, rows: int, width: int, device: torch.device) -> torch.Tensor:
        """Returns a `[rows, width]` boolean tensor that is true where a value is kept."""
        row_keys = _mix(_mix(torch.arange(rows, device=device) + self.part * rows) ^ self.stream)
        return _mix(row_keys[:, None] + torch.arange(width, device=device) * 0x9E3779B9) >= self.threshold


KEEP_ALL = DropoutMask(0, 0, 1.0)


def _mix(bits: torch.Tensor) -> torch.Tensor:
    """Hashes 32 bits with MurmurHash3's finaliser, in int64 because PyTorch has no unsigned arithmetic."""
    bits = bits & _LOW_32_BITS
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW_32_BITS
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW_32_BITS
    return bits ^ (bits >> 16)
