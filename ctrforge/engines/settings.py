"""The settings that choose an engine and its devices."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from ctrforge.errors import SettingsError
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
        "and auto takes the device's fast path, on a GPU after checking it against reference",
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
