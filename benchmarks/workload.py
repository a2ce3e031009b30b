"""Criteo-shaped datasets with power-law keys, at any declared size."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrforge.data import criteo
from ctrforge.data.dataset import DATASET_FORMAT, Dataset
from ctrforge.data.generator import CARDINALITIES, power_law_ranks
from ctrforge.data.schema import Schema, Slot
from ctrforge.data.writer import ROW_GROUP_ROWS, write_dataset
from ctrforge.io.staging import replacing

SMALL_SLOTS = CARDINALITIES
# Criteo's terabyte log, with each column capped at ten million ids.
LARGE_SLOTS = (
    *(9999999, 39061, 17296, 7425, 20266, 4, 7123, 1544, 64, 9999999, 3067956, 405283, 11),
    *(2209, 11939, 155, 4, 977, 15, 9999999, 9999999, 9999999, 590152, 12974, 109, 37),
)
# MovieLens-1M's users and items.
PAIR_SLOTS = (6043, 3707)


def power_law_dataset(
    folder: Path, slot_sizes: tuple[int, ...], rows: int, counts: tuple[str, ...] = criteo.CONTINUOUS
) -> Dataset:
    random = np.random.default_rng(0)
    slots = tuple(map(Slot, criteo.CATEGORICAL, slot_sizes))

    def block(count: int) -> pa.Table:
        keys = {slot.name: power_law_ranks(random, slot.size, count) for slot in slots}
        dense = {name: random.standard_normal(count, np.float32) for name in counts}
        return pa.table({**keys, **dense, criteo.LABEL: (random.random(count) < 0.25).astype(np.float32)})

    blocks = (block(min(ROW_GROUP_ROWS, rows - start)) for start in range(0, rows, ROW_GROUP_ROWS))
    with replacing(folder, DATASET_FORMAT) as staging:
        staging.commit(write_dataset(staging, blocks, Schema((criteo.LABEL,), tuple(counts), (slots,)), None))
    return Dataset.open(folder)
