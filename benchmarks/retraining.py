"""Daily retraining with `--extend`, against fitting afresh: the number of ids, and AUC on the next day.

python -m benchmarks.retraining [--seed N] [--criteo FOLDER]     FOLDER has train.tsv.gz
"""

import argparse
import gzip
import logging
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ctrforge.log import log
from inference import evaluate
from preprocess import Categorify, Workflow, preprocess
from trainer import train

MAX_AUC_LOSS = 0.003
# The most that the ids may grow over the second half of the days.
MAX_GROWTH = 1.05
MIN_KEY_SHARE = 0.99
WORKFLOW = Workflow((["ad", "user", "site"] >> Categorify(freq_threshold=5)) + "bid", label="click")
_CRITEO_DAYS, _CRITEO_ROWS = 5, 25_000


@dataclass(frozen=True)
class Simulation:
    """A click log in which ads and users come and go, and the schedule on which a model learns from it."""

    days: int = 30
    window: int = 7
    rows_per_day: int = 20_000
    batch_size: int = 512
    seed: int = 0

    def rows(self, day: int) -> pd.DataFrame:
        """One day's rows. An ad runs for 2 to 10 days and a user stays for 2 to 14; sites never change."""
        random = np.random.default_rng([self.seed, day])
        bid = random.standard_normal(self.rows_per_day)
        columns, logit = {"bid": bid}, 0.3 * bid - 1.5
        kinds = [("ad", self.rows_per_day // 100, 10), ("user", self.rows_per_day // 50, 14)]
        for number, (name, arrivals, longest) in enumerate(kinds):
            ids, popularity, effect = self._present(number, day, arrivals, longest)
            drawn = random.choice(len(ids), self.rows_per_day, p=popularity / popularity.sum())
            columns[name] = ids[drawn]
            logit += effect[drawn]
        columns["site"] = random.integers(50, size=self.rows_per_day)
        logit += np.random.default_rng(self.seed).normal(0, 0.4, 50)[columns["site"]]
        return pd.DataFrame({**columns, "click": random.random(self.rows_per_day) < 1 / (1 + np.exp(-logit))})

    def _present(self, kind: int, day: int, arrivals: int, longest: int) -> list[np.ndarray]:
        """The ids that are present on a day, with each one's popularity and its effect on the logit."""
        cohorts = []
        for age in range(longest):
            cohort = day + longest - age
            random = np.random.default_rng([self.seed, cohort, 1 + kind])
            stays = random.integers(2, longest + 1, arrivals) > age
            ids = cohort * arrivals + np.arange(arrivals)
            # The long tail trains the id of unseen values, which tomorrow's new ads and users will get.
            traits = ids, random.lognormal(0, 1.5, arrivals), random.normal(0, 0.8, arrivals)
            cohorts.append([trait[stays] for trait in traits])
        return [np.concatenate(trait) for trait in zip(*cohorts, strict=True)]

    def _train(self, datasets: list[str], valid: str, folder: Path, **start: Any) -> Path:
        own = {"num_epochs": 2, "keep": "last"} if start else {"dim": 4, "hidden": [32], "dropout": 0}
        # A warm start resets Adam's state. With a tiny epsilon, one row then moves a rare id by a full step.
        adam = {"lr": 0.003, "epsilon": 1e-4}
        settings = {"batch_size": self.batch_size, "seed": self.seed, **adam, **own, **start}
        train(train_data=datasets, valid_data=valid, model_dir=folder, **settings)
        return folder

    def run(self, work: Path, compared_days: int) -> pd.DataFrame:
        """A row for each day, with its counts of ids. The last `compared_days` also have each model's AUC.

        `warm` starts from yesterday's model, and so does `growing`, without eviction. `window` starts from
        nothing on the last days' datasets, and `refit` on the same rows with a workflow that is fitted anew.
        """
        raw, datasets, results = [], [], []
        workflow = growing = WORKFLOW
        starts: dict[str, dict[str, Path]] = {"warm": {}, "growing": {}}
        for day in range(self.days):
            rows, folder = self.rows(day), work / str(day)
            held_out = len(rows) // 10
            valid = rows[:held_out]
            raw = [*raw, rows[held_out:]][-self.window :]
            today = {"train": raw[-1], "valid": valid, "extend": day > 0}
            data = preprocess(**today, workflow=workflow, evict_after=self.window, output=folder / "data")
            unbounded = preprocess(**today, workflow=growing, output=folder / "unbounded")
            workflow, growing = data["workflow"], unbounded["workflow"]
            datasets = [*datasets, data["train"]][-self.window :]
            models = {
                name: self._train([made["train"]], made["valid"], folder / name, **starts[name])
                for name, made in [("warm", data), ("growing", unbounded)]
            }
            starts = {name: {"init_from": model} for name, model in models.items()}
            result = {"ids": data["keys"], "ids without eviction": unbounded["keys"]}
            result["table rows"] = sum(file.stat().st_size // 8 for file in models["warm"].glob("*/key"))
            if day >= self.days - compared_days:
                afresh = preprocess(train=raw, valid=valid, workflow=WORKFLOW, output=folder / "afresh")
                result["ids of a refit"] = afresh["keys"]
                models["window"] = self._train(datasets, data["valid"], folder / "window")
                models["refit"] = self._train([afresh["train"]], afresh["valid"], folder / "refit")
                tomorrow = self.rows(day + 1)
                result |= {name: evaluate(model_dir=m, data=tomorrow)["auc"] for name, m in models.items()}
            results.append(result)
        return pd.DataFrame(results, index=pd.RangeIndex(1, self.days + 1, name="day"))


def criteo_keys(folder: Path, work: Path, **settings: Any) -> tuple[int, int]:
    """The keys after five days of Criteo rows were added one by one, and after one fit on all of them."""
    with gzip.open(folder / "train.tsv.gz", "rt") as stream:
        lines = stream.readlines()
    files = [work / f"day{day}.tsv" for day in range(_CRITEO_DAYS)]
    recipe: dict[str, Any] = {"preset": "criteo"}
    for day, file in enumerate(files):
        file.write_text("".join(lines[day * _CRITEO_ROWS : (day + 1) * _CRITEO_ROWS]))
        data = preprocess(train=file, output=work / file.stem, **recipe, **settings)
        recipe = {"workflow": data["workflow"], "extend": True}
    return data["keys"], preprocess(train=files, preset="criteo", output=work / "all")["keys"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--criteo", type=Path)
    given = parser.parse_args()
    log.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as work:
        days = Simulation(seed=given.seed).run(Path(work), compared_days=10)
        print(days.to_string(na_rep="", float_format="{:.5g}".format))
        aucs = days[["warm", "growing", "window", "refit"]].dropna()
        gains = aucs.drop(columns="refit").sub(aucs["refit"], axis=0)
        print(f"mean AUC on the next day: {aucs.mean().round(4).to_dict()}")
        print(f"against the refit:\n{gains.agg(['mean', 'min', 'max']).round(4)}")
        growth = days["ids"].iloc[-1] / days["ids"].iloc[len(days) // 2]
        met = growth <= MAX_GROWTH and gains[["warm", "window"]].mean().min() >= -MAX_AUC_LOSS
        if given.criteo:
            extended, at_once = criteo_keys(given.criteo, Path(work))
            forgetful, _ = criteo_keys(given.criteo, Path(work), max_pending=0)
            print(f"Criteo: {extended:,} keys by day, {at_once:,} at once, {forgetful:,} without kept counts")
            met = met and extended >= MIN_KEY_SHARE * at_once
    print(f"target {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
