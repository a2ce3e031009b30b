"""A synthetic click log in Criteo's layout, with a planted signal whose strength is known."""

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
from ctrforge.io.paths import local_path, replacing_file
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


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(Settings):
    rows: int = setting(help="how many rows to write", minimum=1)
    output: str = setting(help="the TSV file to write; gzipped if it ends in .gz")
    seed: int = setting(0, help="picks the rows; every seed has the same signal", minimum=0)
    cardinalities: tuple[int, ...] = setting(
        CARDINALITIES,
        help="each categorical column's count of values (default: 26, as in Criteo's log)",
        minimum=1,
    )
    skew: float = setting(1.1, help="a value's chance falls as 1 / rank^skew; 0 is uniform", minimum=0)
    multi_hot: tuple[str, ...] = setting((), help="categorical columns, such as C1, that hold lists like a|b")
    max_list_length: int = setting(5, help="of those lists", minimum=1)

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
    """Ranks from 0, with a chance that falls as 1 / rank^skew."""
    exponent = 1 - skew or 1e-6
    ranks = (1 + random.random(count) * ((cardinality + 1) ** exponent - 1)) ** (1 / exponent)
    return np.minimum(ranks.astype(np.int64), cardinality) - 1


def _hex_tokens(ranks: np.ndarray, column: int, missing: np.ndarray) -> pa.Array:
    # Multiplying by an odd number permutes 32-bit values, so different ranks get different tokens.
    hashed = ((ranks + (column + 1) * 1_000_003) * 2_654_435_761 % 2**32).astype(">u4")
    digits = np.frombuffer(hashed.tobytes().hex().encode(), "S8")
    return pa.array(digits, pa.string(), mask=missing)


def _block(random: np.random.Generator, rows: int, settings: GenerateSettings) -> tuple[pa.Table, np.ndarray]:
    """Rows, and each one's true chance of a click."""
    signal = np.random.default_rng(_SIGNAL_SEED)
    logit = np.full(rows, -2.5)
    columns = {}
    for position, name in enumerate(criteo.CONTINUOUS):
        level, missing = random.standard_normal(rows), random.random(rows) < signal.uniform(0, 0.4)
        typical, effect = signal.uniform(1, 5), signal.normal(0, 0.25)
        counts = np.exp(typical + level).astype(np.int64)
        logit += effect * np.where(missing, 0, np.log1p(counts) - typical)
        columns[name] = pa.array(
            counts - (position == 1), mask=missing
        )  # as in the real log, I2 can be negative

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
            ranks, absent = (
                power_law_ranks(random, cardinality, rows, settings.skew),
                missing | (lengths <= place),
            )
            logit += np.where(absent, 0, effects[np.minimum(ranks, _VALUES_WITH_EFFECTS)])
            longer = pc.binary_join_element_wise(columns[name], _hex_tokens(ranks, position, absent), "|")
            columns[name] = pc.coalesce(longer, columns[name])
    logit += sum((vectors[a] * vectors[b]).sum(axis=1) for a, b in _CROSSED_COLUMNS if b < len(vectors))

    chance = 1 / (1 + np.exp(-logit))
    return pa.table({criteo.LABEL: (random.random(rows) < chance).astype(np.int8), **columns}), chance


@takes(GenerateSettings)
def generate(**settings: Any) -> dict[str, Any]:
    """Writes a synthetic click log. `best_auc` is what the true click probabilities score on it."""
    chosen = GenerateSettings.from_values(settings)
    path, random = local_path(chosen.output), np.random.default_rng(chosen.seed)
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")

    def write_blocks() -> Iterator[Scored]:
        with replacing_file(path) as file:
            stream = gzip.GzipFile("", "wb", 1, file, mtime=0) if path.suffix == ".gz" else file
            with stream:
                if chosen.categorical != list(criteo.CATEGORICAL) or chosen.multi_hot:  # no preset reads it
                    stream.write(
                        "\t".join([criteo.LABEL, *criteo.CONTINUOUS, *chosen.categorical]).encode() + b"\n"
                    )
                for start in range(0, chosen.rows, _BLOCK_ROWS):
                    table, chance = _block(random, min(_BLOCK_ROWS, chosen.rows - start), chosen)
                    csv.write_csv(table, stream, options)
                    yield table[criteo.LABEL].to_numpy()[:, None], chance[:, None]

    try:
        best_auc = measure(write_blocks(), [criteo.LABEL], os.fspath(path))["auc"]
    except DataError:  # too few rows to have both classes
        best_auc = None
    return {"output": as_typed(path), "rows": chosen.rows, "synthetic": True, "best_auc": best_auc}


command = Command("generate", "Write a synthetic Criteo-shaped click log.", GenerateSettings, generate)
