"""A pipeline's spec, and the config that it gives each step of a run."""

import datetime
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ctrforge.errors import SettingsError, listing, setting_suggestion
from ctrforge.flags import read_mapping
from ctrforge.io.config_file import unique_keys
from ctrforge.settings import converted
from ctrforge.store.model import WORKFLOW_FOLDER
from inference.evaluation.gates import COMPARING_GATES
from preprocess.readers.calendar import find_zone
from preprocess.settings import FEATURE_FLAGS
from preprocess.workflow.joins import split_join_flag
from trainer.settings import TrainSettings
from vertex.pipeline.dates import with_date
from vertex.pipeline.inputs import checksums

Config = dict[str, Any]

# Each section, with the keys that the pipeline supplies.
_SECTIONS = {
    "preprocess": ("output", "extend"),
    "train": (
        "train_data",
        "valid_data",
        "model_dir",
        "checkpoint_dir",
        "tensorboard_dir",
        "restart",
        "dry_run",
    ),
    "tune": ("output", "flags"),
    "auto": ("model_dir", "restart"),
    "evaluate": ("model_dir", "baseline", "baseline_column", "report", "result_file"),
    "deploy": ("model_dir", "model", "evaluation", "project", "region", "api_endpoint", "dry_run"),
    "machines": (),
}
_OPTIONS: dict[str, tuple[Any, Any]] = {
    "warm_start": (bool, False),
    "keep_runs": (int, 7),
    "time_zone": (str, "UTC"),
}
# The keys of `preprocess` that define a workflow, and that a warm start has no use for.
_RECIPE_KEYS = (
    *("label", "preset", "workflow", "positive", "regression", "regression_labels"),
    *("vocabularies", "engine", "nvtabular_python"),
    *(
        "categorical",
        "continuous",
        "multi_hot",
        "time",
        "drop",
        "list_separator",
        "time_zone",
        "sequence_length",
        *FEATURE_FLAGS,
    ),
)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _with_underscores(mapping: Any, place: str) -> Config:
    if not isinstance(mapping, dict | None):
        raise SettingsError(f"{place} must be a mapping of settings, with one `name: value` on each line.")
    return unique_keys(((str(key).replace("-", "_"), value) for key, value in (mapping or {}).items()), place)


