"""The HugeCTR engine behind the engine interface."""

import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema
from ctrforge.engines import EngineSettings, Purpose
from ctrforge.engines.hugectr import checks, lowering, runtime, sources
from ctrforge.engines.hugectr.calls import make
from ctrforge.engines.hugectr.script import write_script
from ctrforge.engines.interface import Course, Engine, Learner, Resume, Scorer, Training
from ctrforge.errors import EngineError, ModelError, SettingsError
from ctrforge.graph.graph import Graph
from ctrforge.log import log
from ctrforge.metrics.binary import Metrics, NonFiniteScoresError, Scored
from ctrforge.store.model import Model
from ctrforge.store.paths import read_json, writing
from ctrforge.store.weights import ModelFiles

_SCRATCH_PREFIX = "ctrforge-hugectr-"


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX) as folder:
        yield Path(folder)


def _copy_checkpoint(resume: Resume, graph: Graph, folder: Path) -> None:
    """To a local disk, as HugeCTR's MPI reader may not work on a bucket mount."""
    stored, wanted = (files.binaries(len(graph.tables)) for files in (resume.files, lowering.INITIAL_FILES))
    for name, new_name in zip(stored, wanted, strict=True):
        if (source := resume.folder / name).is_dir():
            shutil.copytree(source, folder / new_name)
        elif source.exists():
            shutil.copyfile(source, folder / new_name)


