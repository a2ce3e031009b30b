"""The embedded engine in a dry run, which touches no GPU and starts no process."""

from ctrforge.data.schema import Schema
from ctrforge.engines.embedded.devices import Layout
from ctrforge.engines.embedded.engine import EmbeddedEngine, check_choices
from ctrforge.engines.interface import Engine, Learner, ScriptOptions, TrainConfig
from ctrforge.engines.scorer import Scorer
from ctrforge.graph.graph import Graph
from ctrforge.store.model import Model


class DryRunEngine(Engine):
    """Checks a job's settings, but not this machine, because the job may be meant for another one."""

    name = EmbeddedEngine.name

    def __init__(self, layout: Layout, kernels: str, may_use_gpu: bool) -> None:
        self._ranks, self._kernels, self._may_use_gpu = layout.size, kernels, may_use_gpu
        self.device, self.gpu_count, self.is_leader = str(layout), layout.size, layout.rank == 0

    def follow(self) -> None:
        """The first process makes all the checks."""

    def start(self, graph: Graph, schema: Schema, training: TrainConfig) -> Learner:
        raise NotImplementedError("a dry run trains nothing")

    def load(self, model: Model) -> Scorer:
        raise NotImplementedError("a dry run scores nothing")

    def dry_run(self, graph: Graph, schema: Schema, training: TrainConfig, course: ScriptOptions) -> None:
        check_choices(self._kernels, self._may_use_gpu, training, self._ranks)
