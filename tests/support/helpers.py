"""Small schemas, datasets and networks that many tests build, and readers of what a run wrote."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from ctrforge.data.dataset import DATASET_FORMAT, Dataset
from ctrforge.data.decode import Origin, decode
from ctrforge.data.schema import Schema, Slot
from ctrforge.data.writer import write_dataset
from ctrforge.engines.embedded.files import save_weights
from ctrforge.engines.embedded.network import Network
from ctrforge.engines.embedded.state import State
from ctrforge.engines.embedded.step import StepOptions
from ctrforge.graph.hugectr_json import graph_to_json
from ctrforge.graph.sizing import table_sizes
from ctrforge.io.staging import replacing
from ctrforge.optimizer import Optimizer
from ctrforge.store.weights import ModelFiles

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests/data/nvtabular-golden"


def make_schema(sizes=(7, 50, 3), dense=2, lists=(), labels=("label",)):
    """Returns a schema with a slot for each size. The slots at the positions in `lists` are multi-hot."""
    slots = tuple(Slot(f"c{i}", size, i in lists, 4 if i in lists else 1) for i, size in enumerate(sizes))
    return Schema(tuple(labels), tuple(f"d{i}" for i in range(dense)), (slots,))


def random_table(schema, rows, seed=0):
    """Returns random rows for a schema, with small ids more frequent than large ones."""
    random = np.random.default_rng(seed)
    columns = {}
    for slot in schema.slots:
        if slot.is_list:
            lists = [
                random.integers(slot.size, size=n) for n in random.integers(slot.max_keys + 1, size=rows)
            ]
            columns[slot.name] = pa.array(lists, pa.list_(pa.int64()))
        else:
            columns[slot.name] = (slot.size * random.random(rows) ** 3).astype(np.int64)
    columns.update({name: random.standard_normal(rows).astype(np.float32) for name in schema.dense})
    columns.update({name: (random.random(rows) < 0.4).astype(np.float32) for name in schema.labels})
    return pa.table(columns)


def as_batch(table, schema):
    return decode(table, schema, Origin("test"))


def make_dataset(folder, table, schema):
    with replacing(folder, DATASET_FORMAT) as staging:
        staging.commit(write_dataset(staging, [table], schema, None))
    return Dataset.open(folder)


def make_network(declared, tuned, optimizer=None, seed=0, accumulation=1):
    """Returns an initialised network on the CPU: with the numba kernels if `tuned`, else the reference."""
    state = State(declared.graph, optimizer or Optimizer(), seed, torch.device("cpu"))
    state.initialise_dense()
    return Network(state, {True: "numba", False: "reference"}[tuned], StepOptions(accumulation))


def save_network(network, schema, folder):
    """Writes a network's graph and weights into a folder as the model `m`, and returns the folder."""
    state = network.state
    folder.mkdir(exist_ok=True)
    sizes = table_sizes(state.graph, schema, state.optimizer)
    (folder / "m.json").write_text(graph_to_json(state.graph, [state.optimizer] * len(sizes), sizes))
    save_weights(state, folder, ModelFiles("m"))
    return folder


def rewrite_column(file, name, change):
    """Replaces a Parquet column with `change(its values as a list)`."""
    table = pq.read_table(file)
    changed = pa.array(change(table[name].to_pylist()))
    pq.write_table(table.set_column(table.column_names.index(name), name, changed), file)


def with_last(value):
    """Returns a change for `rewrite_column` that replaces the last value."""
    return lambda values: [*values[:-1], value]


def contents(folder, pattern="*"):
    """Returns the bytes of each file under a folder, by relative path."""
    return {
        str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob(pattern) if file.is_file()
    }


def without_live_log(folder):
    """Returns a folder's `contents` without the event log that every run appends to."""
    return {name: content for name, content in contents(folder).items() if name != "checkpoints/events.jsonl"}


def weight_files(folder):
    """Returns the `contents` of only a folder's weight files."""
    return {name: content for name, content in contents(folder).items() if ".model" in name}


def events(model, kind):
    """Returns the events of one kind from a model folder's log."""
    lines = map(json.loads, (model / "events.jsonl").read_text().splitlines())
    return [event for event in lines if event["event"] == kind]
