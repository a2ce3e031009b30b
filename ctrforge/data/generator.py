"""Generates a synthetic click log in Criteo's layout, whose true click probabilities are known."""

import functools
import gzip
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ctrforge.cli import Command
from ctrforge.data import criteo
from ctrforge.errors import DataError, SettingsError, as_typed, listing
from ctrforge.io.output_file import replacing_file
from ctrforge.io.ownership import check_not_stored
from ctrforge.io.paths import local_path
from ctrforge.metrics.binary import measure
from ctrforge.metrics.stream import Scored
from ctrforge.settings import Settings, setting, takes

CARDINALITIES = (
    *(1_400, 550, 200_000, 130_000, 300, 20, 12_000, 600, 3, 50_000, 5_000, 200_000, 3_000),
    *(25, 12_000, 170_000, 10, 5_000, 2_000, 4, 200_000, 15, 15, 150_000, 100, 60_000),
)
# The signal is the same for every seed, so that files made with different seeds are samples of one log.
_SIGNAL_SEED = 20_140_624
_VALUES_WITH_EFFECTS = 50
_CROSSED_COLUMNS = ((5, 13), (8, 16), (19, 21))
_BLOCK_ROWS = 65_536

_log_setting = functools.partial(setting, group="The log")
_column_setting = functools.partial(setting, group="Categorical columns")


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(Settings):
    """The settings of `ctrforge generate`."""

    rows: int = _log_setting(help="number of rows to write", minimum=1)
    output: str = _log_setting(
        help="the TSV file to write; it is gzipped if its name ends in .gz", metavar="FILE"
    )
    seed: int = _log_setting(
        0,
        help="random seed of the rows; clicks depend on the features in the same way for every seed",
        minimum=0,
    )
    cardinalities: tuple[int, ...] = _column_setting(
        CARDINALITIES,
        help="number of distinct values in each categorical column (default: 26 columns, as in Criteo's log)",
        minimum=1,
    )
    skew: float = _column_setting(
        1.1, help="exponent of the power law that categorical values follow; 0 makes them uniform", minimum=0
    )
    multi_hot: tuple[str, ...] = _column_setting(
        (), help="categorical columns, such as C1, that hold lists of values written as a|b", metavar="COLUMN"
    )
    max_list_length: int = _column_setting(
        5, help="largest number of values in one list of a --multi_hot column", minimum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.cardinalities or max(self.cardinalities) > 2**32:
            raise SettingsError("--cardinalities needs one or more counts, each at most 2**32.")
        if unknown := set(self.multi_hot) - set(self.categorical):
            raise SettingsError(
                f"--multi_hot: there is no column {min(unknown)!r}, only {listing(self.categorical)}."
            )

    @property
    def categorical(self) -> list[str]:
        return [f"C{number}" for number in range(1, len(self.cardinalities) + 1)]


def power_law_ranks(
    random: np.random.Generator, cardinality: int, count: int, skew: float = 1.1
) -> np.ndarray:
    """Draws `count` ranks below `cardinality`, with a probability that falls as 1 / rank^skew."""
    exponent = 1 - skew or 1e-6
    ranks = (1 + random.random(count) * ((cardinality + 1) ** exponent - 1)) ** (1 / exponent)
    return np.minimum(ranks.astype(np.int64), cardinality) - 1


def _hex_tokens(ranks: np.ndarray, column: int, missing: np.ndarray) -> pa.Array:
    """Turns ranks into strings of eight hex digits, like the hashed values in Criteo's log."""
    # Multiplying by an odd number permutes 32-bit values, so different ranks get different tokens.
    hashed = ((ranks + (column + 1) * 1_000_003) * 2_654_435_761 % 2**32).astype(">u4")
    digits = np.frombuffer(hashed.tobytes().hex().encode(), "S8")
    return pa.array(digits, pa.string(), mask=missing)


def _generate_block(
    random: np.random.Generator, rows: int, settings: GenerateSettings
) -> tuple[pa.Table, np.ndarray]:
    """Generates a table of `rows` rows, and each row's true click probability."""
    signal = np.random.default_rng(_SIGNAL_SEED)
    logit = np.full(rows, -2.5)
    columns = {}
    for position, name in enumerate(criteo.CONTINUOUS):
        level = random.standard_normal(rows)
        missing = random.random(rows) < signal.uniform(0, 0.4)
        typical = signal.uniform(1, 5)
        effect = signal.normal(0, 0.25)
        counts = np.exp(typical + level).astype(np.int64)
        logit += effect * np.where(missing, 0, np.log1p(counts) - typical)
        # As in the real log, I2 can be negative.
        columns[name] = pa.array(counts - (position == 1), mask=missing)

    vectors = []
    for position, (name, cardinality) in enumerate(
        zip(settings.categorical, settings.cardinalities, strict=True)
    ):
        ranks = power_law_ranks(random, cardinality, rows, settings.skew)
        missing = random.random(rows) < (0.2 if position % 5 == 3 else 0)
        # Rare values share the last effect, and blanks have one of their own.
        kinds = np.where(missing, _VALUES_WITH_EFFECTS + 1, np.minimum(ranks, _VALUES_WITH_EFFECTS))
        effects = signal.normal(0, 0.2, _VALUES_WITH_EFFECTS + 2)
        logit += effects[kinds]
        vectors.append(signal.normal(0, 0.5, (_VALUES_WITH_EFFECTS + 2, 2))[kinds])
        columns[name] = _hex_tokens(ranks, position, missing)
        lengths = (
            random.integers(settings.max_list_length, size=rows) + 1 if name in settings.multi_hot else 1
        )
        for place in range(1, np.max(lengths)):
            ranks = power_law_ranks(random, cardinality, rows, settings.skew)
            absent = missing | (lengths <= place)
            logit += np.where(absent, 0, effects[np.minimum(ranks, _VALUES_WITH_EFFECTS)])
            longer = pc.binary_join_element_wise(columns[name], _hex_tokens(ranks, position, absent), "|")
            columns[name] = pc.coalesce(longer, columns[name])
    logit += sum((vectors[a] * vectors[b]).sum(axis=1) for a, b in _CROSSED_COLUMNS if b < len(vectors))

    probability = 1 / (1 + np.exp(-logit))
    return pa.table(
        {criteo.LABEL: (random.random(rows) < probability).astype(np.int8), **columns}
    ), probability


@takes(GenerateSettings)
def generate(**settings: Any) -> dict[str, Any]:
    """Writes a synthetic click log in Criteo's layout.

    Returns the `output` path, the number of `rows`, and `best_auc`, which is the AUC of the true click
    probabilities on those rows. Raises SettingsError for a wrong argument, and OutputError if the file can't
    be written.
    """
    chosen = GenerateSettings.from_values(settings)
    path = local_path(chosen.output)
    check_not_stored(path)
    random = np.random.default_rng(chosen.seed)
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")

    def write_blocks() -> Iterator[Scored]:
        with replacing_file(path) as file:
            stream = gzip.GzipFile("", "wb", 1, file, mtime=0) if path.suffix == ".gz" else file
            with stream:
                # Criteo's own columns have no header. Any others need one, as no preset names them.
                if chosen.categorical != list(criteo.CATEGORICAL) or chosen.multi_hot:
                    stream.write(
                        "\t".join([criteo.LABEL, *criteo.CONTINUOUS, *chosen.categorical]).encode() + b"\n"
                    )
                for start in range(0, chosen.rows, _BLOCK_ROWS):
                    table, probability = _generate_block(
                        random, min(_BLOCK_ROWS, chosen.rows - start), chosen
                    )
                    csv.write_csv(table, stream, options)
                    yield table[criteo.LABEL].to_numpy()[:, None], probability[:, None]

    try:
        best_auc = measure(write_blocks(), [criteo.LABEL], os.fspath(path))["auc"]
    except DataError:  # too few rows to have both classes
        best_auc = None
    return {"output": as_typed(path), "rows": chosen.rows, "synthetic": True, "best_auc": best_auc}


command = Command(
    "generate",
    "Write a synthetic Criteo-shaped click log.",
    GenerateSettings,
    generate,
    example="ctrforge generate --rows 100000 --output train.tsv --seed 1",
)
