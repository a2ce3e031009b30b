"""Five public click logs, each as training, validation and test rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ctrforge.data import criteo as criteo_layout

LABEL = "label"


@dataclass(frozen=True)
class Log:
    """A log's rows. `quantities` tells the baselines which columns are not categories."""

    train: pd.DataFrame
    valid: pd.DataFrame
    test: pd.DataFrame
    quantities: list[str]

    @property
    def categories(self) -> list[str]:
        return [name for name in self.train if name not in (LABEL, *self.quantities)]


def criteo(data: Path) -> Log:
    """The sample has no test rows, so its validation rows serve as those too."""
    types = {
        **dict.fromkeys(criteo_layout.CATEGORICAL, str),
        **dict.fromkeys(criteo_layout.CONTINUOUS, "Int64"),
    }
    train, valid = (
        pd.read_csv(data / f"criteo/{name}.tsv.gz", sep="\t", names=criteo_layout.COLUMNS, dtype=types)
        for name in ("train", "valid")
    )
    return Log(train, valid, valid, list(criteo_layout.CONTINUOUS))


def kuairand(data: Path, outcomes: Sequence[str] = ()) -> Log:
    """The label is the click. `outcomes` names further signals to keep, such as `is_like`."""
    folder = data / "kuairand"
    rows = pd.concat(map(pd.read_csv, sorted(folder.glob("log_*.csv.gz"))))
    rows = rows[rows["time_ms"] > 1650815523456]
    for name in ("user_features_pure", "video_features_basic_pure"):
        rows = rows.merge(pd.read_csv(folder / f"{name}.csv.gz"), how="left")
    rows = rows.assign(label=rows["is_click"], hour=rows["hourmin"] // 100)
    categories = ["user_id", "video_id", "tab", "hour", "author_id", "music_type", "upload_type"]
    categories += ["user_active_degree", "is_video_author"]
    quantities = ["duration_ms", "follow_user_num", "fans_user_num", "friend_user_num", "register_days"]
    part = np.digitize(rows["date"], [20220505, 20220507])
    return Log(
        *(rows.loc[part == n, [LABEL, *outcomes, *categories, *quantities]] for n in range(3)), quantities
    )


def frappe(data: Path) -> Log:
    return Log(
        *(pd.read_csv(data / f"frappe/{name}.csv.gz") for name in ("train-rebuilt", "valid", "test")), []
    )


def census(data: Path) -> Log:
    """Income over $50,000, in a random split of 70, 15 and 15%. Field 25 is a sampling weight."""
    names = [f"f{number}" for number in range(1, 43)]
    rows = pd.read_csv(data / "census-income/census-income.test.gz", names=names, skipinitialspace=True)
    rows = rows.assign(label=(rows["f42"] == "50000+.").astype(int)).drop(columns=["f8", "f25", "f42"])
    part = np.digitize(np.random.default_rng(0).random(len(rows)), [0.7, 0.85])
    return Log(*(rows[part == n] for n in range(3)), ["f1", "f6", "f17", "f18", "f19", "f31", "f40"])


def movielens(data: Path) -> Log:
    """Ratings of 4 and up in MovieLens-100K, in a split by time of 80, 10 and 10%."""
    folder = data / "movielens-100k"
    rows = pd.read_csv(folder / "u.data.gz", sep="\t", names=["user", "item", "rating", "time"])
    users = pd.read_csv(folder / "u.user", sep="|", names=["user", "age", "gender", "occupation", "zip"])
    films = pd.read_csv(folder / "u.item", sep="|", header=None, encoding="latin-1")
    genres = films.iloc[:, 5:].astype(str).agg("".join, axis=1).radd("g")
    films = pd.DataFrame({"item": films[0], "year": films[2].str[-4:].astype("Int64"), "genres": genres})
    rows = rows.merge(users).merge(films).sort_values("time", kind="stable")
    rows = rows.assign(label=(rows["rating"] >= 4).astype(int)).drop(columns=["rating", "time"])
    part = np.digitize(np.arange(len(rows)) / len(rows), [0.8, 0.9])
    return Log(*(rows[part == n] for n in range(3)), ["age", "year"])


LOGS: dict[str, Callable[[Path], Log]] = {
    read.__name__: read for read in (criteo, kuairand, frappe, census, movielens)
}
