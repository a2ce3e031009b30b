"""The default Criteo DeepFM and raw rows for it, for the benchmarks of serving."""

import subprocess
import sys
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from ctrforge.data import criteo
from preprocess import preprocess
from trainer import train

ROWS = 5000


def criteo_models(folder: Path | None, work: Path, count: int = 1) -> tuple[list[Path], list[dict]]:
    """Trains models with different seeds, and returns them with some validation rows as dicts.

    Without a `folder` of real rows, they are synthetic. Every field is in every row, if only as null.
    """
    files = {
        name: folder / f"{name}.tsv.gz" if folder else work / f"{name}.tsv" for name in ("train", "valid")
    }
    for seed, (file, rows) in enumerate(
        zip(() if folder else files.values(), (130_000, 16_000), strict=False)
    ):
        flags = "--rows", str(rows), "--seed", str(seed), "--output", file
        subprocess.run(
            [sys.executable, "-m", "ctrforge", "generate", *flags], check=True, capture_output=True
        )
    data = preprocess(preset="criteo", **files, output=work / "data")
    models = [work / f"model{seed}" for seed in range(count)]
    for seed, model in enumerate(models):
        train(train_data=data["train"], valid_data=data["valid"], model_dir=model, seed=seed)
    table = csv.read_csv(
        files["valid"],
        csv.ReadOptions(column_names=criteo.COLUMNS),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(
            column_types=dict.fromkeys(criteo.CATEGORICAL, pa.string()), strings_can_be_null=True
        ),
    )
    return models, table.drop_columns(criteo.LABEL).slice(0, ROWS).to_pylist()
