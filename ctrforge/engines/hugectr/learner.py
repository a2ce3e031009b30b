"""Training on HugeCTR: steps, validation and saving."""

import contextlib
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ctrforge.engines.hugectr import lowering, runtime, saving
from ctrforge.engines.hugectr.machines import Machines
from ctrforge.engines.hugectr.rewriting import rewritten
from ctrforge.engines.hugectr.scratch import temporary_folder
from ctrforge.engines.interface import Learner, TrainConfig
from ctrforge.errors import EngineError, ModelError
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import graph_to_json
from ctrforge.graph.sizing import TableSize
from ctrforge.io.paths import writing
from ctrforge.io.transfer import file_names
from ctrforge.log import log
from ctrforge.metrics.stream import Metrics, NonFiniteScoresError
from ctrforge.store.weights import ModelFiles, write_dense


def _move_files(names: Iterable[str], source: Path, target: Path) -> None:
    with writing(target):
        for name in names:
            (target / name).parent.mkdir(exist_ok=True)
            shutil.move(source / name, target / name, copy_function=shutil.copyfile)


class HugeCTRLearner(Learner):
    """A model in training on HugeCTR."""

    # Each call to `fit` logs a dozen lines, and a step takes about a millisecond.
    steps_per_call = 200

    def __init__(
        self,
        machines: Machines,
        graph: Graph,
        sizes: Sequence[TableSize],
        training: TrainConfig,
        staged: lowering.StagedData,
        scratch_dir: Path,
        measure_saved: Callable[[Path, ModelFiles], Metrics] | None,
    ) -> None:
        """`measure_saved` gives the validation metrics of saved files. It is None if HugeCTR can't score."""
        self._machines, self._graph, self._sizes, self._staged = machines, graph, sizes, staged
        self._optimizer, self._scratch_dir = training.optimizer, scratch_dir
        # HugeCTR computes its loss from the scores as they are before the correction.
        self._is_downsampled = training.train.negative_rate != 1
        # Removes the staged data.
        self.scratch = contextlib.ExitStack()
        self._measure_saved = measure_saved
        # The weights of a warm start, until the first step changes them.
        self._start = training.initial
        self.can_validate_start = not graph.batch_norms or measure_saved is not None

    def train(self, steps: int) -> list[float]:
        self._start = None
        return [self._machines.call("train", steps)]

    def validate(self) -> Metrics:
        # Only InferenceSession loads BatchNorm's statistics. A model in training gathers them afresh.
        if self._start and self._start.statistics and self._measure_saved:
            with temporary_folder(self._scratch_dir) as folder:
                self.save(folder, lowering.INITIAL_FILES)
                return self._measure_saved(folder, lowering.INITIAL_FILES)
        if self._start:
            self._machines.call("start_reading")
        found = self._machines.call("evaluate", self._staged.eval_batches)
        if not all(map(math.isfinite, found.values())):
            raise NonFiniteScoresError("HugeCTR's validation metrics are not numbers.")
        loss = (
            {"logloss": found["AverageLoss"]} if "AverageLoss" in found and not self._is_downsampled else {}
        )
        return {"rows": self._staged.eval_batches * self._staged.eval_batch_size, "auc": found["AUC"], **loss}

    def try_validation(self) -> None:
        self._machines.call("evaluate", self._staged.eval_batches)

    def save(self, folder: Path, files: ModelFiles) -> None:
        self._save(folder, files, states=0)

    def save_checkpoint(self, folder: Path, files: ModelFiles) -> None:
        self._save(folder, files, self._optimizer.state_count)

    def _save(self, folder: Path, files: ModelFiles, states: int) -> None:
        """Saves and checks the weights. With `states` above 0, the optimizer's dumps are kept too."""
        # HugeCTR's MPI writer neither truncates old files nor takes remote paths, hence a fresh folder.
        with temporary_folder(self._scratch_dir) as fresh:
            try:
                self._save_into(fresh, files)
                if self._start and self._start.statistics:
                    write_dense(fresh, files, self._start.dense, self._start.statistics)
                saving.check_saved_files(fresh, files, self._graph, states)
            except Exception:
                # The weights may be whole all the same, or the check may be wrong, so the caller gets it all.
                _move_files(file_names(fresh), fresh, folder)
                raise
            _move_files(saving.saved_names(fresh, files, self._graph, states), fresh, folder)

    def _save_into(self, folder: Path, files: ModelFiles) -> None:
        try:
            self._machines.call("save", str(folder / files.name))
        finally:
            self._save_graph(folder / files.graph)

    def _save_graph(self, file: Path) -> None:
        """Writes the graph file: HugeCTR's own if that describes the graph correctly, and otherwise ours."""
        is_trainable = all(node.layer.trainable for node in self._graph.tables)  # HugeCTR's file doesn't say
        if is_trainable and rewritten(self._graph).nodes == self._graph.nodes:
            try:
                with runtime.calling("write the graph"):
                    self._machines.local.model.graph_to_json(graph_config_file=str(file))
                return saving.mend_graph_file(file, self._graph)
            except (EngineError, ModelError) as error:
                log.warning(f"HugeCTR's {file.name} can't be used, so ctrforge writes its own: {error}")
        optimizers = [self._optimizer] * len(self._sizes)
        file.write_text(graph_to_json(self._graph, optimizers, self._sizes), encoding="ascii")

    def close(self) -> None:
        with self.scratch:
            self._machines.call("free")
