"""The HugeCTR engine behind the engine interface."""

import contextlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.engines import EngineSettings, Purpose
from ctrforge.engines.hugectr import checks, lowering, runtime, saving, sources
from ctrforge.engines.hugectr.calls import make
from ctrforge.engines.hugectr.machines import Machines
from ctrforge.engines.hugectr.script import write_script
from ctrforge.engines.interface import Engine, Learner, Resume, ScriptOptions, TrainConfig
from ctrforge.engines.scorer import Scorer
from ctrforge.errors import EngineError, ModelError, NoGpuError, SettingsError
from ctrforge.graph.graph import Graph
from ctrforge.graph.hugectr_json import graph_to_json
from ctrforge.graph.sizing import TableSize
from ctrforge.io.paths import read_json, writing
from ctrforge.io.transfer import file_names
from ctrforge.log import log
from ctrforge.metrics.stream import Metrics, NonFiniteScoresError, Scored
from ctrforge.runtime.launch import Launch, find_launch, mpi_world
from ctrforge.store.model import Model
from ctrforge.store.weights import ModelFiles

_SCRATCH_PREFIX = "ctrforge-hugectr-"


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    with writing(parent), tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=parent) as folder:
        yield Path(folder)


def _scratch_dir(settings: EngineSettings) -> Path:
    if settings.scratch_dir and not os.path.isdir(settings.scratch_dir):
        raise SettingsError(f"--scratch_dir {settings.scratch_dir} is no folder on a disk. Make it first.")
    return Path(settings.scratch_dir or tempfile.gettempdir()).absolute()


def _copy_checkpoint(resume: Resume, graph: Graph, folder: Path) -> None:
    """To a local disk, as HugeCTR's MPI reader may not work on a bucket mount."""
    stored, wanted = (files.binaries(len(graph.tables)) for files in (resume.files, lowering.INITIAL_FILES))
    for name, new_name in zip(stored, wanted, strict=True):
        if (source := resume.folder / name).is_dir():
            shutil.copytree(source, folder / new_name)
        elif source.exists():
            shutil.copyfile(source, folder / new_name)


def _move_files(names: Iterable[str], source: Path, target: Path) -> None:
    with writing(target):
        for name in names:
            (target / name).parent.mkdir(exist_ok=True)
            shutil.move(source / name, target / name, copy_function=shutil.copyfile)


class HugeCTRLearner(Learner):
    # Each call to `fit` logs a dozen lines, and a step takes about a millisecond.
    steps_per_call = 200

    def __init__(
        self,
        machines: Machines,
        graph: Graph,
        sizes: Sequence[TableSize],
        training: TrainConfig,
        staged: lowering.Sources,
        scratch_dir: Path,
    ) -> None:
        self._machines, self._graph, self._sizes, self._staged = machines, graph, sizes, staged
        self._optimizer, self._scratch_dir = training.optimizer, scratch_dir
        # Removes the staged data.
        self.scratch = contextlib.ExitStack()

    def train(self, steps: int) -> list[float]:
        return [self._machines.call("train", steps)]

    def validate(self) -> Metrics:
        found = self._machines.call("evaluate", self._staged.eval_batches)
        if not all(map(math.isfinite, found.values())):
            raise NonFiniteScoresError("HugeCTR's validation metrics are not numbers.")
        loss = {"logloss": found["AverageLoss"]} if "AverageLoss" in found else {}
        return {"rows": self._staged.eval_batches * self._staged.eval_batch_size, "auc": found["AUC"], **loss}

    def try_validation(self) -> None:
        self._machines.call("evaluate", self._staged.eval_batches)

    def save(self, folder: Path, files: ModelFiles) -> None:
        self._save(folder, files, states=0)

    def save_checkpoint(self, folder: Path, files: ModelFiles) -> None:
        self._save(folder, files, self._optimizer.state_count)

    def _save(self, folder: Path, files: ModelFiles, states: int) -> None:
        # HugeCTR's MPI writer neither truncates old files nor takes remote paths, hence a fresh folder.
        with _scratch(self._scratch_dir) as fresh:
            try:
                self._save_into(fresh, files)
                saving.check_saved_files(fresh, files, self._graph, states)
            except EngineError:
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
        """HugeCTR's own file where that describes the graph, and otherwise ours."""
        if lowering.without_unread_slices(self._graph) == self._graph.nodes:
            try:
                with runtime.calling("write the graph"):
                    self._machines.own.model.graph_to_json(graph_config_file=str(file))
                return saving.mend_graph_file(file, self._graph)
            except (EngineError, ModelError) as error:
                log.warning(f"HugeCTR's {file.name} can't be used, so ctrforge writes its own: {error}")
        optimizers = [self._optimizer] * len(self._sizes)
        file.write_text(graph_to_json(self._graph, optimizers, self._sizes), encoding="ascii")

    def close(self) -> None:
        with self.scratch:
            self._machines.call("free")


