"""The HugeCTR engine behind the engine interface."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from ctrforge.data.schema import Schema
from ctrforge.engines.hugectr import checks, lowering, runtime, sources
from ctrforge.engines.hugectr.learner import HugeCTRLearner
from ctrforge.engines.hugectr.machines import Machines
from ctrforge.engines.hugectr.rewriting import rewritten
from ctrforge.engines.hugectr.scorer import HugeCTRScorer
from ctrforge.engines.hugectr.scratch import SCRATCH_PREFIX, scratch_root
from ctrforge.engines.hugectr.script import write_script
from ctrforge.engines.interface import Engine, Resume, ScriptOptions, TrainConfig
from ctrforge.engines.settings import EngineSettings, Purpose
from ctrforge.errors import NoGpuError, SettingsError
from ctrforge.graph.graph import Graph
from ctrforge.io.paths import writing
from ctrforge.log import log
from ctrforge.metrics.stream import Metrics
from ctrforge.runtime.launch import Launch, find_launch, mpi_world
from ctrforge.store.model import FreshModel, Model
from ctrforge.store.weights import ModelFiles, write_table


def _copy_checkpoint(resume: Resume, graph: Graph, folder: Path) -> None:
    """Copies a checkpoint to a local folder, as HugeCTR's MPI reader may not work on a bucket mount."""
    stored, wanted = (files.binaries(len(graph.tables)) for files in (resume.files, lowering.INITIAL_FILES))
    for name, new_name in zip(stored, wanted, strict=True):
        if (source := resume.folder / name).is_dir():
            shutil.copytree(source, folder / new_name)
        elif source.exists():
            shutil.copyfile(source, folder / new_name)
    # Drops any calibration layer, whose weights follow those of the network that trains.
    os.truncate(folder / lowering.INITIAL_FILES.dense, 4 * graph.dense_parameter_count)


def _check_launch(launch: Launch, machines: int) -> None:
    """Refuses a launch that does not have exactly one MPI process for each machine in --gpus."""
    if launch.count > 1 and launch.by != "mpirun":
        raise SettingsError(
            f"HugeCTR spans machines under mpirun only, not {launch.by}.", "Use --engine embedded."
        )
    if launch.count != machines:
        raise SettingsError(
            f"--gpus lists {machines} machines, and HugeCTR needs one process on each, not {launch.count}.",
            f"Start it with `mpirun -n {machines}`, or correct --gpus.",
        )


