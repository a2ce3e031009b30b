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
from ctrforge.io.bigquery import reading_once
from ctrforge.io.folder import Format, holds_other_files
from ctrforge.io.ownership import check_inputs_survive
from ctrforge.io.paths import is_on_mount, local_path
from ctrforge.io.scratch import local_scratch
from ctrforge.io.staging import Staging, commit_together, replacing_together
from ctrforge.log import log
from ctrforge.runtime.environment import job_id, usable_cores
from ctrforge.settings import takes
from ctrforge.store.model import MODEL_FORMAT, WORKFLOW_FORMAT
from preprocess.execution import summary
from preprocess.execution.fit import extend, fit, with_learned_lengths
from preprocess.execution.known_values import read_known_values, warn_of_unmatched_values
from preprocess.execution.raw_dataset import BlockParser, RawDataset, read_options_for
from preprocess.execution.roles import infer_workflow, label_options
from preprocess.execution.shuffle import shuffled
from preprocess.execution.spill import read_tables, write_tables
from preprocess.execution.split import split
from preprocess.execution.transform import transformed
from preprocess.execution.weighting import (
    check_can_downsample,
    downsampled,
    sampling_weight_column,
    with_weight_if_present,
)
from preprocess.execution.workers import Workers, start_workers
from preprocess.feature_flags import (
    check_columns_of_log,
    flagged_sequences,
    with_flagged_features,
    with_newer_tables,
)
from preprocess.memory import Budget, parse_limit, release_memory
from preprocess.nvt.engine import fit_on_nvtabular
from preprocess.nvt.vocabularies import with_vocabularies
from preprocess.ranking import ranking_sources
from preprocess.readers.block import matches
from preprocess.readers.headers import column_names, parts_of_table, whole_names
from preprocess.readers.sources import Source, as_sources, log_files_read
from preprocess.recipes import find_recipe, is_for_ranking, retention_for, with_overrides
from preprocess.settings import FEATURE_FLAGS, PreprocessSettings
from preprocess.workflow.definition import Workflow
from preprocess.workflow.encoders import TargetEncoding
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.joins import read_join_flags
from preprocess.workflow.lineage import count_evicted, describe_lineage
from preprocess.workflow.storage import fingerprint, write_workflow

# How many partitions a Dask cluster works on at a time, at most, unless --num_workers says otherwise.
_MAX_DASK_PARTITIONS = 256


@takes(PreprocessSettings)
@reading_once()
def preprocess(**settings: Any) -> dict[str, Any]:
    """Fits a workflow on raw training data, and writes the transformed datasets and the fitted workflow.

    This is `ctrforge preprocess` in Python. `train` and `valid` may also be DataFrames or Arrow tables, and
    `workflow` may be a `Workflow`. Earlier output is replaced only once all new output is complete.

    Returns:
        A dict with the folders written (`train`, `valid`, `workflow`), their sizes (`train_rows`,
            `valid_rows`), the total number of categorical ids (`keys`), and a summary of each feature
            (`columns`). `files_read` counts the raw files that had rows, unless all input was in memory.
            With `on_bad_rows="skip"`, the dict also has `skipped_rows`.
            If the run extends a workflow with `evict_after`, `evicted` counts the values that lost their ids.

    Raises:
        SettingsError: If a setting or the workflow's definition is wrong.
        DataError: If a raw file or one of its values can't be used.
        OutputError: If the output can't be written.
    """
    chosen = PreprocessSettings.from_values(settings)
    recipe = find_recipe(chosen)
    output = local_path(chosen.output)
    sources = _sources_of(chosen)
    inputs = [source.content for group in sources.values() for source in group]
    if is_for_ranking(chosen, recipe):
        known = recipe.workflow if isinstance(recipe, FittedWorkflow) else None
        workflow, sources = ranking_sources(chosen, sources, known)
        recipe = recipe or workflow
        # The pairs have been read and split, so these settings have done their work.
        chosen = replace(chosen, names=(), separator=None, split_by=None)
    datasets = [*sources, *(["valid"] if chosen.valid_fraction else [])]
    formats = {"workflow": WORKFLOW_FORMAT, **dict.fromkeys(datasets, DATASET_FORMAT)}
    _check_output(output, formats, [file for file in inputs if isinstance(file, Path)])
    count = chosen.num_workers or (_MAX_DASK_PARTITIONS if chosen.scheduler else usable_cores())
    budget = Budget.of(parse_limit(chosen.memory_limit) if chosen.memory_limit else None, count)
    scheduler = chosen.scheduler if chosen.engine == "embedded" else None

    # Only one job at a time is given an output, so a job may clear what any earlier one left there.
    owner = "a Vertex AI job" if job_id() else None

    with (
        replacing_together(output, formats, owner) as stagings,
        start_workers(budget.workers, scheduler) as pool,
    ):
        entries, result = _fit_and_write(chosen, recipe, sources, stagings, pool, budget)
        commit_together(stagings, entries)

    if chosen.split_by and chosen.valid_fraction:
        fraction = result["valid_rows"] / (result["train_rows"] + result["valid_rows"])
        if fraction > 1.5 * chosen.valid_fraction:
            log.warning(f"{fraction:.0%} of the rows are held out, because those of one time stay together.")
    has_new_workflow = chosen.extend or not isinstance(recipe, FittedWorkflow)
    for name in {"train", "valid"} - set(datasets):
        if has_new_workflow and (output / name).exists():
            log.warning("%s is left from an earlier run, and fits only that run's workflow.", output / name)
    return {**{name: as_typed(output / name) for name in [*datasets, "workflow"]}, **result}


