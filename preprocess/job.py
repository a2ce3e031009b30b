"""`ctrforge preprocess`: fit on the training files, then write transformed datasets and the workflow."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ctrforge import user_code
from ctrforge.cli import Command
from ctrforge.data.dataset import DATASET_FORMAT
from ctrforge.data.writer import write_dataset
from ctrforge.environment import job_id, usable_cores
from ctrforge.errors import OutputError, SettingsError, as_typed, listing
from ctrforge.log import log
from ctrforge.settings import Settings, setting, takes
from ctrforge.store.folder import Format, holds_other_files
from ctrforge.store.model import MODEL_FORMAT
from ctrforge.store.paths import local_path
from ctrforge.store.staging import commit_together, replacing_together
from preprocess.fitted import FittedWorkflow
from preprocess.presets import PRESETS
from preprocess.shuffle import shuffled
from preprocess.sources import as_sources
from preprocess.storage import WORKFLOW_FORMAT, write_workflow
from preprocess.workflow import Workflow


@dataclass(frozen=True, kw_only=True)
class PreprocessSettings(Settings):
    train: Sequence[Any] = setting(help="the files to fit on and transform: text, gzipped text or Parquet")
    valid: Sequence[Any] = setting((), help="the files to transform only")
    output: str = setting(help="the folder that gets train/, valid/ and workflow/")
    preset: Literal["criteo", "criteo-classic"] | None = setting(None, help="the recipe")
    workflow: Any = setting(
        None, help="a recipe of your own: file.py, which sets `workflow`, or file.py:name"
    )
    shuffle: bool = setting(True, help="mix the rows of each dataset")
    seed: int = setting(0, help="decides the order of the shuffled rows", minimum=0)

    def recipe(self) -> Workflow:
        if self.preset and self.workflow is None:
            return PRESETS[self.preset]
        if isinstance(self.workflow, Workflow) and not self.preset:
            return self.workflow
        if isinstance(self.workflow, str | os.PathLike) and not self.preset:
            return _load_recipe(os.fspath(self.workflow))
        raise SettingsError(f"give one recipe: either --preset ({listing(PRESETS)}) or --workflow.")


def _load_recipe(given: str) -> Workflow:
    location, name = user_code.split(given, "workflow")
    if not location.endswith(".py"):
        raise SettingsError(f"--workflow must be file.py or file.py:name, not {given!r}.")
    recipe = getattr(user_code.load(location, "--workflow", SettingsError), name, None)
    if not isinstance(recipe, Workflow):
        raise SettingsError(f"--workflow: {location} has no recipe. Add `{name} = Workflow(...)` to it.")
    return recipe


@takes(PreprocessSettings)
def preprocess(**settings: Any) -> dict[str, Any]:
    """Takes the settings of `ctrforge preprocess`, with DataFrames allowed for files.

    Returns the folders written (`train`, `valid`, `workflow`) and the counts of rows and keys.
    """
    for role in ("train", "valid"):
        given = settings.pop(role, None)
        if given is not None:
            settings[role] = given if isinstance(given, list | tuple) else [given]
    chosen = PreprocessSettings.from_values(settings)
    recipe, output = chosen.recipe(), local_path(chosen.output)
    splits = {"train": as_sources(chosen.train, "train")}
    if chosen.valid:
        splits["valid"] = as_sources(chosen.valid, "valid")

    formats = {"workflow": WORKFLOW_FORMAT, **dict.fromkeys(splits, DATASET_FORMAT)}
    _check_output(output, formats)
    with (
        ThreadPoolExecutor(usable_cores()) as pool,
        replacing_together(output, formats, job_id()) as stagings,
    ):
        log.info("fitting on %s", listing(source.name for source in splits["train"]))
        fitted = FittedWorkflow.fit(recipe, splits["train"], pool)
        entries = {"workflow": write_workflow(stagings["workflow"], fitted)}
        fingerprint = entries["workflow"]["fingerprint"]
        for number, (name, sources) in enumerate(splits.items()):
            log.info("writing %s", output / name)
            tables = fitted.transform(sources, pool)
            if chosen.shuffle:
                tables = shuffled(tables, np.random.default_rng([chosen.seed, number]), stagings[name].path)
            entries[name] = write_dataset(stagings[name], tables, fitted.schema, fingerprint)
        commit_together(stagings, entries)

    if "valid" not in splits and (output / "valid").exists():
        log.warning("%s is left from an earlier run, and fits only that run's workflow.", output / "valid")
    return {
        **{name: as_typed(output / name) for name in [*splits, "workflow"]},
        **{f"{name}_rows": entries[name]["rows"] for name in splits},
        "keys": sum(slot.size for slot in fitted.schema.slots),
    }


def _check_output(output: Path, formats: Mapping[str, Format]) -> None:
    if os.path.exists(output / MODEL_FORMAT.manifest_name) and os.path.exists(output / "workflow"):
        raise OutputError(f"{output} holds a model, whose workflow would be lost. Choose another --output.")
    for name, format in formats.items():
        if holds_other_files(output / name, format):
            raise OutputError(
                f"{output / name} holds files that ctrforge did not write. "
                "Move them away, or choose another --output."
            )


command = Command("preprocess", "Turn raw click logs into datasets.", PreprocessSettings, preprocess)
