"""Uses ctrforge on tiny made-up data, so that every kernel is compiled for the types that real runs give it.

Each built-in model takes the first dataset that it accepts. Without PyTorch, models get random weights in
place of training.
"""

import importlib.util
import json
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from ctrforge import models
from ctrforge.compat.readers.norm import NormFiles
from ctrforge.compat.readers.options import ReaderOptions
from ctrforge.data.dataset import Dataset
from ctrforge.data.generator import generate
from ctrforge.errors import GraphError
from ctrforge.graph.declare import Declaration, declare
from ctrforge.graph.graph import DataLayer, SparseInput
from ctrforge.graph.hugectr_json import graph_to_json
from ctrforge.graph.sizing import table_sizes
from ctrforge.io.staging import replacing
from ctrforge.io.transfer import file_names, link_file
from ctrforge.metrics.grouped import group_auc
from ctrforge.optimizer import Optimizer
from ctrforge.store.key_index import StoredVectors
from ctrforge.store.model import MODEL_FORMAT, WORKFLOW_FOLDER, describe_model
from ctrforge.store.weights import ModelFiles, TableRows, Weights
from inference import evaluate, predict
from inference.scoring.online import OnlineModel, open_with_workflow
from preprocess import HashBucket, Workflow, preprocess

ROWS = 600
HAS_TORCH = importlib.util.find_spec("torch") is not None
ON_THE_CPU = {"engine": "embedded", "device": "cpu"}


def click_log() -> pa.Table:
    random = np.random.default_rng(0)

    def ids(prefix: str, count: int, size: int = ROWS) -> list[str]:
        return [f"{prefix}{number}" for number in random.integers(count, size=size)]

    clicked = random.integers(2, size=ROWS)
    return pa.table(
        {
            "user": ids("a user with a long name ", 30),
            "item": ids("i", 200),
            "history": ["|".join(ids("i", 200, 1 + row % 4)) for row in range(ROWS)],
            "price": random.random(ROWS),
            "weight": 1 + random.random(ROWS),
            "clicked": clicked,
            "bought": clicked * random.integers(2, size=ROWS),
        }
    )


def make_datasets(folder: Path, log: pa.Table) -> list[Path]:
    """Preprocesses the log in several ways, and returns the outputs that models may be trained on."""
    text, parquet, pairs, criteo = (folder / name for name in ("a.csv", "a.parquet", "pairs.csv", "a.tsv"))
    unquoted = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(log, text, unquoted)
    pyarrow.csv.write_csv(
        log.select(["user", "item"]).append_column("timestamp", [np.arange(ROWS)]), pairs, unquoted
    )
    pq.write_table(log, parquet)
    generate(rows=ROWS, output=criteo)
    roles = {"categorical": ["user", "item"], "continuous": ["price"], "valid_fraction": 0.2}
    one_label = {**roles, "label": "clicked", "drop": ["bought"], "weight": "weight"}
    derived = {"cross": ["user:item"], "target_encoding": ["item"], "quantile_buckets": ["price"]}
    hashed = Workflow(["user"] >> HashBucket(10), label="clicked")
    recipes: dict[str, dict[str, Any]] = {
        "lists": {"train": text, **one_label, **derived, "multi_hot": ["history"]},
        "sequences": {"train": text, **roles, "label": ["clicked", "bought"], "sequence": ["history:item"]},
        "ranking": {"train": pairs, "preset": "ncf", "valid_negatives": 5},
        "criteo": {"train": criteo, "preset": "criteo", "valid_fraction": 0.2},
        "hashed": {"train": parquet, "workflow": hashed},
    }
    for name, settings in recipes.items():
        preprocess(output=folder / name, **settings)
    return [folder / name for name in recipes]


def first_fit(model: str, datasets: list[Path]) -> tuple[Path, Declaration]:
    """The first dataset on which a built-in model can be declared, and the model's declaration."""
    for data in datasets:
        try:
            return data, declare(getattr(models, model), Dataset.open(data / "train").schema())
        except GraphError:
            continue
    raise SystemExit(f"No dataset in {__file__} suits the model {model}. Add one to make_datasets.")


