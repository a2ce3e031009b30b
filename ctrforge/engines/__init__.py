"""Chooses an engine, and imports only that one."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ctrforge.engines.diagnosis import Finding
from ctrforge.engines.hugectr import runtime
from ctrforge.engines.interface import Engine
from ctrforge.errors import SettingsError
from ctrforge.runtime.startup import collector_paused
from ctrforge.settings import Settings, setting

Purpose = Literal["train", "score", "dry_run"]
_HUGECTR_ONLY = ("inference_gpu", "cache_size_percentage", "hit_rate_threshold", "scratch_dir")


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Settings):
    engine: Literal["auto", "hugectr", "embedded"] = setting(
        "auto", help="auto takes HugeCTR where it is installed and has a GPU"
    )
    device: Literal["auto", "cpu", "cuda"] = setting("auto", help="auto takes a GPU if there is one")
    gpus: tuple[tuple[int, ...], ...] | None = setting(
        None,
        help="GPU numbers, one inner list per machine, such as '[[0,1,2,3]]'; with --device cpu, processes",
    )
    kernels: Literal["auto", "reference", "triton"] = setting(
        "auto", help="embedded engine: reference is plain PyTorch; triton is the tuned path for GPUs"
    )
    threads: int | None = setting(
        None,
        help="embedded engine: CPU threads for each process (default: its share of the cores)",
        minimum=1,
    )
    inference_gpu: int | None = setting(
        None, help="HugeCTR engine: the GPU that scores (default: the first of --gpus)", minimum=0
    )
    cache_size_percentage: float | None = setting(
        None, help="HugeCTR engine: the share of rows, up to 1, that scoring caches on the GPU", minimum=0
    )
    hit_rate_threshold: float | None = setting(
        None, help="HugeCTR engine: below 1, scoring may read keys that miss the cache as zeros", minimum=0
    )
    scratch_dir: str | None = setting(
        None,
        help="HugeCTR engine: where its files are staged, which all machines must see (default: $TMPDIR)",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for node in [] if self.gpus is None else self.gpus or [()]:
            if not node or min(node) < 0 or len(set(node)) < len(node):
                raise SettingsError(
                    "--gpus must list different GPU numbers for each machine, "
                    f"such as '[[0]]', not {list(node)}."
                )
        if max(self.cache_size_percentage or 0, self.hit_rate_threshold or 0) > 1:
            raise SettingsError("--cache_size_percentage and --hit_rate_threshold are shares, from 0 to 1.")
        if self.hit_rate_threshold is not None and not self.cache_size_percentage:
            raise SettingsError("--hit_rate_threshold needs a cache. Add --cache_size_percentage.")

    @property
    def hugectr_only_flags(self) -> list[str]:
        return [f"--{name}" for name in _HUGECTR_ONLY if getattr(self, name) is not None]


def choose_engine(settings: EngineSettings, purpose: Purpose = "train") -> Engine:
    may_be_hugectr = (
        settings.engine == "auto"
        and settings.device != "cpu"
        and settings.kernels == "auto"
        and not settings.threads
    )
    if settings.engine == "hugectr" or (
        may_be_hugectr and (_has_only_hugectr() or runtime.is_ready(for_scoring=purpose == "score"))
    ):
        from ctrforge.engines.hugectr.engine import HugeCTREngine

        return HugeCTREngine(settings, purpose)
    if settings.hugectr_only_flags:
        raise SettingsError(
            f"{settings.hugectr_only_flags[0]} applies to --engine hugectr only. Leave it out."
        )
    require_torch()
    with collector_paused():
        from ctrforge.engines.embedded.choice import embedded_engine

    return embedded_engine(settings, purpose)


def diagnose(settings: EngineSettings, engine: Engine) -> Iterator[Finding]:
    """Checks what the engine that these settings chose needs from the machine."""
    return importlib.import_module(f"{__name__}.{engine.name}.diagnosis").findings(settings, engine)


def _has_only_hugectr() -> bool:
    """True in NVIDIA's image, where the HugeCTR engine must be the one to say what is missing."""
    return importlib.util.find_spec("torch") is None and runtime.is_installed()


def require_torch() -> None:
    if _has_only_hugectr():
        raise SettingsError(
            "these settings need the embedded engine, but only HugeCTR is installed here, without PyTorch. "
            "Use the portable image (`make image TARGET=portable`), or run HugeCTR on a GPU."
        )
    if importlib.util.find_spec("torch") is None:
        raise SettingsError("the embedded engine needs PyTorch. Install it with `pip install torch`.")
