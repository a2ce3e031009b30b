"""Reads the values that --known_values gives ids to, whether or not the training rows have them."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ctrforge.data.decode import one_array
from ctrforge.errors import SettingsError, listing, suggestion
from ctrforge.log import log
from preprocess.execution.raw_dataset import error_context
from preprocess.readers.block import ReadOptions, ReadStats, matches
from preprocess.readers.headers import parts_of_table
from preprocess.readers.partitions import partitions
from preprocess.readers.sources import as_sources, empty_error
from preprocess.readers.values import as_key
from preprocess.workflow.definition import Workflow
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.joins import split_join_flag
from preprocess.workflow.operators import Categorify, Split


def read_known_values(flags: Sequence[str], workflow: Workflow, encoding: str | None) -> dict[str, pa.Array]:
    """The distinct values that the flags' files list, by the feature that owns their vocabulary."""
    suitable = [
        name
        for name, feature in workflow.features.items()
        if len(feature.inputs) == 1
        and [type(operator) for operator in feature.chain if not isinstance(operator, Split)] == [Categorify]
    ]
    parts: dict[str, list[pa.Array]] = {}
    for text in flags:
        path, key = split_join_flag(str(text), "--known_values")
        name, _, column = (part.strip() for part in key.partition("="))
        if not (found := matches(suitable, name)):
            raise SettingsError(
                f"--known_values: no column {name!r} has a vocabulary.{suggestion(name, suitable)}",
                f"Choose from {listing(suitable)}." if suitable else "Leave the flag out.",
            )
        owner = workflow.vocabulary_owner(suitable[found[0]])
        parts.setdefault(owner, []).extend(_values_in(path, column or name, encoding))
    return {name: pa.concat_arrays(arrays).unique() for name, arrays in parts.items()}


def warn_of_unmatched_values(listed: Mapping[str, pa.Array], fitted: FittedWorkflow) -> None:
    """Warns of lists that share no value with a first fit's rows, as when 1001 is listed as 1,001."""
    for name, values in listed.items():
        operator = fitted.workflow.features[name].chain[-1]
        assert isinstance(operator, Categorify)
        examples: list[str] = []
        for chunk in fitted.vocabularies[name].chunks():
            # Being listed counts as often as the threshold, so a value that counts more is in the rows.
            in_rows = chunk["value"].filter(pc.greater(chunk["count"], max(operator.freq_threshold, 1)))
            if pc.any(pc.is_in(in_rows, values)).as_py():
                break
            examples = examples or in_rows[:3].to_pylist()
        else:
            if examples:
                log.warning(
                    f"--known_values: no listed value of {name}, such as {values[:3].to_pylist()}, is in the "
                    f"training rows, which have {examples}. Check that both write a value alike."
                )


def _values_in(path: str, column: str, encoding: str | None) -> Iterator[pa.Array]:
    options = ReadOptions([column], is_unlabelled=True)
    sources = parts_of_table(as_sources(path, "known_values", encoding), options)
    count = 0
    for part in partitions(sources, options):
        block = part.read(options, ReadStats())
        count += len(block.table)
        with error_context(block.origin, column):
            yield as_key([one_array(block.table, column)]).drop_null()
    if not count:
        raise empty_error(sources)