@dataclass(frozen=True)
class Spec:
    """A spec as JSON data. Its sections hold the config keys of the commands that they are named for."""

    content: Mapping[str, Any]

    @classmethod
    def read(cls, file: str) -> "Spec":
        """Reads a spec's file, and checks its outline. Each step's own checks are left to its command."""
        given = _with_underscores(
            read_mapping(file, "hold sections such as `preprocess:` and `train:`"), file
        )
        content: Config = {name: default for name, (_, default) in _OPTIONS.items()}
        for name, value in given.items():
            if name in _OPTIONS:
                content[name] = converted(value, _OPTIONS[name][0], f"{file}: {name}")
            elif name in _SECTIONS:
                section = _with_underscores(value, f"{file}: `{name}`")
                content[name] = {key: each for key, each in section.items() if each is not None}
                for key in content[name].keys() & set(_SECTIONS[name]):
                    raise SettingsError(f"{file}: the pipeline supplies `{key}` in `{name}`. Leave it out.")
            else:
                known = [*_SECTIONS, *_OPTIONS]
                raise SettingsError(
                    f"{file}: there is no section {name!r}.{setting_suggestion(name, known)}",
                    f"Choose from {listing(known)}.",
                )
        spec = cls(json.loads(json.dumps(content, default=str)))
        if problem := spec._problem():
            raise SettingsError(f"{file}: {problem}")
        return spec

    def _problem(self) -> str | None:
        find_zone(self.content["time_zone"], "time_zone")
        sources = self.reading
        if self.content["keep_runs"] < 1:
            return "keep_runs must be at least 1."
        if self.trainer == "auto" and self.content.keys() & {"train", "tune"}:
            return "`auto` takes the place of `train` and `tune`. Give one or the other."
        if self.content["warm_start"] and (self.trainer == "auto" or "init_from" in self.section("train")):
            return "warm_start goes with neither `auto` nor `init_from`. Leave one of them out."
        if "train" not in sources:
            return "`preprocess` has no `train`. Name the raw files there."
        if (
            self.trainer != "auto"
            and not sources.keys() & {"valid", "valid_fraction"}
            and sources.get("preset") != "ncf"
        ):
            return "`preprocess` has no rows for validation. Give it `valid` or `valid_fraction`."
        needs_raw = self.trainer == "auto" or self.section("evaluate").keys() & set(COMPARING_GATES)
        if needs_raw and not self._raw_evaluation_data:
            return "`evaluate` needs raw rows of its own. Give it `data`, or give `preprocess` a `valid`."
        return None

    def section(self, name: str) -> Config:
        return dict(self.content.get(name, {}))

    @property
    def reading(self) -> Config:
        """The keys that say which raw rows to read, and how. They may stand in `preprocess` or in `auto`."""
        return self.section("preprocess") | self.section("auto")

    @property
    def trainer(self) -> str:
        """The command that makes the model: "auto", "tune" or "train"."""
        return next((name for name in ("auto", "tune") if name in self.content), "train")

    def date_of_run(self, given: str | None) -> datetime.date:
        """The date that is given as text, or else today's in the spec's time zone."""
        try:
            today = datetime.datetime.now(find_zone(self.content["time_zone"], "time_zone")).date()
            return datetime.date.fromisoformat(given) if given else today
        except ValueError:
            raise SettingsError(f"--date must be a date such as 2026-05-31, not {given!r}.") from None

    def on(self, date: datetime.date) -> "Spec":
        """The spec with a run's date filled in."""
        return Spec(with_date(dict(self.content), date))

    def identity(self, rows: Any = None) -> str:
        """A hash of all that decides the model of a run. `rows` stands for the content of its raw files."""
        sections = [self.section(name) for name in ("preprocess", "train", "tune", "auto")]
        return _digest([sections, list(map(checksums, sections)), self.content["warm_start"], rows])

    @property
    def design(self) -> str:
        """A hash of the features and the model, which a warm start must share with the earlier run."""
        recipe = {key: value for key, value in self.section("preprocess").items() if key in _RECIPE_KEYS}
        joins = self.section("preprocess").get("join", [])
        keys = [split_join_flag(str(each))[1] for each in (joins if isinstance(joins, list) else [joins])]
        settings = {option.name for option in TrainSettings.options()} - {"model", "model_args"}
        return _digest(
            [
                recipe,
                keys,
                [checksums(self.section(name)) for name in ("preprocess", "train")],
                {key: value for key, value in self.section("train").items() if key not in settings},
            ]
        )

    def preprocess_config(self, start: str | None) -> Config:
        """`start` is the folder of the model that a warm start begins with."""
        config = self.section("preprocess")
        if not start:
            return config
        kept = {key: value for key, value in config.items() if key not in _RECIPE_KEYS}
        return {**kept, "workflow": f"{start}/{WORKFLOW_FOLDER}", "extend": True}

    def training_config(self, data: str, start: str | None) -> Config:
        """The config of `auto`, or else of `train`, which the trials of `tune` run too."""
        if self.trainer == "auto":
            return self.reading
        warm = {"init_from": start} if start else {}
        return {**self.section("train"), "train_data": f"{data}/train", "valid_data": f"{data}/valid", **warm}

    @property
    def _raw_evaluation_data(self) -> Any:
        return self.section("evaluate").get("data") or self.reading.get("valid")

    def evaluate_config(self, data: str, model: str, baseline: str | None) -> Config:
        """Without a `baseline`, as in the first run, the gates that compare are left out."""
        config = {
            **self.section("evaluate"),
            "model_dir": model,
            "data": self._raw_evaluation_data or f"{data}/valid",
        }
        if not self.section("evaluate").get("data") and self._raw_evaluation_data:
            kept = self.reading.keys() & {"encoding", "on_bad_rows"}
            config = {key: self.reading[key] for key in kept} | config
        if baseline and self._raw_evaluation_data:
            return {**config, "baseline": baseline}
        return {key: value for key, value in config.items() if key not in COMPARING_GATES}
