"""Decides whether raw files are weighted, and downsamples the negative training rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ctrforge.errors import DataError, SettingsError, listing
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
    """Refuses --negative_rate where one shift of the logit can't correct for it."""
    if workflow.task != "binary":
        raise SettingsError(f"--negative_rate does not apply to {workflow.task}. Leave it out.")
    if len(workflow.labels) > 1:
        raise SettingsError(
            f"--negative_rate needs one label, but there are {listing(workflow.labels)}. Sampling rows by "
            "one label would bias the scores of the others.",
            "Leave the flag out.",
        )


def downsampled(tables: Iterable[pa.Table], label: str, rate: float, seed: int) -> Iterator[pa.Table]:
    """Yields every positive row, and each negative one with the probability `rate`.

    Whether a row stays depends only on the seed and the row's position, not on where the tables are cut.
    """
    random = np.random.default_rng([seed, _STREAM])
    negatives = kept_negatives = 0
    for table in tables:
        is_negative = table[label].to_numpy() == 0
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