def save_untrained(declared: Declaration, data: Path, folder: Path) -> None:
    graph, schema = declared.graph, declared.schema
    random, files, optimizer = np.random.default_rng(0), ModelFiles("model"), Optimizer()
    sizes = table_sizes(graph, schema, optimizer)
    keys = np.arange(8)
    tables = [
        TableRows(keys, 0 * keys, random.normal(size=(len(keys), node.layer.width))) for node in graph.tables
    ]
    statistics = [np.ones((2, graph.shapes[node.name][-1])) for node in graph.batch_norms]
    weights = Weights(random.normal(0, 0.01, graph.dense_parameter_count), statistics, tables)
    with replacing(folder, MODEL_FORMAT) as staging:
        weights.write(staging.path, files)
        (staging.path / files.graph).write_text(graph_to_json(graph, [optimizer] * len(sizes), sizes))
        for name in file_names(data / "workflow"):
            link_file(data / "workflow" / name, staging.path / WORKFLOW_FOLDER / name)
        staging.commit(describe_model(files.name, graph, schema, Dataset.open(data / "train").provenance, {}))


def train(model: str, data: Path, folder: Path, **settings: Any) -> None:
    import trainer

    paths = {"train_data": data / "train", "valid_data": data / "valid", "model_dir": folder}
    trainer.train(model=model, max_iter=2, batch_size=64, restart=True, **paths, **ON_THE_CPU, **settings)


def score(model: Path, rows: list[dict[str, Any]]) -> None:
    """Scores rows as `Predictor` does, but without an engine, which may need a GPU."""
    online = OnlineModel.of(*open_with_workflow(model))
    online.warm_up()
    for context in (None, {"user": "someone"}):
        online.score(online.workflow.fields.from_dicts(rows, context))


def serve(model: Path, row: dict[str, Any]) -> None:
    """Starts a server on loopback, and sends it a request that makes it measure the JSON's nesting."""
    flags = ["--model_dir", str(model), "--host", "127.0.0.1", "--port", "0", "--workers", "1"]
    command = [sys.executable, "-m", "ctrforge", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            urls = (re.search("http://.*", line) for line in server.stderr if sys.stderr.write(line))
            url = next(found[0] for found in urls if found)
            body = json.dumps({"instances": [{**row, "unread": [[]] * 50}]}).encode()
            without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            without_proxies.open(f"{url}/predict", body).close()
        finally:
            server.terminate()


def read_norm_file(folder: Path) -> None:
    """Reads one row in HugeCTR's Norm format, as `ctrforge run` does for a script."""
    header, label_count_and_key = np.array([0, 1, 1, 0, 1, 0, 0, 0], "<i8"), np.array([0, 1, 0], "<i4")
    (folder / "norm").write_bytes(header.tobytes() + label_count_and_key.tobytes())
    (folder / "norm.txt").write_text(f"1\n{folder / 'norm'}\n")
    inputs = DataLayer({"label": 1}, "dense", 0, (SparseInput("keys", (1,)),))
    next(NormFiles(str(folder / "norm.txt"), inputs, ReaderOptions("Norm", i64=False)).batches(1, False))


def main(folder: Path) -> None:
    log = click_log()
    rows = log.slice(0, 3).to_pylist()
    datasets = make_datasets(folder, log)
    for model in models.__all__:
        data, declared = first_fit(model, datasets)
        if HAS_TORCH:
            train(model, data, folder / model)
        else:
            save_untrained(declared, data, folder / model)
        score(folder / model, rows)
    read_norm_file(folder)
    if HAS_TORCH:
        raw = {"model_dir": folder / "deepfm", "data": folder / "a.csv", **ON_THE_CPU}
        evaluate(group_by="user", **raw)
        predict(output=folder / "scores.parquet", **raw)
        train("deepfm", folder / "criteo", folder / "other", ema_decay=0.9, accumulate_batches=2)
        train("deepfm", folder / "criteo", folder / "warm", init_from=folder / "other", kernels="reference")
    else:  # the HugeCTR engine uses these, but needs a GPU
        keys = np.arange(2)
        StoredVectors(TableRows(keys, None, np.zeros((len(keys), 1), np.float32))).of(keys)
        group_auc([(keys.astype(np.float32), keys.astype(np.float32), keys)], len(keys))
    if all(map(importlib.util.find_spec, ("httptools", "prometheus_client", "uvicorn", "uvloop"))):
        serve(folder / "deepfm", rows[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
