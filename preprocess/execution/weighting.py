"""Decides whether raw files are weighted, and downsamples the negative training rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ctrforge.data.schema import Schema
from ctrforge.errors import DataError, SettingsError
from ctrforge.log import log
from preprocess.execution.raw_dataset import read_options_for
from preprocess.readers.block import matches, root_of
from preprocess.readers.headers import column_names, header_of
from preprocess.readers.sources import Source
from preprocess.workflow.definition import Workflow

# Keeps the random numbers apart from those of the split and of the shuffle, which have the same seed.
_STREAM = 0x6E656773


def with_weight_if_present(
    workflow: Workflow, sources: Sequence[Source], names: Sequence[str] = (), separator: str | None = None
) -> Workflow:
    """The workflow with which to read validation rows: without its weight column, if no source has that.

    `names` and `separator` override the workflow's.
    """
    if not workflow.weight:
        return workflow
    options = replace(
        read_options_for(workflow.without_weight()),
        names=names or workflow.header_names,
        separator=separator or workflow.separator,
        optional=() if names else workflow.weight_columns,
    )
    for source in (source for source in sources if header_of(source, options) is not None):
        found = [*column_names([source], options), *source.folder_values]
        if matches(found, workflow.weight) or root_of(workflow.weight, found):
            return workflow
    log.info(f"{sources[0].name} has no column {workflow.weight!r}, so its rows are not weighted")
    return workflow.without_weight()


def check_can_downsample(workflow: Workflow) -> None:
    """Refuses --negative_rate for data without a binary label."""
    if workflow.task not in ("binary", "mixed"):
        raise SettingsError(f"--negative_rate does not apply to {workflow.task}. Leave it out.")


def sampling_weight_column(workflow: Workflow) -> str:
    """The column for the weights that correct for downsampling: the workflow's own, or else a new one."""
    name = "sampling_weight"
    while name in workflow.outputs:
        name += "_"
    return workflow.weight or name


def downsampled(tables: Iterable[pa.Table], schema: Schema, rate: float, seed: int) -> Iterator[pa.Table]:
    """Yields every row in which a binary label is 1, and each other row with the probability `rate`.

    Whether a row stays depends only on the seed and the row's position, not on where the tables are cut. With
    several labels, no shift of the logits can undo this, so the sampled rows' weights are divided by `rate`.
    """
    random = np.random.default_rng([seed, _STREAM])
    negatives = kept_negatives = 0
    for table in tables:
        is_negative = np.all([table[label].to_numpy() != 1 for label in schema.labels_of("binary")], axis=0)
        if len(schema.labels) > 1:
            assert schema.weight
            table = _with_scaled_weights(table, schema.weight, np.where(is_negative, 1 / rate, 1))
        is_drawn = random.random(len(table)) < rate
        negatives += int(is_negative.sum())
        kept_negatives += int((is_negative & is_drawn).sum())
        if len(kept := table.filter(~is_negative | is_drawn)):
            yield kept
    if negatives and not kept_negatives:
        raise DataError(
            f"--negative_rate {rate:g} keeps none of the {negatives:,} negative rows.", "Raise it."
        )
    log.info(f"kept {kept_negatives:,} of {negatives:,} negative training rows")


def _with_scaled_weights(table: pa.Table, name: str, factors: np.ndarray) -> pa.Table:
    if name in table.column_names:
        factors = factors * table[name].to_numpy()
        table = table.drop_columns([name])
    return table.append_column(name, [factors.astype(np.float32)])
