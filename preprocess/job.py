"""`ctrforge preprocess`: fit on the training files, then write transformed datasets and the workflow."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.cli import Command
from ctrforge.data.dataset import DATASET_FORMAT
from ctrforge.data.writer import write_dataset
from ctrforge.errors import OutputError, SettingsError, as_typed
from ctrforge.io.folder import Format, holds_other_files
from ctrforge.io.paths import is_on_mount, local_path
from ctrforge.io.scratch import local_scratch
from ctrforge.io.staging import Staging, commit_together, replacing_together
from ctrforge.log import log
from ctrforge.runtime.environment import job_id, usable_cores
from ctrforge.settings import takes
from ctrforge.store.model import MODEL_FORMAT, WORKFLOW_FORMAT
from preprocess.execution import summary
from preprocess.execution.fit import extend, fit
from preprocess.execution.raw_dataset import BlockParser, RawDataset, read_options_for
from preprocess.execution.roles import infer_workflow
from preprocess.execution.shuffle import shuffled
from preprocess.execution.spill import read_tables, write_tables
from preprocess.execution.split import split
from preprocess.execution.transform import transformed
from preprocess.execution.workers import Workers, workers
from preprocess.memory import Budget, parse_limit, release_memory
from preprocess.nvt.engine import fit_on_nvtabular
from preprocess.nvt.vocabularies import with_vocabularies
from preprocess.ranking import ranking_sources
from preprocess.readers.block import matches
from preprocess.readers.sources import Source, as_sources
from preprocess.recipes import adjusted, find_recipe, is_for_ranking
from preprocess.settings import PreprocessSettings
from preprocess.workflow.definition import Workflow
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.storage import fingerprint, write_workflow

_MOST_IN_A_CLUSTER = 256


@takes(PreprocessSettings)
def preprocess(**settings: Any) -> dict[str, Any]:
    """Takes the settings of `ctrforge preprocess`, with DataFrames allowed for files.

    Returns the folders written (`train`, `valid`, `workflow`), the counts of rows and keys, and `columns`.
    """
    chosen = PreprocessSettings.from_values(settings)
    recipe, output = find_recipe(chosen), local_path(chosen.output)
    sources = {
        name: as_sources(getattr(chosen, name), name) for name in ("train", "valid") if getattr(chosen, name)
    }
    if is_for_ranking(chosen, recipe):
        known = recipe.workflow if isinstance(recipe, FittedWorkflow) else None
        workflow, sources = ranking_sources(chosen, sources, known)
        recipe, chosen = recipe or workflow, replace(chosen, names=(), separator=None, split_by=None)
    datasets = [*sources, *(["valid"] if chosen.valid_fraction else [])]
    formats = {"workflow": WORKFLOW_FORMAT, **dict.fromkeys(datasets, DATASET_FORMAT)}
    _check_output(output, formats)
    count = chosen.num_workers or (_MOST_IN_A_CLUSTER if chosen.scheduler else usable_cores())
    budget = Budget.of(parse_limit(chosen.memory_limit) if chosen.memory_limit else None, count)
    scheduler = chosen.scheduler if chosen.engine == "embedded" else None

    # Only one job at a time is given an output, so a job may clear what any earlier one left there.
    owner = "a Vertex AI job" if job_id() else None

    with (
        replacing_together(output, formats, owner) as stagings,
        workers(budget.workers, scheduler) as pool,
    ):
        entries, result = _run(chosen, recipe, sources, stagings, pool, budget)
        commit_together(stagings, entries)

    if chosen.split_by and chosen.valid_fraction:
        share = result["valid_rows"] / (result["train_rows"] + result["valid_rows"])
        if share > 1.5 * chosen.valid_fraction:
            log.warning(f"{share:.0%} of the rows are held out, because those of one time stay together.")
    for name in {"train", "valid"} - set(datasets):
        if (output / name).exists() and not (isinstance(recipe, FittedWorkflow) and not chosen.extend):
            log.warning("%s is left from an earlier run, and fits only that run's workflow.", output / name)
    return {**{name: as_typed(output / name) for name in [*datasets, "workflow"]}, **result}


def _run(
    settings: PreprocessSettings,
    recipe: Workflow | FittedWorkflow | None,
    sources: Mapping[str, list[Source]],
    stagings: Mapping[str, Staging],
    pool: Workers,
    budget: Budget,
) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Returns each folder's manifest, and what the result says of them."""
    with _scratch(settings, stagings["workflow"]) as scratch:
        workflow = recipe.workflow if isinstance(recipe, FittedWorkflow) else recipe
        workflow = adjusted(workflow or infer_workflow(settings, sources["train"], pool), settings)
        rows = _rows(settings, workflow, sources, pool, scratch)
        fitted = _fit(settings, recipe, workflow, rows, budget, scratch)
        entries = {"workflow": write_workflow(stagings["workflow"], fitted)}
        for number, name in enumerate(rows):
            release_memory()
            log.info("writing %s", stagings[name].root)
            tables = transformed(fitted, rows[name], budget, scratch)
            # A ranking's candidates must stay behind their held-out item.
            if settings.shuffle and (workflow.task, name) != ("ranking", "valid"):
                tables = shuffled(
                    tables, np.random.default_rng([settings.seed, number]), scratch, fitted.schema.columns
                )
            file_rows = None
            if settings.output_files:
                tables, file_rows = _counted(tables, settings.output_files, scratch / f"{name}.arrow")
            stamp = entries["workflow"]["fingerprint"]
            entries[name] = write_dataset(
                stagings[name], tables, fitted.schema, stamp, file_rows, workflow.kept_columns
            )
            entries[name]["workflow_ancestors"] = list(fitted.ancestors)
        columns = summary.describe_columns(fitted, {name: each.stats for name, each in rows.items()})
        if "valid" in entries:
            shares = {name: column["unseen"] for name, column in columns.items()}
            entries["valid"]["unseen"] = {name: share for name, share in shares.items() if share is not None}
        read_once = [each for each in rows.values() if not each.parser.takes_held_out]
        return entries, {
            **{f"{name}_rows": entries[name]["rows"] for name in rows},
            **(
                {"skipped_rows": sum(each.stats.skipped for each in read_once)}
                if settings.on_bad_rows == "skip"
                else {}
            ),
            "keys": sum(slot.size for slot in fitted.schema.slots),
            "columns": columns,
        }


