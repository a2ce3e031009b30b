"""What the models reach on public data, which you must bring.

python -m benchmarks.quality [logs FOLDER]     `auto` and three baselines; FOLDER is $CTRFORGE_TEST_DATA/data
python -m benchmarks.quality ncf FOLDER        with train.pairs.tsv.gz and ml-1m.test.negative.gz
python -m benchmarks.quality rossmann FOLDER   with sales.csv.gz
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.against_trees import CONTENDERS, compare
from benchmarks.logs import LOGS
from preprocess import preprocess
from trainer import train

HR_TARGET, NDCG_TARGET = 0.69, 0.415
VALIDATION_DAYS = 42


def ncf(folder: Path, work: Path, **settings: object) -> dict:
    files = {"train": folder / "train.pairs.tsv.gz", "valid": folder / "ml-1m.test.negative.gz"}
    data = preprocess(preset="ncf", **files, output=work)
    return train(
        train_data=data["train"],
        valid_data=data["valid"],
        model="neumf",
        model_dir=work / "model",
        **settings,
    )


def rossmann(folder: Path, work: Path, **settings: object) -> tuple[float, float]:
    """The RMSPE of the MLP, and of the mean by store, weekday and promotion, on the last six weeks."""
    rows = pd.read_csv(folder / "sales.csv.gz", parse_dates=["date"], dtype={"stateholiday": str})
    rows = rows[rows.sales > 0]
    rows = rows.assign(day=rows.date.dt.day, month=rows.date.dt.month, year=rows.date.dt.year)
    is_late = rows.date > rows.date.max() - pd.Timedelta(days=VALIDATION_DAYS)
    early, late, groups = rows[~is_late], rows[is_late], ["store", "dayofweek", "promo"]
    means = late.join(early.groupby(groups).sales.mean().rename("mean"), on=groups)["mean"]
    data = preprocess(
        train=early, valid=late, label="sales", regression=True, drop=["date", "open"], output=work
    )
    result = train(
        train_data=data["train"],
        valid_data=data["valid"],
        model="mlp",
        model_dir=work / "model",
        log_target=True,
        metric="rmspe",
        **{"batch_size": 512, **settings},
    )
    return result["rmspe"], float(np.sqrt(np.mean((1 - means / late.sales) ** 2)))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", choices=["logs", "ncf", "rossmann"], nargs="?", default="logs")
    shared = Path(os.environ.get("CTRFORGE_TEST_DATA", ""), "data")
    parser.add_argument("folder", type=Path, nargs="?", default=shared)
    parser.add_argument("--logs", nargs="+", choices=list(LOGS), default=list(LOGS))
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.data == "logs":
        return 0 if compare(given.folder, given.logs, given.contenders) else 1
    with tempfile.TemporaryDirectory() as work:
        if given.data == "ncf":
            result = ncf(given.folder, Path(work), seed=given.seed)
            print(
                f"HR@10 {result['hr@10']:.4f}, NDCG@10 {result['ndcg@10']:.4f}, in {result['seconds']:.0f} s"
            )
            met = result["hr@10"] >= HR_TARGET and result["ndcg@10"] >= NDCG_TARGET
        else:
            ours, means = rossmann(given.folder, Path(work), seed=given.seed)
            print(f"RMSPE {ours:.4f}; of the means {means:.4f}")
            met = ours < means
    print(f"target {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