class HugeCTRScorer(Scorer):
    def __init__(self, hugectr: ModuleType, model: Model, gpu: int, settings: EngineSettings) -> None:
        checks.check_scoring(model)
        self._hugectr, self._model, self._gpu, self._settings = hugectr, model, gpu, settings
        self.schema, self.scratch_dir = model.schema, _scratch_dir(settings)

    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        model, schema = self._model, self.schema
        checks.check_list_lengths(model.graph, schema, data)
        batches = min(math.ceil(data.rows / batch_size), max_batches or data.rows)
        with _scratch(_scratch_dir(self._settings)) as folder:
            file_list = sources.stage(data, schema, folder / "data")
            graph_file = self._graph_for_inference(folder)

            def locate(name: str) -> Path:
                return graph_file if name == model.files.graph else model.locate(name)

            call = lowering.session(model.graph, model.files, locate, batch_size, self._gpu, self._settings)
            arguments = lowering.predict_arguments(file_list, schema, batches)
            with runtime.calling("score"):
                session = make(call, self._hugectr, {})
                scores = np.asarray(
                    session.predict(**{k: make(v, self._hugectr, {}) for k, v in arguments.items()})
                )
                del session
        if scores.size != batches * batch_size * len(schema.labels):
            raise EngineError(f"HugeCTR returned {scores.size:,} scores for {batches * batch_size:,} rows.")
        # HugeCTR fills its last batch from the first rows again; the labels end where the data does.
        scores = scores.reshape(batches, batch_size, -1)
        labels = Reader(data, Schema(schema.labels, (), ())).once(batch_size, batches)
        return ((batch.labels, scores[number, : len(batch)]) for number, batch in enumerate(labels))

    def _graph_for_inference(self, folder: Path) -> Path:
        """The model's own file, unless it lacks a `projection_dim`."""
        content = read_json(self._model.graph_file, ModelError)
        if not lowering.restore_projections(content, self._model.graph):
            return self._model.graph_file
        (folder / "graph.json").write_text(json.dumps(content))
        return folder / "graph.json"


def _check_launch(launch: Launch, machines: int) -> None:
    if launch.count > 1 and launch.by != "mpirun":
        raise SettingsError(
            f"HugeCTR spans machines under mpirun only, not {launch.by}. Use --engine embedded."
        )
    if launch.count != machines:
        raise SettingsError(
            f"--gpus lists {machines} machines, and HugeCTR needs one process on each, not {launch.count}. "
            f"Start it with `mpirun -n {machines}`, or correct --gpus."
        )


