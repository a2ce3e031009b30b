"""The machines of Vertex AI's training service, and the GPUs that each can have. The SDK checks neither."""

from dataclasses import dataclass
from typing import Any

from ctrforge.errors import SettingsError, listing, suggestion

_CPU_SIZES = {
    "c2-standard": (4, 8, 16, 30, 60),
    "e2-highcpu": (16, 32),
    "e2-highmem": (2, 4, 8, 16),
    "e2-standard": (4, 8, 16, 32),
    "m1-megamem": (96,),
    "m1-ultramem": (40, 80, 160),
    "n1-highcpu": (16, 32, 64, 96),
    "n1-highmem": (2, 4, 8, 16, 32, 64, 96),
    "n1-standard": (4, 8, 16, 32, 64, 96),
    "n2-highcpu": (16, 32, 48, 64, 80),
    "n2-highmem": (2, 4, 8, 16, 32, 48, 64, 80),
    "n2-standard": (4, 8, 16, 32, 48, 64, 80),
    **{f"n4-{kind}": (2, 4, 8, 16, 32, 48, 64, 80) for kind in ("highcpu", "highmem", "standard")},
}
_CORES = {f"{family}-{cores}": cores for family, sizes in _CPU_SIZES.items() for cores in sizes}
_BUILT_IN_GPUS = {
    **{f"a2-highgpu-{count}g": ("NVIDIA_TESLA_A100", count) for count in (1, 2, 4, 8)},
    "a2-megagpu-16g": ("NVIDIA_TESLA_A100", 16),
    **{f"a2-ultragpu-{count}g": ("NVIDIA_A100_80GB", count) for count in (1, 2, 4, 8)},
    **{f"a3-highgpu-{count}g": ("NVIDIA_H100_80GB", count) for count in (1, 2, 4, 8)},
    "a3-megagpu-8g": ("NVIDIA_H100_MEGA_80GB", 8),
    "a3-ultragpu-8g": ("NVIDIA_H200_141GB", 8),
    "a4-highgpu-8g": ("NVIDIA_B200", 8),
    "a4x-highgpu-4g": ("NVIDIA_GB200", 4),
    **{f"g2-standard-{cores}": ("NVIDIA_L4", 1) for cores in (4, 8, 12, 16, 32)},
    **{f"g2-standard-{12 * count}": ("NVIDIA_L4", count) for count in (2, 4, 8)},
    **{f"g4-standard-{48 * count}": ("NVIDIA_RTX_PRO_6000", count) for count in (1, 2, 4, 8)},
}
# For each count of GPUs, the most cores that an N1 machine may have.
_N1_GPUS = {
    "NVIDIA_TESLA_T4": {1: 16, 2: 32, 4: 96},
    "NVIDIA_TESLA_P4": {1: 16, 2: 32, 4: 96},
    "NVIDIA_TESLA_V100": {1: 8, 2: 16, 4: 32, 8: 96},
}
# Written as in CUDA's architecture names: 80 stands for sm_80, or compute capability 8.0.
_COMPUTE_CAPABILITIES = {
    "NVIDIA_TESLA_P4": 61,
    "NVIDIA_TESLA_V100": 70,
    "NVIDIA_TESLA_T4": 75,
    "NVIDIA_TESLA_A100": 80,
    "NVIDIA_A100_80GB": 80,
    "NVIDIA_L4": 89,
    "NVIDIA_H100_80GB": 90,
    "NVIDIA_H100_MEGA_80GB": 90,
    "NVIDIA_H200_141GB": 90,
    "NVIDIA_B200": 100,
    "NVIDIA_GB200": 100,
    "NVIDIA_RTX_PRO_6000": 120,
}
# These families can't attach a Persistent Disk.
_HYPERDISK_ONLY = ("a3-ultragpu-", "a4-", "a4x-", "g4-", "n4-")
_FLEX_START_FAMILIES = ("a2-", "a3-", "a4-", "g2-")


@dataclass(frozen=True)
class Machine:
    """A Vertex AI machine type, with the type and number of its GPUs."""

    type: str
    accelerator: str | None = None
    gpus: int = 0

    @classmethod
    def of(cls, type: str, accelerator: str | None, count: int | None) -> "Machine":
        """Checks a machine type and its GPUs, and fills in the GPUs that the type implies."""
        accelerator = accelerator and accelerator.upper().replace("-", "_")
        if type in _BUILT_IN_GPUS:
            built_in_gpu, built_in_count = _BUILT_IN_GPUS[type]
            if accelerator not in (None, built_in_gpu) or count not in (None, built_in_count):
                raise SettingsError(
                    f"{type} always has {built_in_count} {built_in_gpu}. "
                    "Leave the accelerator flags out, or choose another --machine_type."
                )
            return cls(type, built_in_gpu, built_in_count)
        if type not in _CORES:
            near = suggestion(type, [*_BUILT_IN_GPUS, *_CORES])
            raise SettingsError(f"--machine_type: Vertex AI trains on no machine called {type!r}.{near}")
        if accelerator is None and not count:
            return cls(type)
        if not type.startswith("n1-"):
            raise SettingsError(f"{type} takes no GPU. Choose an N1, G2 or A2 --machine_type.")
        if accelerator not in _N1_GPUS:
            raise SettingsError(f"on {type}, --accelerator_type must be one of {listing(_N1_GPUS)}.")
        counts = [count for count, cores in _N1_GPUS[accelerator].items() if _CORES[type] <= cores]
        if count not in (None, *counts):
            raise SettingsError(f"with {accelerator} on {type}, --accelerator_count must be one of {counts}.")
        return cls(type, accelerator, count or counts[0])

    @property
    def compute_capability(self) -> int:
        """The GPUs' architecture, such as 80 for an A100. It is 0 on a machine without GPUs."""
        return _COMPUTE_CAPABILITIES[self.accelerator] if self.accelerator else 0

    @property
    def boot_disk_type(self) -> str:
        """The type of boot disk to request for this machine family."""
        return "hyperdisk-balanced" if self.type.startswith(_HYPERDISK_ONLY) else "pd-ssd"

    @property
    def is_arm(self) -> bool:
        return self.type.startswith("a4x-")

    @property
    def needs_reservation(self) -> bool:
        return self.accelerator == "NVIDIA_GB200"

    @property
    def supports_flex_start(self) -> bool:
        return self.type.startswith(_FLEX_START_FAMILIES)

    def to_json(self) -> dict[str, Any]:
        """The machine as a request's `machineSpec`."""
        gpus = {"acceleratorType": self.accelerator, "acceleratorCount": self.gpus} if self.gpus else {}
        return {"machineType": self.type, **gpus}
