"""HugeCTR's model on each machine. Under mpirun the first process leads, and the others repeat its calls."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ctrforge.engines.hugectr import lowering, runtime
from ctrforge.engines.hugectr.calls import make
from ctrforge.errors import CtrforgeError, EngineError, SettingsError
from ctrforge.log import log
from ctrforge.runtime.processes import deferring_sigterm, on_sigterm


class Replica:
    """The calls that HugeCTR needs every process to make. Only the first one's results are whole."""

    def __init__(self, hugectr: ModuleType, is_alone: bool) -> None:
        self._hugectr, self._is_alone = hugectr, is_alone

    def build(self, program: lowering.Program, steps_done: int) -> None:
        variables: dict[str, Any] = {}
        with runtime.calling("build the model"):
            for name, call in program.definitions.items():
                variables[name] = make(call, self._hugectr, variables)
            self.model = variables["model"]
            for layer in program.layers:
                self.model.add(make(layer, self._hugectr, variables))
            self.model.compile()
            for method, files in program.loads.items():
                self._load(method, files)
            if steps_done:  # `fit` draws from this very object, whose count no file holds
                scheduler = self.model.get_learning_rate_scheduler()
                for _ in range(steps_done):
                    scheduler.get_next()

    def _load(self, method: str, files: Any) -> None:
        try:
            getattr(self.model, method)(files)
        except RuntimeError as error:
            # Other machines may be waiting for this one inside the call, so only a lone one can go on.
            if not (method.endswith("_optimizer_states") and self._is_alone):
                raise
            log.warning(
                f"HugeCTR's {method} failed ({str(error).strip().rstrip('.')}). "
                "The run resumes from the checkpoint's weights, without that part of the optimizer's state."
            )

    def train(self, steps: int) -> float:
        with runtime.calling("train"):
            self.model.fit(**lowering.fit_arguments(steps))
            return self.model.get_current_loss()

    def evaluate(self, batches: int) -> dict[str, float]:
        with runtime.calling("evaluate"):
            for _ in range(batches):
                self.model.eval()
            return dict(self.model.get_eval_metrics())

    def save(self, prefix: str) -> None:
        with runtime.calling("save the model"):
            self.model.save_params_to_files(prefix=prefix)

    def free(self) -> None:
        with runtime.calling("free the model"):
            del self.model


class Machines:
    """`world` is mpi4py's communicator, or None on one machine."""

    def __init__(self, hugectr: ModuleType, world: Any = None) -> None:
        self.own, self._world = Replica(hugectr, is_alone=world is None), world

    def call(self, method: str, *arguments: Any) -> Any:
        if self._world is None:
            return getattr(self.own, method)(*arguments)
        with deferring_sigterm(), self._aborting():
            self._world.bcast((method, *arguments))
            return self._take_part(method, *arguments)

    def _take_part(self, method: str, *arguments: Any) -> Any:
        result = getattr(self.own, method)(*arguments)
        self._world.Barrier()  # or the leader could move files that another still uses
        return result

    def check_shared(self, folder: Path) -> None:
        if self._world is not None:
            self._world.bcast(folder)
            if blind := [rank for rank, sees in enumerate(self._world.gather(True)) if not sees]:
                raise SettingsError(
                    f"MPI rank {blind[0]} can't see {folder}, and HugeCTR's machines must share their files. "
                    "Give a --scratch_dir, and data, on a file system that all of them mount."
                )

    def dismiss(self) -> None:
        if self._world is not None:
            self._world.bcast(None)

    def follow(self) -> None:
        # mpirun signals every process, and the leader then needs the others for its checkpoint.
        with on_sigterm(lambda: None), self._aborting():
            while (order := self._world.bcast(None)) is not None:
                if isinstance(order, Path):
                    self._world.gather(os.path.isdir(order))
                else:
                    self._take_part(*order)

    @contextlib.contextmanager
    def _aborting(self) -> Iterator[None]:
        """The others may be inside HugeCTR, waiting for this process."""
        try:
            yield
        except Exception as error:
            is_known = isinstance(error, CtrforgeError)
            log.error(f"rank {self._world.rank}: {error}", exc_info=not is_known)
            self._world.Abort(EngineError.exit_code)