@contextlib.contextmanager
def _scratch(settings: PreprocessSettings, staging: Staging) -> Iterator[Path]:
    """A folder for parsed blocks, the shuffle's piles and other spills. They can outweigh the output."""
    # NVTabular's workers on other machines read their input from it.
    is_shared = settings.engine == "nvtabular" and settings.scheduler
    if is_on_mount(staging.path) and not is_shared:
        with local_scratch() as folder:
            yield folder
    else:
        # Inside a staging folder, so that what a killed run leaves is cleared away with that.
        with tempfile.TemporaryDirectory(dir=staging.path) as name:
            yield Path(name).absolute()


def _rows(
    settings: PreprocessSettings,
    workflow: Workflow,
    sources: Mapping[str, list[Source]],
    pool: Workers,
    scratch: Path,
) -> dict[str, RawDataset]:
    time_column = settings.split_by
    for position in matches(workflow.columns, time_column) if time_column else ():
        time_column = workflow.columns[position]
    reading = read_options_for(workflow, settings.on_bad_rows == "skip", time_column)
    rows: dict[str, RawDataset] = {}
    for name, own in sources.items():
        rows[name] = RawDataset(own, BlockParser(reading, workflow, time_column), pool, rows.get("train"))
    if settings.valid_fraction:
        rows["train"], rows["valid"] = split(rows["train"], settings.valid_fraction, settings.seed, scratch)
    return rows


def _fit(
    settings: PreprocessSettings,
    recipe: Workflow | FittedWorkflow | None,
    workflow: Workflow,
    rows: Mapping[str, RawDataset],
    budget: Budget,
    scratch: Path,
) -> FittedWorkflow:
    if isinstance(recipe, FittedWorkflow) and not settings.extend:
        return replace(recipe, workflow=workflow)
    log.info("fitting on %s", rows["train"].name)
    if isinstance(recipe, FittedWorkflow):
        return extend(replace(recipe, workflow=workflow), fingerprint(recipe), rows["train"], budget, scratch)
    if settings.engine == "nvtabular":
        return fit_on_nvtabular(workflow, rows["train"], settings, scratch)
    start = (
        with_vocabularies(workflow, local_path(settings.vocabularies))
        if settings.vocabularies
        else FittedWorkflow(workflow, {})
    )
    return fit(start, rows["train"], budget, scratch)


def _counted(tables: Iterator[pa.Table], files: int, spill: Path) -> tuple[Iterator[pa.Table], list[int]]:
    """The same rows, and how many go into each file."""
    total = 0
    with write_tables([spill]) as write:
        for table in tables:
            write([table])
            total += len(table)
    if total < files:
        raise SettingsError(f"--output_files is {files}, but a dataset has only {total} rows. Lower it.")
    return read_tables(spill), [(total + number) // files for number in reversed(range(files))]


def _check_output(output: Path, formats: Mapping[str, Format]) -> None:
    if os.path.exists(output / MODEL_FORMAT.manifest_name) and os.path.exists(output / "workflow"):
        raise OutputError(f"{output} holds a model, whose workflow would be lost. Choose another --output.")
    for name, format in formats.items():
        if holds_other_files(output / name, format):
            raise OutputError(
                f"{output / name} holds files that ctrforge did not write. "
                "Move them away, or choose another --output."
            )


class _PreprocessCommand(Command):
    def render(self, result: Mapping[str, Any]) -> str:
        rest = {name: value for name, value in result.items() if name != "columns"}
        return f"{summary.table(result['columns'])}\n\n{super().render(rest)}"


command = _PreprocessCommand("preprocess", "Turn raw tables into datasets.", PreprocessSettings, preprocess)
