"""Chooses between the embedded engine in one process, in several, and in a dry run."""

from dataclasses import replace

from ctrforge.engines.embedded.devices import choose_layout, share_cores
from ctrforge.engines.embedded.dry_run import DryRunEngine
from ctrforge.engines.embedded.engine import EmbeddedEngine
from ctrforge.engines.embedded.multiprocess.leader import DistributedEngine
from ctrforge.engines.interface import Engine
from ctrforge.engines.settings import EngineSettings, Purpose
from ctrforge.runtime.launch import Launch, find_launch


def embedded_engine(settings: EngineSettings, purpose: Purpose) -> Engine:
    """Returns the form of the embedded engine that suits the settings, the launcher and the purpose."""
    launch = Launch() if purpose == "score" else find_launch()
    if purpose == "dry_run":
        if launch.count == 1 and settings.gpus:  # stands for the job's first machine
            launch = replace(launch, count=len(settings.gpus))
        layout = choose_layout(settings, launch, all_gpus=True, needs_gpus=False)
        return DryRunEngine(layout, settings.kernels, may_use_gpu=settings.device != "cpu")
    layout = choose_layout(settings, launch, all_gpus=purpose != "score")
    if layout.size > 1:
        return DistributedEngine(launch, layout, settings.kernels)
    share_cores()
    return EmbeddedEngine(layout.devices[0], settings.kernels, threads=settings.threads)
