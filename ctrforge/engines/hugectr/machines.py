"""Drives HugeCTR's model on one or more machines.

Under mpirun the first process is the leader, and broadcasts each call for the others to repeat.
"""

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
    """One process's HugeCTR model.

    HugeCTR needs every process to make each of these calls. Only the first process's results are complete.
    """

    def __init__(self, hugectr: ModuleType, is_alone: bool) -> None:
        self._hugectr, self._is_alone = hugectr, is_alone

    def build(self, calls: lowering.ModelCalls, steps_done: int) -> None:
        """Builds and compiles the model, loads its files, and advances the schedule past `steps_done`."""
        variables: dict[str, Any] = {}
        with runtime.calling("build the model"):
            for name, call in calls.definitions.items():
                variables[name] = make(call, self._hugectr, variables)
            self.model = variables["model"]
            for layer in calls.layers:
                self.model.add(make(layer, self._hugectr, variables))
            self.model.compile()
            for method, files in calls.loads.items():
                self._load(method, files)
            for arguments in calls.freezes:
                self.model.freeze_embedding(*arguments)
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
        """Takes the steps, and returns the last one's loss."""
        with runtime.calling("train"):
            self.model.fit(**lowering.fit_arguments(steps))
            return self.model.get_current_loss()

    def start_reading(self) -> None:
        """Starts the data readers, which `fit` would otherwise do."""
        with runtime.calling("start reading"):
            self.model.start_data_reading()

    def evaluate(self, batches: int) -> dict[str, float]:
        """Scores that many validation batches, and returns HugeCTR's metrics by its own names."""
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
    """All processes of a HugeCTR run. `world` is mpi4py's communicator, or None on one machine."""

    def __init__(self, hugectr: ModuleType, world: Any = None) -> None:
        self.local, self._world = Replica(hugectr, is_alone=world is None), world

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `Replica` in every process, and returns this process's result."""
        if self._world is None:
            return getattr(self.local, method)(*arguments)
        with deferring_sigterm(), self._aborting():
            self._world.bcast((method, *arguments))
            return self._execute(method, *arguments)

    def _execute(self, method: str, *arguments: Any) -> Any:
        result = getattr(self.local, method)(*arguments)
        self._world.Barrier()  # or the leader could move files that another still uses
        return result

    def check_shared(self, folder: Path) -> None:
        """Raises SettingsError unless every machine sees the folder."""
        if self._world is not None:
            self._world.bcast(folder)
            if unable := [rank for rank, sees in enumerate(self._world.gather(True)) if not sees]:
                raise SettingsError(
                    f"MPI rank {unable[0]} can't see {folder}, and HugeCTR's machines must share files.",
                    "Give a --scratch_dir, and data, on a file system that all of them mount.",
                )

    def stop_followers(self) -> None:
        """Tells the other processes that no more calls will come."""
        if self._world is not None:
            self._world.bcast(None)

    def follow(self) -> None:
        """Repeats the leader's calls in this process, until the leader has no more."""
        # mpirun signals every process, and the leader then needs the others for its checkpoint.
        with on_sigterm(lambda: None), self._aborting():
            while (command := self._world.bcast(None)) is not None:
                if isinstance(command, Path):
                    self._world.gather(os.path.isdir(command))
                else:
                    self._execute(*command)

    @contextlib.contextmanager
    def _aborting(self) -> Iterator[None]:
        """Aborts the whole MPI job on an error, because the other processes may be waiting for this one."""
        try:
            yield
        except Exception as error:
            is_known = isinstance(error, CtrforgeError)
            log.error(f"rank {self._world.rank}: {error}", exc_info=not is_known)
            self._world.Abort(EngineError.exit_code)
