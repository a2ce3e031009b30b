"""The embedded engine in a dry run, which touches no GPU and starts no process."""

from ctrforge.data.schema import Schema
from ctrforge.engines.embedded.devices import Layout
from ctrforge.engines.embedded.engine import EmbeddedEngine, check_settings
from ctrforge.engines.interface import Engine, Learner, ScriptOptions, TrainConfig
from ctrforge.engines.scorer import Scorer
from ctrforge.graph.graph import Graph
from ctrforge.store.model import Model


class DryRunEngine(Engine):
    """An engine that only checks a job's settings. It ignores this machine, as the job may run on another."""

    name = EmbeddedEngine.name

    def __init__(self, layout: Layout, kernels: str, may_use_gpu: bool) -> None:
        self._kernels = kernels
        self._may_use_gpu = may_use_gpu
        self.device = str(layout)
        self.gpu_count = layout.size
        self.is_leader = layout.rank == 0

    def follow(self) -> None:
        """Does nothing, because the first process makes all the checks."""

    def start(self, graph: Graph, schema: Schema, training: TrainConfig) -> Learner:
        raise NotImplementedError("a dry run trains nothing")

    def load(self, model: Model) -> Scorer:
        raise NotImplementedError("a dry run scores nothing")

    def dry_run(self, graph: Graph, schema: Schema, training: TrainConfig, options: ScriptOptions) -> None:
        check_settings(self._kernels, self._may_use_gpu, training, self.gpu_count)
