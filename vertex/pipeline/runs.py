"""A pipeline's runs. Each has a folder under `runs/`, with its record and the configs of its steps."""

import datetime
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ctrforge.errors import ModelError, OutputError
from ctrforge.io.folder import Format, check_version
from ctrforge.io.output_file import replacing_file
from ctrforge.io.paths import local_path, read_json
from ctrforge.log import log
from ctrforge.store.model import METRICS_FILE
from inference.evaluation.gates import COMPARING_GATES
from inference.scoring.online import open_with_workflow
from vertex.pipeline.spec import Config, Spec

RUN_FORMAT = Format("run", 1, "run.json", OutputError)
RUNS_FOLDER = "runs"
_SHOWN_METRICS = ("auc", "logloss", "calibration", "rmse", "mae")


def _now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="microseconds")


@dataclass
class Run:
    """The record of one run. Its paths are relative to the pipeline's folder, `output`, so that can move."""

    output: str
    id: str
    date: str
    # As `Spec` gives them.
    identity: str
    design: str
    started: str = field(default_factory=_now)
    # The models that the run started from, has made, and has replaced in service.
    start: str | None = None
    model: str | None = None
    replaced: str | None = None
    has_data: bool = False
    is_finished: bool = False
    result: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, output: str, id: str) -> "Run | None":
        """The record in a run's folder, or None if the folder has none."""
        file = local_path(f"{output}/{RUNS_FOLDER}/{id}/{RUN_FORMAT.manifest_name}")
        stored = read_json(file, OutputError) if os.path.isfile(file) else {}
        if stored.get("format") != RUN_FORMAT.name:
            return None
        check_version(file, stored.get("format_version"), RUN_FORMAT)
        try:
            return cls(output, id, **{each.name: stored[each.name] for each in fields(cls)[2:]})
        except KeyError as error:
            raise OutputError(
                f"{file} is damaged: it has no {error}.", "Restore it, or move its folder away."
            ) from None

    def save(self) -> None:
        own = {name: value for name, value in asdict(self).items() if name not in ("output", "id")}
        self._write(
            RUN_FORMAT.manifest_name, {"format": RUN_FORMAT.name, "format_version": RUN_FORMAT.version, **own}
        )

    @property
    def folder(self) -> str:
        return f"{self.output}/{RUNS_FOLDER}/{self.id}"

    @property
    def data(self) -> str:
        return f"{self.folder}/data"

    def located(self, path: str | None) -> str | None:
        """The place of one of the record's paths. A model from elsewhere has its whole URL."""
        return path and (path if "://" in path else f"{self.output}/{path}")

    def relative(self, location: str) -> str:
        return location.removeprefix(f"{self.output}/")

    def config_flags(self, command: str, config: Config) -> list[str]:
        """Writes a step's config into the run's folder, and returns the flags that name it."""
        self._write(f"{command}.json", config)
        return ["--config", f"{self.folder}/{command}.json"]

    def _write(self, name: str, content: Mapping[str, Any]) -> None:
        with replacing_file(local_path(f"{self.folder}/{name}")) as stream:
            stream.write(json.dumps(content, indent=2).encode())

    def evaluate_config(self, spec: Spec, baseline: str | None) -> Config:
        """Unless a gate compares, it leaves out a baseline that reads other columns than the run's model."""
        model = str(self.located(self.model))
        if baseline and not spec.section("evaluate").keys() & set(COMPARING_GATES):
            ours, theirs = (open_with_workflow(local_path(each))[1].workflow for each in (model, baseline))
            if not {*theirs.input_columns, *theirs.labels} <= {*ours.input_columns, *ours.labels}:
                log.warning(f"{baseline} reads columns that the new model doesn't, so they are not compared")
                baseline = None
        return spec.evaluate_config(self.data, model, baseline)

    def _has_learned(self) -> bool:
        """False if a warm start has kept its first weights, which would pass any gate that compares."""
        if self.start is None:
            return True
        return (
            read_json(local_path(f"{self.located(self.model)}/{METRICS_FILE}"), ModelError)["saved_step"] > 0
        )

    def record_evaluation(self, metrics: Mapping[str, Any]) -> None:
        if not (has_learned := self._has_learned()):
            log.warning(f"training has not improved on {self.located(self.start)}, so the run does not pass")
        shown = {
            name: value for name, value in metrics.items() if name.removeprefix("baseline_") in _SHOWN_METRICS
        }
        self.result = {"passed": has_learned and metrics.get("passed", True), **shown}
        self.save()


def all_runs(output: str) -> list[Run]:
    """A pipeline's runs, oldest first."""
    folder = local_path(f"{output}/{RUNS_FOLDER}")
    names = [name for name in os.listdir(folder) if not name.startswith(".")] if folder.is_dir() else []
    return sorted(filter(None, (Run.read(output, name) for name in names)), key=lambda run: run.started)


def run_of(output: str, model: str | None) -> Run | None:
    """The run that made a model, which is given by its path within `output`."""
    parts = (model or "").split("/")
    return Run.read(output, parts[1]) if parts[0] == RUNS_FOLDER and parts[1:] else None


def new_run(
    output: str, id: str, spec: Spec, date: datetime.date, in_service: str | None, rows: Any = None
) -> Run:
    """Records a new run, which starts from the model in service if the spec asks for that and fits it."""
    run = Run(output, id, date.isoformat(), spec.on(date).identity(rows), spec.design)
    if spec.content["warm_start"] and in_service:
        earlier = run_of(output, in_service)
        if earlier and earlier.design == run.design:
            run.start = in_service
        else:
            log.info("starting from scratch, because the model in service has other features or layers")
    run.save()
    return run