class HugeCTRLearner(Learner):
    # Each call to `fit` logs a dozen lines, and a step takes about a millisecond.
    stretch_steps = 200

    def __init__(
        self,
        hugectr: ModuleType,
        graph: Graph,
        training: Training,
        program: lowering.Program,
        staged: lowering.Sources,
    ) -> None:
        self._graph, self._staged, self._optimizer = graph, staged, training.optimizer
        # Removes the staged data.
        self.scratch = contextlib.ExitStack()
        variables: dict[str, Any] = {}
        with runtime.calling("build the model"):
            for name, call in program.definitions.items():
                variables[name] = make(call, hugectr, variables)
            self._model = variables["model"]
            for layer in program.layers:
                self._model.add(make(layer, hugectr, variables))
            self._model.compile()
            for method, files in program.loads.items():
                getattr(self._model, method)(files)
            if training.resume:  # `fit` draws from this very object, whose count no file holds
                scheduler = self._model.get_learning_rate_scheduler()
                for _ in range(training.resume.step):
                    scheduler.get_next()

    def train(self, steps: int) -> list[float]:
        with runtime.calling("train"):
            self._model.fit(**lowering.fit_arguments(steps))
            return [self._model.get_current_loss()]

    def validate(self) -> Metrics:
        with runtime.calling("evaluate"):
            for _ in range(self._staged.eval_batches):
                self._model.eval()
            found = dict(self._model.get_eval_metrics())
        if not all(map(math.isfinite, found.values())):
            raise NonFiniteScoresError("HugeCTR's validation metrics are not numbers.")
        loss = {"logloss": found["AverageLoss"]} if "AverageLoss" in found else {}
        return {"rows": self._staged.eval_batches * self._staged.eval_batch_size, "auc": found["AUC"], **loss}

    def save(self, folder: Path, files: ModelFiles) -> None:
        self._save(folder, files, states=0)

    def save_checkpoint(self, folder: Path, files: ModelFiles) -> None:
        self._save(folder, files, self._optimizer.state_count)

    def _save(self, folder: Path, files: ModelFiles, states: int) -> None:
        # HugeCTR's MPI writer neither truncates old files nor takes remote paths, hence a fresh folder.
        with _scratch() as fresh:
            with runtime.calling("save the model"):
                self._model.save_params_to_files(prefix=str(fresh / files.name))
                self._model.graph_to_json(graph_config_file=str(fresh / files.graph))
            names = checks.finish_saved_files(fresh, files, self._graph, states)
            with writing(folder):
                for name in names:
                    (folder / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(fresh / name, folder / name)

    def close(self) -> None:
        with runtime.calling("free the model"):
            del self._model
        self.scratch.close()


class HugeCTRScorer(Scorer):
    def __init__(self, hugectr: ModuleType, model: Model, gpu: int, settings: EngineSettings) -> None:
        checks.check_scoring(model)
        self._hugectr, self._model, self._gpu, self._settings = hugectr, model, gpu, settings
        self.schema = model.schema

    def score(self, data: Dataset, batch_size: int, max_batches: int | None = None) -> Iterator[Scored]:
        model, schema = self._model, self.schema
        checks.check_list_lengths(model.graph, schema, data)
        batches = min(math.ceil(data.rows / batch_size), max_batches or data.rows)
        with _scratch() as folder:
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


class HugeCTREngine(Engine):
    name = "hugectr"

    def __init__(self, settings: EngineSettings, purpose: Purpose) -> None:
        if settings.device == "cpu" or settings.kernels != "auto":
            flag = "--device cpu" if settings.device == "cpu" else "--kernels"
            raise SettingsError(f"{flag} applies to the embedded engine only. Use --engine embedded.")
        if settings.gpus and len(settings.gpus) > 1:
            raise SettingsError("--gpus: several machines are not supported yet. Give one inner list.")
        self._settings = settings
        if purpose != "rehearse":
            self._hugectr = runtime.load()
        present = runtime.visible_gpus()
        self._gpus = settings.gpus[0] if settings.gpus else tuple(range(present or 1))
        self._inference_gpu = self._gpus[0] if settings.inference_gpu is None else settings.inference_gpu
        self.gpu_count, self.device = len(self._gpus), f"GPUs {list(self._gpus)}"
        if purpose == "rehearse":
            return

        if (highest := max(*self._gpus, self._inference_gpu)) >= present:
            raise SettingsError(
                f"HugeCTR needs GPU {highest}, but the driver shows {present}. In Docker, pass `--gpus all` "
                "before the image. To use the CPU, pass --engine embedded --device cpu and leave --gpus out."
            )
        self.can_score = runtime.has_inference(self._hugectr)
        if not self.can_score and (purpose == "score" or settings.hugectr_only_flags):
            raise SettingsError(
                f"HugeCTR {getattr(self._hugectr, '__version__', '')} has no InferenceSession; "
                "23.08 was the last "
                "release with it. Score with --engine embedded, which reads the same files."
            )
        runtime.start_mpi()

    def _prepare(
        self, graph: Graph, schema: Schema, training: Training, folder: Path
    ) -> tuple[lowering.Program, lowering.Sources]:
        gpus, valid = self.gpu_count, training.valid
        checks.check_training(graph, schema, training, gpus)
        log.info(checks.memory_text(checks.memory_per_gpu(graph, schema, training, gpus)))
        batches, size = sources.evaluation_shape(valid, training.batch_size, training.max_eval_batches, gpus)
        with writing(folder):
            train_list = sources.stage(
                sources.from_row(training.train, training.rows_done), schema, folder / "train"
            )
            valid_list = sources.stage_copy(valid, schema, folder / "valid", batches * size)
            if training.initial:
                training.initial.write(folder, lowering.INITIAL_FILES)
            if training.resume:
                _copy_checkpoint(training.resume, graph, folder)
        staged = lowering.Sources(train_list, valid_list, batches, size)
        initial = folder if training.initial or training.resume else None
        return lowering.lower(graph, schema, training, self._gpus, staged, initial), staged

    def start(self, graph: Graph, schema: Schema, training: Training) -> HugeCTRLearner:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX)))
            program, staged = self._prepare(graph, schema, training, folder)
            learner = HugeCTRLearner(self._hugectr, graph, training, program, staged)
            learner.scratch = stack.pop_all()
        return learner

    def state_layout(self, graph: Graph, schema: Schema, training: Training) -> str:
        """Optimizer dumps hold each GPU's whole workspace."""
        megabytes = [size.workspace_mb for size in training.table_sizes(graph, schema, self.gpu_count)]
        return f"hugectr on {self.gpu_count} GPUs with workspaces of {megabytes} MB"

    def load(self, model: Model) -> HugeCTRScorer:
        return HugeCTRScorer(self._hugectr, model, self._inference_gpu, self._settings)

    def rehearse(self, graph: Graph, schema: Schema, training: Training, course: Course) -> str:
        folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder)
            program, staged = self._prepare(graph, schema, training, folder)
            stack.pop_all()
        log.info(f"the script reads its data through {folder}; delete that folder when you are done with it")
        size, gpu = staged.eval_batch_size, self._inference_gpu
        session = lowering.session(graph, course.files, course.folder.joinpath, size, gpu, self._settings)
        evaluation = lowering.predict_arguments(staged.valid, schema, staged.eval_batches)
        return write_script(program, course, lowering.projection_dims(graph), session, evaluation)
