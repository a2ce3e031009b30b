"""The choice of an engine. Only the chosen engine is imported."""

import importlib.util
from collections.abc import Iterator

from ctrforge.engines.diagnosis import Finding
from ctrforge.engines.hugectr import runtime
from ctrforge.engines.interface import Engine
from ctrforge.engines.settings import EngineSettings, Purpose
from ctrforge.errors import SettingsError
from ctrforge.runtime.interrupts import deferring_interrupt
from ctrforge.runtime.startup import collector_paused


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
    with collector_paused(), deferring_interrupt():
        from ctrforge.engines.embedded.choice import embedded_engine

    return embedded_engine(settings, purpose)


def diagnose(settings: EngineSettings, engine: Engine) -> Iterator[Finding]:
    """Checks what the chosen engine needs from this machine, for `ctrforge doctor`."""
    return importlib.import_module(f"ctrforge.engines.{engine.name}.diagnosis").findings(settings, engine)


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