def planned_workflow(settings: Mapping[str, Any]) -> tuple[Workflow, bool]:
    """The workflow that `preprocess` would use with these settings, and whether it is already fitted."""
    chosen = PreprocessSettings.from_values({**settings, "output": os.curdir})
    recipe = find_recipe(chosen)
    if isinstance(recipe, FittedWorkflow):
        return recipe.workflow, True
    with start_workers(Budget.of(None, chosen.num_workers or usable_cores()).workers) as pool:
        return _workflow_for(chosen, recipe, _sources_of(chosen), pool)[0], False


def _sources_of(settings: PreprocessSettings) -> dict[str, list[Source]]:
    given = {"train": settings.train, "valid": settings.valid}
    return {name: as_sources(paths, name, settings.encoding) for name, paths in given.items() if paths}


def _fit_and_write(
    settings: PreprocessSettings,
    recipe: Workflow | FittedWorkflow | None,
    sources: Mapping[str, list[Source]],
    stagings: Mapping[str, Staging],
    pool: Workers,
    budget: Budget,
) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Fits the workflow, and writes it and the datasets into their staging folders.

    Returns the entries of each folder's manifest, and the counts for the result of `preprocess`.
    """
    with _scratch_folder(settings, stagings["workflow"]) as scratch:
        workflow, sources = _workflow_for(settings, recipe, sources, pool)
        if settings.negative_rate:
            check_can_downsample(workflow)
        datasets = _raw_datasets(settings, workflow, sources, pool, scratch)
        fitted = _fit(settings, recipe, workflow, datasets, budget, scratch)
        entries = {"workflow": write_workflow(stagings["workflow"], fitted)}
        workflow_fingerprint = entries["workflow"]["fingerprint"]
        for number, (name, dataset) in enumerate(datasets.items()):
            release_memory()
            log.info("writing %s", stagings[name].root)
            as_read = dataset.parser.workflow or workflow  # validation files may lack the weight column
            schema = replace(fitted.schema, weight=as_read.weight)
            tables = transformed(replace(fitted, workflow=as_read), dataset, budget, scratch)
            # Only after the fit. Otherwise values seen with a click would pass --freq_threshold more often.
            rate = settings.negative_rate if name == "train" and settings.negative_rate != 1 else None
            if rate and len(schema.labels) > 1:
                schema = replace(schema, weight=sampling_weight_column(workflow))
            if rate:
                tables = downsampled(tables, schema, rate, settings.seed)
            uncorrected_rate = rate if len(schema.labels) == 1 else None
            # In validation data for ranking, each held-out item must stay in front of its negatives.
            if settings.shuffle and (workflow.task, name) != ("ranking", "valid"):
                random = np.random.default_rng([settings.seed, number])
                tables = shuffled(tables, random, scratch, schema.columns, budget.workers)
            file_rows = None
            if settings.output_files:
                tables, file_rows = _rows_per_file(tables, settings.output_files, scratch / f"{name}.arrow")
            entries[name] = write_dataset(
                stagings[name],
                tables,
                schema,
                workflow_fingerprint,
                file_rows,
                workflow.kept_columns,
                uncorrected_rate,
                budget.workers,
            )
            summary.report_missing_labels(entries[name], name, dataset.name)
            entries[name].update(describe_lineage(fitted, stagings[name].path))
        evictions = (
            {"evicted": count_evicted(fitted)} if settings.extend and fitted.retention.evict_after else {}
        )

    columns = summary.describe_columns(fitted, {name: dataset.stats for name, dataset in datasets.items()})
    if isinstance(recipe, FittedWorkflow) and "train" in datasets:
        _warn_if_labels_are_seen(fitted, datasets["train"])
    if "valid" in entries:
        entries["valid"]["unseen"] = {
            name: column["unseen"] for name, column in columns.items() if column["unseen"] is not None
        }
    result = {f"{name}_rows": entries[name]["rows"] for name in datasets}
    for name in datasets:
        for label, missing in entries[name].get("missing_labels", {}).items():
            result[f"{name}_rows_without/{label}"] = missing["rows"]
    if files := sum(log_files_read(own, datasets[name].stats.rows) for name, own in sources.items()):
        result["files_read"] = files
    if settings.on_bad_rows == "skip":
        # Both sides of a split read the same files, so only the training side's skipped rows count.
        result["skipped_rows"] = sum(
            dataset.stats.skipped for dataset in datasets.values() if not dataset.parser.selects_holdout
        )
    result["keys"] = sum(slot.size for slot in fitted.schema.slots)
    result.update(evictions)
    result["columns"] = columns
    return entries, result


def _workflow_for(
    settings: PreprocessSettings,
    recipe: Workflow | FittedWorkflow | None,
    sources: Mapping[str, list[Source]],
    pool: Workers,
) -> tuple[Workflow, Mapping[str, list[Source]]]:
    """The workflow that the recipe and the flags describe, and the sources that are parts of its table."""
    workflow = recipe.workflow if isinstance(recipe, FittedWorkflow) else recipe
    if workflow is None:
        options = label_options(settings)
    else:
        workflow = with_overrides(workflow, settings)
        options = replace(read_options_for(workflow), renames=bool(settings.names))
        if settings.join:  # some of the workflow's columns aren't the log's
            options = replace(options, columns=workflow.labels, has_only_labels=True)
    sources = {name: parts_of_table(own, options) for name, own in sources.items()}
    first = next(iter(sources.values()))
    has_flagged_features = any(getattr(settings, flag) for flag in ("join", *FEATURE_FLAGS))
    header = [*column_names(first, options), *first[0].folder_values] if has_flagged_features else []
    stored = recipe.workflow.tables if isinstance(recipe, FittedWorkflow) else ()
    tables = read_join_flags(settings.join, header, settings.encoding, stored)
    check_columns_of_log(settings, tables)
    if workflow is None:
        sequences = flagged_sequences(settings, [*header, *(n for t in tables for n in t.table.column_names)])
        valid = sources.get("valid", ())
        workflow = infer_workflow(settings, sources["train"], valid, tables, pool, sequences)
    elif keep := whole_names(settings.keep_columns, first, options):
        workflow = workflow.with_changes(keep=keep)
    if isinstance(recipe, FittedWorkflow):
        return with_newer_tables(workflow, tables), sources
    return with_overrides(with_flagged_features(workflow, settings, header, tables), settings), sources


@contextlib.contextmanager
def _scratch_folder(settings: PreprocessSettings, staging: Staging) -> Iterator[Path]:
    """Yields a temporary folder for cached blocks and spilled rows, which can be larger than the output."""
    # NVTabular's workers on other machines read their input from this folder.
    is_shared = settings.engine == "nvtabular" and settings.scheduler
    if is_on_mount(staging.path) and not is_shared:
        with local_scratch() as folder:
            yield folder
    else:
        # Inside the staging folder, which the next run clears if this run is killed.
        with tempfile.TemporaryDirectory(dir=staging.path) as name:
            yield Path(name).absolute()


def _raw_datasets(
    settings: PreprocessSettings,
    workflow: Workflow,
    sources: Mapping[str, list[Source]],
    pool: Workers,
    scratch: Path,
) -> dict[str, RawDataset]:
    """The raw training and validation data by name, after the split if --valid_fraction asks for one."""
    time_column = settings.split_by
    if time_column:
        positions = matches(workflow.columns, time_column)
        if positions:  # the time is also a column of the workflow, which may spell it in another case
            time_column = workflow.columns[positions[-1]]
    options = read_options_for(workflow, settings.on_bad_rows == "skip", time_column)
    parser = BlockParser(replace(options, renames=bool(settings.names)), workflow, time_column)
    datasets: dict[str, RawDataset] = {}
    for name in sources:
        if name == "valid" and workflow.weight:
            workflow = with_weight_if_present(workflow, sources[name])
            options = read_options_for(workflow, options.skips_bad_rows)
            parser = BlockParser(replace(options, renames=bool(settings.names)), workflow)
        datasets[name] = RawDataset(sources[name], parser, pool, training=datasets.get("train"))
    if settings.valid_fraction:
        datasets["train"], datasets["valid"] = split(
            datasets["train"], settings.valid_fraction, settings.seed, scratch
        )
    return datasets


def _fit(
    settings: PreprocessSettings,
    recipe: Workflow | FittedWorkflow | None,
    workflow: Workflow,
    datasets: Mapping[str, RawDataset],
    budget: Budget,
    scratch: Path,
) -> FittedWorkflow:
    """Fits or extends the workflow as the settings say. An already fitted one is otherwise used as it is."""
    if isinstance(recipe, FittedWorkflow) and not settings.extend:
        return replace(recipe, workflow=workflow)
    log.info("fitting on %s", datasets["train"].name)
    retention = retention_for(settings, recipe)
    listed = read_known_values(settings.known_values, workflow, settings.encoding)
    if isinstance(recipe, FittedWorkflow):
        old = replace(recipe, workflow=workflow, retention=retention)
        return extend(old, fingerprint(recipe), datasets["train"], budget, scratch, listed)
    if settings.engine == "nvtabular":
        return replace(fit_on_nvtabular(workflow, datasets["train"], settings, scratch), retention=retention)
    start = (
        with_vocabularies(workflow, local_path(settings.vocabularies))
        if settings.vocabularies
        else FittedWorkflow(workflow, {})
    )
    fitted = fit(replace(start, retention=retention), datasets["train"], budget, scratch, listed)
    warn_of_unmatched_values(listed, fitted)
    return with_learned_lengths(fitted, datasets)


def _warn_if_labels_are_seen(fitted: FittedWorkflow, train: RawDataset) -> None:
    """Warns if a fitted workflow is applied to what look like the very rows that its target encoding saw."""
    encoded = [name for name, each in fitted.workflow.encoders.items() if isinstance(each, TargetEncoding)]
    # Every row has a category for an encoder, so this counts the rows before --negative_rate drops any.
    if encoded and train.stats.counters[encoded[0], "present"] == fitted.fitted_rows:
        log.warning(
            f"--train has {fitted.fitted_rows:,} rows, as many as the target encoding was fitted on. "
            "If they are the same rows, each now sees its own label, and a model will overfit. "
            "Fit the recipe afresh."
        )


def _rows_per_file(
    tables: Iterator[pa.Table], files: int, spill: Path
) -> tuple[Iterator[pa.Table], list[int]]:
    """Counts the rows by spilling them to a file, and returns them with an even division among `files`."""
    total = 0
    with write_tables([spill]) as write:
        for table in tables:
            write([table])
            total += len(table)
    if total < files:
        raise SettingsError(f"--output_files is {files}, but a dataset has only {total} rows. Lower it.")
    return read_tables(spill), [(total + number) // files for number in reversed(range(files))]


def _check_output(output: Path, formats: Mapping[str, Format], inputs: list[Path]) -> None:
    """Raises OutputError if writing to `output` would destroy a model's workflow, an input or other files."""
    if os.path.exists(output / MODEL_FORMAT.manifest_name) and os.path.exists(output / "workflow"):
        raise OutputError(f"{output} holds a model, whose workflow would be lost. Choose another --output.")
    for name, format in formats.items():
        check_inputs_survive(inputs, output / name, format)
        if holds_other_files(output / name, format):
            raise OutputError(
                f"{output / name} holds files that ctrforge did not write. "
                "Move them away, or choose another --output."
            )


class _PreprocessCommand(Command):
    """The `preprocess` command, which prints a table of the columns before the rest of its result."""

    def render(self, result: Mapping[str, Any]) -> str:
        rest = {name: value for name, value in result.items() if name != "columns"}
        return f"{summary.format_columns(result['columns'])}\n\n{super().render(rest)}"


command = _PreprocessCommand(
    "preprocess",
    "Turn raw tables into datasets.",
    PreprocessSettings,
    preprocess,
    example="ctrforge preprocess --train clicks.csv --label clicked --valid_fraction 0.1 --output data",
)
