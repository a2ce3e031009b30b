"""`ctrforge auto` against logistic regression, LightGBM and CatBoost, on the same rows of five logs."""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import baselines
from benchmarks.logs import LABEL, LOGS, Log
from benchmarks.timing import verdict
from inference import Predictor
from trainer.auto import auto

# On the other logs, the target is the best baseline's AUC less the margin.
AUC_TARGETS = {"criteo": 0.775, "kuairand": 0.738, "frappe": 0.986}
MARGIN = 0.001


def ctrforge_auto(log: Log) -> np.ndarray:
    """Gets CSV files, the label's name, and one thread as the baselines do."""
    with tempfile.TemporaryDirectory() as name:
        files = {part: Path(name, f"{part}.csv") for part in ("train", "valid")}
        for part, file in files.items():
            getattr(log, part).to_csv(file, index=False)
        auto(**files, label=LABEL, model_dir=Path(name, "model"), threads=1)
        return Predictor(Path(name, "model")).score(log.test)


CONTENDERS: dict[str, Callable[[Log], np.ndarray]] = {
    "logistic": baselines.logistic,
    "lightgbm": baselines.lightgbm,
    "catboost": baselines.catboost,
    "auto": ctrforge_auto,
}


def compare(data: Path, logs: Sequence[str], contenders: Sequence[str]) -> bool:
    """Prints each contender's figures on each log. Checks the targets whose contenders have run."""
    met = []
    seconds = dict.fromkeys(contenders, 0.0)
    for name in logs:
        log = LOGS[name](data)
        aucs, calibrations = {}, {}
        for contender in contenders:
            started = time.process_time()
            scores = CONTENDERS[contender](log)
            spent = time.process_time() - started
            seconds[contender] += spent
            aucs[contender] = roc_auc_score(log.test[LABEL], scores)
            calibrations[contender] = scores.mean() / log.test[LABEL].mean()
            print(
                f"{name:<10} {contender:<9} AUC {aucs[contender]:.4f}, predicted over observed "
                f"{calibrations[contender]:.3f}, {spent:.0f} CPU seconds",
                flush=True,
            )
        if "auto" in aucs:
            ours = aucs.pop("auto")
            met.append(verdict("predicted over observed within 5%", abs(calibrations["auto"] - 1) <= 0.05))
            if name in AUC_TARGETS or aucs:
                target = AUC_TARGETS.get(name) or max(aucs.values()) - MARGIN
                met.append(verdict(f"AUC {target:.4f}", ours >= target))
    if {"auto", "catboost"} <= set(contenders):
        met.append(verdict("less CPU time than CatBoost", seconds["auto"] < seconds["catboost"]))
    return all(met)
