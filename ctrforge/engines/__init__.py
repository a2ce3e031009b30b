"""The engine settings, and the choice of an engine. Only the chosen engine is imported."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ctrforge.engines.diagnosis import Finding
from ctrforge.engines.hugectr import runtime
from ctrforge.engines.interface import Engine
from ctrforge.errors import SettingsError
from ctrforge.runtime.startup import collector_paused
from ctrforge.settings import Settings, setting

Purpose = Literal["train", "score", "dry_run"]
_HUGECTR_ONLY = ("inference_gpu", "cache_size_percentage", "hit_rate_threshold", "scratch_dir")
_engine = partial(setting, group="Engine")
_hugectr = partial(setting, group="HugeCTR engine")


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Settings):
    """The settings that choose an engine and its devices, shared by every command that trains or scores."""

    engine: Literal["auto", "hugectr", "embedded"] = _engine(
        "auto", help="the engine to run on; auto takes HugeCTR if it is installed and has a GPU"
    )
    device: Literal["auto", "cpu", "cuda"] = _engine(
        "auto", help="the kind of device to compute on; auto takes a GPU if there is one"
    )
    gpus: tuple[tuple[int, ...], ...] | None = _engine(
        None,
        help="the GPUs to use, as one list of GPU numbers for each machine, such as '[[0,1,2,3]]'; "
        "with --device cpu, each number stands for one process",
        metavar="LISTS",
    )
    kernels: Literal["auto", "reference", "triton"] = _engine(
        "auto",
        help="the embedded engine's kernels: reference is plain PyTorch, triton is the fast path for GPUs, "
        "and auto takes the fast path on a CPU and reference on a GPU",
    )
    threads: int | None = _engine(
        None,
        help="CPU threads for each process of the embedded engine (default: the cores divided among them)",
        minimum=1,
    )
    inference_gpu: int | None = _hugectr(
        None, help="number of the GPU on which HugeCTR scores (default: the first of --gpus)", minimum=0
    )
    cache_size_percentage: float | None = _hugectr(
        None,
        help="fraction of the embedding rows, from 0 to 1, that HugeCTR caches on the GPU when it scores "
        "(default: no cache)",
        minimum=0,
    )
    hit_rate_threshold: float | None = _hugectr(
        None,
        help="cache hit rate from which HugeCTR stops waiting for uncached embeddings and scores them as "
        "zeros (default: 1, which keeps scores exact)",
        minimum=0,
    )
    scratch_dir: str | None = _hugectr(
        None,
        help="folder for HugeCTR's temporary data and model files, which every machine must see "
        "(default: $TMPDIR)",
        metavar="DIR",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpus is not None:
            _check_gpus(self.gpus)
        if max(self.cache_size_percentage or 0, self.hit_rate_threshold or 0) > 1:
            raise SettingsError("--cache_size_percentage and --hit_rate_threshold are shares, from 0 to 1.")
        if self.hit_rate_threshold is not None and not self.cache_size_percentage:
            raise SettingsError("--hit_rate_threshold needs a cache. Add --cache_size_percentage.")

    @property
    def hugectr_only_flags(self) -> list[str]:
        """The flags that were given and that only the HugeCTR engine uses."""
        return [f"--{name}" for name in _HUGECTR_ONLY if getattr(self, name) is not None]


def _check_gpus(machines: tuple[tuple[int, ...], ...]) -> None:
    for gpus in machines or [()]:
        if not gpus or min(gpus) < 0 or len(set(gpus)) < len(gpus):
            raise SettingsError(
                f"--gpus must list different GPU numbers for each machine, such as '[[0]]', not {list(gpus)}."
            )


def choose_engine(settings: EngineSettings, purpose: Purpose = "train") -> Engine:
    """Returns the engine that the settings ask for, set up to train, to score or to make a dry run."""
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
            f"{settings.hugectr_only_flags[0]} applies to --engine hugectr only.", "Leave it out."
        )
    require_torch()
    with collector_paused():
        from ctrforge.engines.embedded.choice import embedded_engine

    return embedded_engine(settings, purpose)


def diagnose(settings: EngineSettings, engine: Engine) -> Iterator[Finding]:
    """Checks what the chosen engine needs from this machine, for `ctrforge doctor`."""
    return importlib.import_module(f"{__name__}.{engine.name}.diagnosis").findings(settings, engine)


def _has_only_hugectr() -> bool:
    """Whether HugeCTR is installed and PyTorch is not, as in NVIDIA's image."""
    return importlib.util.find_spec("torch") is None and runtime.is_installed()


def require_torch() -> None:
    """Raises SettingsError unless PyTorch, which the embedded engine needs, is installed."""
    if _has_only_hugectr():
        raise SettingsError(
            "these settings need the embedded engine, but only HugeCTR is installed here, without PyTorch.",
            "Use the portable image (`make image TARGET=portable`), or run HugeCTR on a GPU.",
        )
    if importlib.util.find_spec("torch") is None:
        raise SettingsError("the embedded engine needs PyTorch.", "Install it with `pip install torch`.")
