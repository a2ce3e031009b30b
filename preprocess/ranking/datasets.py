"""Turns raw implicit feedback into the labelled rows that a workflow takes."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from ctrforge.errors import DataError, SettingsError, listing
from ctrforge.log import log
from preprocess.ranking.candidates import Candidates, has_negatives, read_candidates, with_tensor_negatives
from preprocess.ranking.feedback import Feedback
from preprocess.ranking.pairs import (
    DEFAULT_NAMES,
    PairOptions,
    describe_columns,
    is_empty,
    read_pairs,
    with_content,
)
from preprocess.ranking.tensors import is_tensor_file, read_matrix
from preprocess.readers.sources import Source, names_of
from preprocess.settings import PreprocessSettings
from preprocess.workflow.definition import Workflow, parse_separator
from preprocess.workflow.operators import Categorify

_LABEL = "label"
_DEFAULT_NEGATIVES = 99
_INAPPLICABLE_SETTINGS = (
    "valid_fraction",
    "positive",
    "regression",
    "keep_columns",
    "decimal",
    "max_size",
    "freq_threshold",
)


def ranking_sources(
    settings: PreprocessSettings, sources: Mapping[str, list[Source]], known: Workflow | None
) -> tuple[Workflow, dict[str, list[Source]]]:
    """Turns raw pairs into labelled training and validation rows, and returns them with their workflow.

    Without validation sources, each user's latest item is held out. Negatives are drawn unless the validation
    files have them. `known` is an already fitted workflow to use, if there is one.
    """
    for name in _INAPPLICABLE_SETTINGS:
        if getattr(settings, name):
            raise SettingsError(f"--{name} does not apply to data for ranking.", "Leave the flag out.")
    is_split = "valid" not in sources
    if settings.split_by and not is_split:
        raise SettingsError(
            "--split_by makes the validation data, which --valid gives.", "Drop one of the two flags."
        )
    names = list(known.chains) if known else []
    options = PairOptions(
        names=settings.names,
        separator=parse_separator(settings.separator),
        skips_bad_rows=settings.on_bad_rows == "skip",
        known=names,
        time_column=settings.split_by,
    )
    sources = {name: with_content(own, options) for name, own in sources.items()}
    train = None
    if "train" in sources:
        train_pairs, train_names = read_pairs(sources["train"], options, is_split)
        names = names or train_names
        train = Feedback(train_pairs)
    valid = sources.get("valid") or sources["train"]
    pairs, candidates = _read_validation(valid, options) if not is_split else (None, [])
    if train and is_split:
        pairs = train.hold_out_latest(names_of(valid))
    if pairs is not None:
        if train is None:
            raise SettingsError(
                "negatives are drawn from the training items. Give --train, or a file with negatives."
            )
        candidates = [
            train.draw_negatives(pairs, settings.valid_negatives or _DEFAULT_NEGATIVES, settings.seed)
        ]
    elif settings.valid_negatives:
        raise SettingsError(
            f"--valid_negatives draws negatives, but {names_of(valid)} has its own. Leave it out."
        )
    columns = [*names, _LABEL]
    result = {
        "valid": [Source(names_of(valid), pa.concat_tables([each.rows(columns) for each in candidates]))]
    }
    if train:
        leaked = sum(train.count_known(each.users, each.held_out) for each in candidates)
        if leaked:
            log.warning(f"{leaked:,} held-out pairs are also training pairs, which inflates the metrics.")
        result = {"train": [Source(names_of(sources["train"]), train.rows(columns))], **result}
    return known or Workflow(names >> Categorify(), label=_LABEL).for_ranking(), result


def candidate_sources(sources: Sequence[Source], workflow: Workflow | None = None) -> list[Source]:
    """Reads files of held-out items and their negatives as labelled rows for a ranking model."""
    sources = with_content(sources, PairOptions())
    pairs, candidates = _read_validation(sources, PairOptions())
    if pairs is not None:
        raise DataError(
            f"{names_of(sources)} has no negatives to rank its items among.",
            "Give lines of `(user,item)` and negatives, "
            "or the validation dataset that `ctrforge preprocess` makes.",
        )
    columns = [*(workflow.chains if workflow else DEFAULT_NAMES[:2]), _LABEL]
    return [Source(names_of(sources), pa.concat_tables([each.rows(columns) for each in candidates]))]


def headerless_layout(sources: Sequence[Source], workflow: Workflow) -> tuple[Sequence[str], str | None]:
    """The column names and the separator with which to score files of pairs that have no header.

    The names are empty if the first file has a header.
    """
    with_lists = next(filter(has_negatives, sources), None)
    if with_lists:
        raise DataError(
            f"{with_lists.name} has lists of candidates.",
            "Evaluate on that file, or give a user and an item in each row.",
        )
    known = list(workflow.chains)
    first = next((source for source in sources if not is_empty(source)), sources[0])
    found, names, separator = describe_columns(first, PairOptions(known=known))
    if separator and not names and not {*map(str.casefold, known)} <= {*map(str.casefold, found)}:
        raise DataError(
            f"{first.name} has the columns {listing(found)}, but the model's are {listing(known)}.",
            "Rename the columns.",
        )
    renamed = dict(zip(DEFAULT_NAMES, known, strict=False))
    return [renamed.get(name, name) for name in names], separator if names else None


def _read_validation(
    sources: Sequence[Source], options: PairOptions
) -> tuple[pa.Table | None, list[Candidates]]:
    """Reads validation sources as either pairs that still need negatives, or lists that have them."""
    listed = [source for source in sources if has_negatives(source)]
    if len(listed) == len(sources):
        return None, list(map(read_candidates, listed))
    if listed:
        raise DataError(
            f"{listed[0].name} has both the held-out items and their negatives.", "Give that file alone."
        )
    matrices = [source for source in sources if _is_tensor_of_negatives(source)]
    others = [source for source in sources if not any(source is matrix for matrix in matrices)]
    if len(matrices) > 1 or not others:
        raise DataError(
            f"{names_of(matrices)}: give one tensor of negatives, beside the pairs that they belong to."
        )
    pairs = read_pairs(others, options, with_times=False)[0]
    if matrices:
        return None, [with_tensor_negatives(pairs, matrices[0])]
    return pairs, []


def _is_tensor_of_negatives(source: Source) -> bool:
    """Whether a source is a tensor of negatives rather than of pairs, by its name or its width."""
    return is_tensor_file(source) and ("neg" in source.content.name or read_matrix(source).shape[1] != 2)