class HugeCTREngine(Engine):
    """The engine that runs on NVIDIA's `hugectr` module."""

    name = "hugectr"
    frozen_tables_have_state = True

    def __init__(self, settings: EngineSettings, purpose: Purpose) -> None:
        checks.check_settings(settings)
        self._settings = settings
        self._machines: Machines | None = None
        self._has_whole_attention = False  # a dry run's script is for release 23.08
        if purpose != "dry_run":
            self._hugectr = runtime.load()
        present = runtime.visible_gpus()
        launch = find_launch() if purpose == "train" else Launch()
        self._nodes = settings.gpus or (tuple(range(present or 1)),) * launch.count
        if purpose != "dry_run":
            _check_launch(launch, len(self._nodes))
        if len(set(map(len, self._nodes))) > 1:
            raise SettingsError(
                "HugeCTR needs as many GPUs on each machine as on the first.", "Correct --gpus."
            )
        self._gpus = self._nodes[launch.index]
        self.is_leader = launch.index == 0
        self._inference_gpu = self._gpus[0] if settings.inference_gpu is None else settings.inference_gpu
        self.gpu_count = sum(map(len, self._nodes))
        self.device = f"GPUs {list(map(list, self._nodes))}"
        if purpose != "dry_run":
            self._start_up(launch, present, purpose)

    def _start_up(self, launch: Launch, present: int, purpose: Purpose) -> None:
        """Checks the GPUs and the release against the settings, and connects the machines."""
        settings = self._settings
        highest = max(*self._gpus, self._inference_gpu)
        if highest >= present:
            remedy = "Correct --gpus" if present else "In Docker, pass `--gpus all` before the image"
            raise (SettingsError if present else NoGpuError)(
                f"HugeCTR needs GPU {highest}, but the driver shows {present}.",
                f"{remedy}. To use the CPU, pass --engine embedded --device cpu and leave --gpus out.",
            )
        self.can_score = runtime.has_inference(self._hugectr)
        self._has_whole_attention = not self.can_score  # release 23.09 changed both
        scoring_flags = set(settings.hugectr_only_flags) - {"--scratch_dir"}
        if not self.can_score and (purpose == "score" or scoring_flags):
            raise SettingsError(
                f"HugeCTR {getattr(self._hugectr, '__version__', '')} has no InferenceSession; "
                "23.08 was the last release with it.",
                "Score with --engine embedded, which reads the same files.",
            )
        runtime.start_mpi()
        self._machines = Machines(self._hugectr, mpi_world() if launch.count > 1 else None)
        # InferenceSession is not made for a process that is one of several.
        self.can_score &= launch.count == 1

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if self.is_leader and self._machines:
            self._machines.stop_followers()

    def follow(self) -> None:
        assert self._machines
        self._machines.follow()

    def _prepare(
        self, graph: Graph, schema: Schema, training: TrainConfig, folder: Path
    ) -> tuple[lowering.ModelCalls, lowering.StagedData]:
        """Checks the run, stages its data and weights in `folder`, and returns the calls that build it."""
        gpus, valid = self.gpu_count, training.valid
        checks.check_training(graph, schema, training, gpus)
        if self._has_whole_attention:
            checks.check_whole_attention(graph)
        graph = rewritten(graph, self._has_whole_attention)
        log.info(checks.memory_text(checks.memory_per_gpu(graph, schema, training, gpus)))
        batches, size = sources.evaluation_shape(valid, training.eval_rows, training.max_eval_batches, gpus)
        with writing(folder):
            train_list = sources.stage(
                sources.from_row(training.train, training.rows_done), schema, folder / "train"
            )
            valid_list = sources.stage_copy(valid, schema, folder / "valid", batches * size)
            if training.initial:
                training.initial.write(folder, lowering.INITIAL_FILES)
            if not training.resume:
                for position, rows in training.initial_rows.items():
                    table_folder = folder / lowering.INITIAL_FILES.table(position)
                    write_table(table_folder, rows.keys, rows.slots, [rows.vectors])
            if training.resume:
                _copy_checkpoint(training.resume, graph, folder)
        workers = sources.reader_workers(train_list, min(training.workers, len(self._gpus)))
        staged = lowering.StagedData(train_list, valid_list, batches, size, workers)
        initial = folder if training.initial or training.initial_rows or training.resume else None
        return lowering.lower(graph, schema, training, self._nodes, staged, initial), staged

    def start(self, graph: Graph, schema: Schema, training: TrainConfig) -> HugeCTRLearner:
        with contextlib.ExitStack() as stack:
            assert self._machines
            parent = scratch_root(self._settings)
            with writing(parent):
                temporary = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent)
            folder = Path(stack.enter_context(temporary))
            data_folders = dict.fromkeys(part.path.absolute().parent for part in training.train.parts)
            for shared in (folder, *data_folders):
                self._machines.check_shared(shared)
            calls, staged = self._prepare(graph, schema, training, folder)
            self._machines.call("build", calls, training.resume.step if training.resume else 0)
            sizes = training.table_sizes(graph, schema, self.gpu_count)

            def measure_saved(root: Path, files: ModelFiles) -> Metrics:
                scorer = self.load(FreshModel(root, files, schema, training.train.provenance))
                gpus = self.gpu_count  # the scorer has one GPU, and so takes one GPU's share of a batch
                return scorer.measure(
                    training.valid, staged.eval_batch_size // gpus, staged.eval_batches * gpus
                )

            learner = HugeCTRLearner(
                self._machines,
                graph,
                sizes,
                training,
                staged,
                parent,
                measure_saved if self.can_score else None,
            )
            learner.scratch = stack.pop_all()
        return learner

    def state_layout(self, graph: Graph, schema: Schema, training: TrainConfig) -> str:
        """Names the GPU count and the workspaces, because HugeCTR's optimizer dumps are laid out by both."""
        megabytes = [size.workspace_mb for size in training.table_sizes(graph, schema, self.gpu_count)]
        return f"hugectr on {self.gpu_count} GPUs with workspaces of {megabytes} MB"

    def load(self, model: Model) -> HugeCTRScorer:
        return HugeCTRScorer(self._hugectr, model, self._inference_gpu, self._settings)

    def dry_run(self, graph: Graph, schema: Schema, training: TrainConfig, options: ScriptOptions) -> str:
        folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=scratch_root(self._settings)))
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder)
            calls, staged = self._prepare(graph, schema, training, folder)
            stack.pop_all()
        log.info(f"the script reads its data through {folder}; delete that folder when you are done with it")
        size, gpu = staged.eval_batch_size, self._inference_gpu
        session = lowering.session(graph, options.files, options.folder.joinpath, size, gpu, self._settings)
        evaluation = lowering.predict_arguments(staged.valid, schema, staged.eval_batches)
        scoring = (session, evaluation) if len(self._nodes) == 1 else None
        return write_script(calls, options, lowering.projection_dims(graph), scoring)