class HugeCTREngine(Engine):
    name = "hugectr"

    def __init__(self, settings: EngineSettings, purpose: Purpose) -> None:
        checks.check_settings(settings)
        self._settings = settings
        self._machines: Machines | None = None
        if purpose != "dry_run":
            self._hugectr = runtime.load()
        present = runtime.visible_gpus()
        launch = find_launch() if purpose == "train" else Launch()
        self._nodes = settings.gpus or (tuple(range(present or 1)),) * launch.count
        if purpose != "dry_run":
            _check_launch(launch, len(self._nodes))
        if len(set(map(len, self._nodes))) > 1:
            raise SettingsError("HugeCTR needs as many GPUs on each machine as on the first. Correct --gpus.")
        self._gpus, self.is_leader = self._nodes[launch.index], launch.index == 0
        self._inference_gpu = self._gpus[0] if settings.inference_gpu is None else settings.inference_gpu
        self.gpu_count, self.device = sum(map(len, self._nodes)), f"GPUs {list(map(list, self._nodes))}"
        if purpose == "dry_run":
            return

        if (highest := max(*self._gpus, self._inference_gpu)) >= present:
            remedy = "Correct --gpus" if present else "In Docker, pass `--gpus all` before the image"
            raise (SettingsError if present else NoGpuError)(
                f"HugeCTR needs GPU {highest}, but the driver shows {present}. {remedy}. "
                "To use the CPU, pass --engine embedded --device cpu and leave --gpus out."
            )
        self.can_score = runtime.has_inference(self._hugectr)
        if not self.can_score and (
            purpose == "score" or set(settings.hugectr_only_flags) - {"--scratch_dir"}
        ):
            raise SettingsError(
                f"HugeCTR {getattr(self._hugectr, '__version__', '')} has no InferenceSession; "
                "23.08 was the last "
                "release with it. Score with --engine embedded, which reads the same files."
            )
        runtime.start_mpi()
        self._machines = Machines(self._hugectr, mpi_world() if launch.count > 1 else None)
        # InferenceSession is not made for a process that is one of several.
        self.can_score &= launch.count == 1

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if self.is_leader and self._machines:
            self._machines.dismiss()

    def follow(self) -> None:
        assert self._machines
        self._machines.follow()

    def _prepare(
        self, graph: Graph, schema: Schema, training: TrainConfig, folder: Path
    ) -> tuple[lowering.Program, lowering.Sources]:
        gpus, valid = self.gpu_count, training.valid
        checks.check_training(graph, schema, training, gpus)
        log.info(checks.memory_text(checks.memory_per_gpu(graph, schema, training, gpus)))
        batches, size = sources.evaluation_shape(valid, training.eval_rows, training.max_eval_batches, gpus)
        with writing(folder):
            train_list = sources.stage(
                sources.from_row(training.train, training.rows_done), schema, folder / "train"
            )
            valid_list = sources.stage_copy(valid, schema, folder / "valid", batches * size)
            if training.initial:
                training.initial.write(folder, lowering.INITIAL_FILES)
            if training.resume:
                _copy_checkpoint(training.resume, graph, folder)
        workers = sources.reader_workers(train_list, min(training.workers, len(self._gpus)))
        staged = lowering.Sources(train_list, valid_list, batches, size, workers)
        initial = folder if training.initial or training.resume else None
        return lowering.lower(graph, schema, training, self._nodes, staged, initial), staged

    def start(self, graph: Graph, schema: Schema, training: TrainConfig) -> HugeCTRLearner:
        with contextlib.ExitStack() as stack:
            assert self._machines
            parent = _scratch_dir(self._settings)
            with writing(parent):
                folder = Path(
                    stack.enter_context(tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=parent))
                )
            for shared in (folder, training.train.parts[0].path.absolute().parent):
                self._machines.check_shared(shared)
            program, staged = self._prepare(graph, schema, training, folder)
            self._machines.call("build", program, training.resume.step if training.resume else 0)
            sizes = training.table_sizes(graph, schema, self.gpu_count)
            learner = HugeCTRLearner(self._machines, graph, sizes, training, staged, parent)
            learner.scratch = stack.pop_all()
        return learner

    def state_layout(self, graph: Graph, schema: Schema, training: TrainConfig) -> str:
        """Optimizer dumps hold each GPU's whole workspace."""
        megabytes = [size.workspace_mb for size in training.table_sizes(graph, schema, self.gpu_count)]
        return f"hugectr on {self.gpu_count} GPUs with workspaces of {megabytes} MB"

    def load(self, model: Model) -> HugeCTRScorer:
        return HugeCTRScorer(self._hugectr, model, self._inference_gpu, self._settings)

    def dry_run(self, graph: Graph, schema: Schema, training: TrainConfig, course: ScriptOptions) -> str:
        folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=_scratch_dir(self._settings)))
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder)
            program, staged = self._prepare(graph, schema, training, folder)
            stack.pop_all()
        log.info(f"the script reads its data through {folder}; delete that folder when you are done with it")
        size, gpu = staged.eval_batch_size, self._inference_gpu
        session = lowering.session(graph, course.files, course.folder.joinpath, size, gpu, self._settings)
        evaluation = lowering.predict_arguments(staged.valid, schema, staged.eval_batches)
        scoring = (session, evaluation) if len(self._nodes) == 1 else None
        return write_script(program, course, lowering.projection_dims(graph), scoring)
