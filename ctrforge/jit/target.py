"""The processor that kernels are compiled for, and the x86-64 levels for which the images ship them.

Whatever a kernel's code assumes about the processor must come from this module, or a kernel that was
compiled while an image was built would assume it of the wrong one.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from numba import config
from numba.core.codegen import get_host_cpu_features

# The name of the level for which this process compiles the kernels that an image ships.
PRECOMPILE_VARIABLE = "CTRFORGE_PRECOMPILE"

# LLVM's names for what each level of the x86-64 psABI requires.
_V2 = frozenset({"cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
# The features that widen the vectors. A level that lacks one of a processor's would be slow on it.
_WIDTHS = frozenset({"avx", "avx512f"})


@dataclass(frozen=True)
class Level:
    """A class of processors that share compiled kernels. `cpu` and `features` are in LLVM's names."""

    cpu: str
    features: frozenset[str]
    has_large_l1: bool = False

    @property
    def name(self) -> str:
        return f"{self.cpu}-large-l1" if self.has_large_l1 else self.cpu

    @property
    def environment(self) -> dict[str, str]:
        """The variables that make a new process compile the shipped kernels of this level."""
        features = ",".join(f"+{name}" for name in sorted(self.features))
        return {PRECOMPILE_VARIABLE: self.name, "NUMBA_CPU_NAME": self.cpu, "NUMBA_CPU_FEATURES": features}


LEVELS = (
    Level("x86-64-v2", _V2),
    Level("x86-64-v3", _V3),
    Level("x86-64-v4", _V4),
    Level("x86-64-v4", _V4, has_large_l1=True),
)


def level_for(features: frozenset[str], has_large_l1: bool) -> Level | None:
    """The level whose kernels a processor can run at its full vector width, if there is one."""
    for level in LEVELS:
        if features & _WIDTHS <= level.features <= features and level.has_large_l1 == has_large_l1:
            return level
    return None


def _features() -> frozenset[str]:
    """The features that numba compiles for: the processor's, unless numba's variables name others."""
    listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return frozenset(name[1:] for name in listed.split(",") if name.startswith("+"))


def _l1_cache_kibibytes() -> int:
    """The size of the L1 data cache, or 32 if the system does not tell."""
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index0/size").read_text().strip("K\n"))
    except (OSError, ValueError):
        return 32


_FEATURES = _features()
PRECOMPILED_LEVEL = {level.name: level for level in LEVELS}.get(os.environ.get(PRECOMPILE_VARIABLE, ""))
# With AVX-512 a vector fits one of 32 registers, and a masked load or store costs no more than a full one.
HAS_AVX512 = "avx512f" in _FEATURES
# Whether the processor has AVX-512 and more than 32 KiB of L1 data cache, and so gains from wider tiles.
HAS_LARGE_L1 = (
    PRECOMPILED_LEVEL.has_large_l1 if PRECOMPILED_LEVEL else HAS_AVX512 and _l1_cache_kibibytes() > 32
)
LEVEL = level_for(_FEATURES, HAS_LARGE_L1)
