"""`ctrforge predict`: one score for each row, in the order of the input."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.cli import Command
from ctrforge.data.schema import Schema
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import SettingsError, as_typed, listing
from ctrforge.io import bigquery
from ctrforge.log import log
from ctrforge.settings import setting, takes
from ctrforge.store.model import WORKFLOW_FOLDER
from inference.outputs import output_path, writing_output
from inference.scoring.opening import check_slot_sizes, open_feed
from inference.scoring.output_scorer import OutputScorer
from inference.scoring.score_files import write_csv, write_parquet
from inference.scoring.subgraph import SCORE, Subgraph, split_outputs
from inference.settings import ScoringSettings
from preprocess.readers.values import in_lists

_WRITERS = {".parquet": write_parquet, ".csv": write_csv}


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ScoringSettings):
    """The settings of `ctrforge predict`."""

    _NAME_LISTS = ("names", "keep_columns", "outputs")

    output: str = setting(
        help="the .parquet or .csv file, or the bq:// table, to write the scores to",
        group="Output",
        metavar="FILE",
    )
    keep_columns: Sequence[Any] = setting(
        (),
        help="input columns to copy unchanged beside the scores, such as a row id",
        group="Output",
        metavar="COLUMN",
    )
    outputs: tuple[str, ...] = setting(
        (SCORE,),
        help="what to write for each row: score, or names that the model gives with `output`; raw rows need "
        "only the columns that these depend on",
        group="Output",
        metavar="NAME",
    )

    @property
    def needs_engine(self) -> bool:
        """Whether an engine computes the outputs. Engines give only the score."""
        return set(self.outputs) == {SCORE}

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in fields(EngineSettings):
            value = getattr(self, field.name)
            if not self.needs_engine and value not in (field.default, "embedded", "cpu"):
                raise SettingsError(
                    f"--{field.name} has no effect on named outputs, which one CPU thread computes.",
                    "Leave it out.",
                )
        if self.on_bad_rows == "skip" and not self.keep_columns:
            raise SettingsError(
                "with --on_bad_rows skip, scores can't be matched to rows by their order.",
                "Add --keep_columns with a column that identifies the row.",
            )
        if any(map(bigquery.is_table, [*self.data, self.output])) and not self.keep_columns:
            raise SettingsError(
                "the rows of a BigQuery table have no order, by which scores could be matched to them.",
                "Add --keep_columns with a column that identifies the row.",
            )


def score_columns(schema: Schema) -> list[str]:
    """The names of the output's score columns, one for each label."""
    return ["score"] if len(schema.labels) == 1 else [f"score_{label}" for label in schema.labels]


def _output_columns(
    values: np.ndarray, widths: dict[str, int], schema: Schema, holds_lists: bool
) -> dict[str, np.ndarray | pa.Array]:
    """The file's columns for outputs that lie side by side. Without lists, each value has its own column."""
    columns: dict[str, np.ndarray | pa.Array] = {}
    for name, own in split_outputs(values, widths).items():
        if name == SCORE:
            columns.update(zip(score_columns(schema), own.T, strict=True))
        elif holds_lists:
            columns[f"output_{name}"] = in_lists(own.ravel(), np.full(len(own), own.shape[1]))
        else:
            columns.update({f"output_{name}[{position}]": each for position, each in enumerate(own.T)})
    return columns


@takes(PredictSettings)
@bigquery.reading_once()
def predict(**settings: Any) -> dict[str, Any]:
    """Scores rows with a saved model, and writes the scores to a file, as `ctrforge predict` does.

    Returns a dict with the count of `rows` and the path of the `output`. `data` may also be a DataFrame of
    raw rows; to get scores without a file, use `Predictor`. Wrong settings, data or model files raise
    `SettingsError`, `DataError` or `ModelError`.
    """
    chosen = PredictSettings.from_values(settings)
    output = (
        None if bigquery.is_table(chosen.output) else output_path("--output", chosen.output, list(_WRITERS))
    )
    if not output and chosen.output in [
        item.partition("?")[0] for item in chosen.data if bigquery.is_table(item)
    ]:
        raise SettingsError(
            f"--output {chosen.output} is also an input, and would be lost.", "Name a new table."
        )
    feed = open_feed(chosen.model_dir, chosen, labelled=False, outputs=chosen.outputs)
    schema = feed.model.schema
    widths = Subgraph.of(feed.model.graph, schema, chosen.outputs).widths
    suffix = output.suffix.lower() if output else ".parquet"
    check_slot_sizes(chosen, [feed.model])
    kept = list(dict.fromkeys(feed.whole_names(chosen.keep_columns)))
    columns_of = partial(_output_columns, widths=widths, schema=schema, holds_lists=suffix != ".csv")
    names = columns_of(np.empty((0, sum(widths.values())), np.float32))
    if taken := [name for name in kept if name in names]:
        raise SettingsError(
            f"--keep_columns: the scores' own column is {taken[0]!r}.", "Rename that column in the data."
        )
    rows = 0
    always_missing = set(kept)

    def tables() -> Iterator[pa.Table]:
        nonlocal rows
        for chunk in feed.scored(scorer, chosen.batch_size, kept):
            rows += len(chunk.scores)
            for name, values in chunk.columns.items():
                if values.null_count < len(values):
                    always_missing.discard(name)
            yield pa.table({**chunk.columns, **columns_of(chunk.scores)})

    inputs = [*feed.files, *(feed.model.root / WORKFLOW_FOLDER).rglob("*.parquet")]
    writing = (
        writing_output("--output", output, inputs) if output else bigquery.replacing_table(chosen.output)
    )
    with writing as stream, contextlib.ExitStack() as stack:
        if chosen.needs_engine:
            scorer = stack.enter_context(choose_engine(chosen, "score")).load(feed.model)
        else:
            scorer = OutputScorer(feed.model, list(widths))
        _WRITERS[suffix](stream, tables())
    feed.unseen.warn(feed.name)
    if always_missing:
        log.warning(f"{feed.name}: no row has a value for {listing(sorted(always_missing))}.")
    skipped = {"skipped_rows": feed.skipped} if chosen.on_bad_rows == "skip" else {}
    return {"rows": rows, **skipped, "output": as_typed(output or chosen.output)}


command = Command(
    "predict",
    "Score rows with a saved model.",
    PredictSettings,
    predict,
    example="ctrforge predict --model_dir model --data new.csv --output scores.csv --keep_columns id",
)
