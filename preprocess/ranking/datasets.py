"""Raw feedback as the labelled rows that a workflow takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from ctrforge.errors import DataError, SettingsError, listing
from ctrforge.log import log
from preprocess.ranking.candidates import Candidates, has_negatives, read_candidates, with_tensor_negatives
from preprocess.ranking.feedback import Feedback
from preprocess.ranking.pairs import USUAL_NAMES, PairOptions, layout_of, read_pairs
from preprocess.ranking.tensors import is_tensor_file, read_matrix
from preprocess.readers.sources import Source, as_sources
from preprocess.settings import PreprocessSettings
from preprocess.workflow.definition import Workflow, one_character
from preprocess.workflow.operators import Categorify

_LABEL = "label"
_USUAL_NEGATIVES = 99


def ranking_sources(
    settings: PreprocessSettings, sources: Mapping[str, list[Source]], known: Workflow | None
) -> tuple[Workflow, dict[str, list[Source]]]:
    """`known` is a workflow that is already fitted."""
    for name in (
        "valid_fraction",
        "positive",
        "regression",
        "keep_columns",
        "decimal",
        "max_size",
        "freq_threshold",
    ):
        if getattr(settings, name):
            raise SettingsError(f"--{name} does not apply to data for ranking. Leave it out.")
    is_split = "valid" not in sources
    if settings.split_by and not is_split:
        raise SettingsError("--split_by makes the validation data, which --valid gives. Drop one.")
    names = list(known.chains) if known else []
    reading = settings.names, one_character(settings.separator), settings.on_bad_rows == "skip"
    options = PairOptions(*reading, names, settings.split_by)
    read = [read_pairs(source, options, is_split) for source in sources.get("train", ())]
    names = names or read[0][1]
    train = Feedback(pa.concat_tables([pairs for pairs, _ in read])) if read else None
    valid = sources.get("valid") or sources["train"]
    pairs, candidates = _validation(valid, options) if not is_split else (None, [])
    if train and is_split:
        pairs = train.hold_out_latest(_joined(valid))
    if pairs is not None:
        if train is None:
            raise SettingsError(
                "negatives are drawn from the training items. Give --train, or a file with negatives."
            )
        candidates = [
            train.draw_negatives(pairs, settings.valid_negatives or _USUAL_NEGATIVES, settings.seed)
        ]
    elif settings.valid_negatives:
        raise SettingsError(
            f"--valid_negatives draws negatives, but {_joined(valid)} has its own. Leave it out."
        )
    columns = [*names, _LABEL]
    result = {
        "valid": [Source(_joined(valid), pa.concat_tables([each.rows(columns) for each in candidates]))]
    }
    if train:
        if leaked := sum(train.count_known(each.users, each.held_out) for each in candidates):
            log.warning(f"{leaked:,} held-out pairs are also training pairs, which flatters every model.")
        result = {"train": [Source(_joined(sources["train"]), train.rows(columns))], **result}
    return known or Workflow(names >> Categorify(), label=_LABEL).for_ranking(), result


def candidate_sources(data: Any, workflow: Workflow | None = None) -> list[Source]:
    """Files of held-out items with their negatives, as rows for a ranking model's workflow."""
    sources = as_sources(data, "data")
    pairs, candidates = _validation(sources, PairOptions())
    if pairs is not None:
        raise DataError(
            f"{_joined(sources)} has no negatives to rank its items among. Give lines of `(user,item)` and "
            "negatives, or the validation dataset that `ctrforge preprocess` makes."
        )
    columns = [*(workflow.chains if workflow else USUAL_NAMES[:2]), _LABEL]
    return [Source(_joined(sources), pa.concat_tables([each.rows(columns) for each in candidates]))]


def headerless_layout(sources: Sequence[Source], workflow: Workflow) -> tuple[Sequence[str], str | None]:
    """The names and the separator to score pairs with, if they have no header."""
    for source in filter(has_negatives, sources):
        raise DataError(
            f"{source.name} has lists of candidates. Evaluate on it, or give a user and an item in each row."
        )
    known = list(workflow.chains)
    found, names, separator = layout_of(sources[0], PairOptions(known=known))
    if separator and not names and not {*map(str.casefold, known)} <= {*map(str.casefold, found)}:
        raise DataError(
            f"{sources[0].name} has the columns {listing(found)}, "
            f"but the model's are {listing(known)}. Rename them."
        )
    renamed = dict(zip(USUAL_NAMES, known, strict=False))
    return [renamed.get(name, name) for name in names], separator if names else None


def _joined(sources: Sequence[Source]) -> str:
    return listing(source.name for source in sources)


def _validation(sources: Sequence[Source], options: PairOptions) -> tuple[pa.Table | None, list[Candidates]]:
    """Either pairs that still need negatives, or lists that have them."""
    listed = [source for source in sources if has_negatives(source)]
    if len(listed) == len(sources):
        return None, list(map(read_candidates, listed))
    if listed:
        raise DataError(f"{listed[0].name} has both the held-out items and their negatives. Give it alone.")
    matrices = [
        s for s in sources if is_tensor_file(s) and ("neg" in s.content.name or read_matrix(s).shape[1] != 2)
    ]
    others = [source for source in sources if not any(source is matrix for matrix in matrices)]
    if len(matrices) > 1 or not others:
        raise DataError(
            f"{_joined(matrices)}: give one tensor of negatives, beside the pairs that they belong to."
        )
    pairs = pa.concat_tables([read_pairs(source, options, with_times=False)[0] for source in others])
    return (None, [with_tensor_negatives(pairs, matrices[0])]) if matrices else (pairs, [])
