"""`mmoe` on KuaiRand's click, long view and like, against a separate model for each label.

Every model has its default settings, and stops early on the validation days. Of the separate models, each
label gets the kind that is best on those days. The target is on the test days' AUC, averaged over the seeds.
"""

import argparse
import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.logs import LABEL, Log, kuairand
from benchmarks.timing import verdict
from inference import Predictor
from preprocess import preprocess
from trainer import train

LABELS = {"click": LABEL, "long view": "long_view", "like": "is_like"}
MARGIN = 0.002


def aucs(log: Log, labels: Sequence[str], model: str, seeds: int, work: Path) -> np.ndarray:
    """Trains one model on these labels, and returns their mean AUCs as `[validation and test, labels]`."""
    data = work / "+".join(labels)
    if not data.exists():
        categories = [name for name in log.categories if name not in LABELS.values()]
        columns = [*labels, *categories, *log.quantities]
        rows = {"train": log.train[columns], "valid": log.valid[columns]}
        preprocess(**rows, label=labels, categorical=categories, continuous=log.quantities, output=data)
    results = []
    for seed in range(seeds):
        folder = data / f"{model}{seed}"
        train(train_data=data / "train", valid_data=data / "valid", model=model, seed=seed, model_dir=folder)
        predictor = Predictor(folder)
        for part in (log.valid, log.test):
            scores = predictor.score(part).reshape(len(part), -1).T
            results.append([roc_auc_score(part[name], own) for name, own in zip(labels, scores, strict=True)])
    return np.reshape(results, (seeds, 2, -1)).mean(0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    shared = Path(os.environ.get("CTRFORGE_TEST_DATA", ""), "data")
    parser.add_argument("folder", type=Path, nargs="?", default=shared)
    parser.add_argument("--separate", nargs="+", default=["deepfm", "mmoe"], metavar="MODEL")
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    logging.disable(logging.INFO)
    log = kuairand(given.folder, [column for column in LABELS.values() if column != LABEL])
    met = []
    with tempfile.TemporaryDirectory() as work:
        together = aucs(log, list(LABELS.values()), "mmoe", given.seeds, Path(work))
        for (name, column), ours in zip(LABELS.items(), together.T, strict=True):
            alone = {
                kind: aucs(log, [column], kind, given.seeds, Path(work))[:, 0] for kind in given.separate
            }
            for kind, (valid, test) in [("mmoe on all labels", ours), *alone.items()]:
                print(f"{name:10} {kind:20} validation {valid:.4f}  test {test:.4f}", flush=True)
            best = max(alone, key=lambda kind: alone[kind][0])
            met.append(verdict(f"within {MARGIN} of {best} alone", ours[1] >= alone[best][1] - MARGIN))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
