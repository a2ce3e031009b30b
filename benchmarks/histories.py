"""DIN and BST with their defaults, on the films that MovieLens' users liked last.

Each of a user's last 32 liked films is a positive row, with the 20 films before it as the history. Its
negative row has a film that the user never liked, drawn by popularity. A user's last film is the test, and
the one before it validates.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from inference import evaluate
from preprocess import preprocess
from trainer import train

TARGET_AUC = 0.815
_FILMS_PER_USER, _HISTORY = 32, 20


def write_rows(liked_file: Path, folder: Path, seed: int = 0) -> None:
    """Writes the Parquet files train, valid and test, with the columns user, item, history and label."""
    liked = pd.read_csv(liked_file)
    random = np.random.default_rng(seed)
    every_like = liked["movie_id"].to_numpy()
    rows = []
    for user, films in liked.groupby("user_id")["movie_id"].agg(list).items():
        for position in range(max(1, len(films) - _FILMS_PER_USER), len(films)):
            while (other := int(every_like[random.integers(len(every_like))])) in films:
                pass
            part = {1: "test", 2: "valid"}.get(len(films) - position, "train")
            history = films[max(0, position - _HISTORY) : position]
            rows += [(part, user, films[position], history, 1), (part, user, other, history, 0)]
    table = pd.DataFrame(rows, columns=["part", "user", "item", "history", "label"])
    for part, own in table.groupby("part"):
        own.drop(columns="part").to_parquet(folder / f"{part}.parquet", index=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("liked", type=Path, help="CSV of user_id and movie_id, sorted by user and time")
    parser.add_argument("--without_user", action="store_true", help="leave the user's id out of the features")
    arguments = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_rows(arguments.liked, folder)
        preprocess(
            train=[folder / "train.parquet"],
            valid=[folder / "valid.parquet"],
            output=folder / "data",
            label=["label"],
            drop=["user"] if arguments.without_user else [],
            sequence=["history:item"],
        )
        for model in ("din", "bst"):
            data = {"train_data": folder / "data/train", "valid_data": folder / "data/valid"}
            result = train(**data, model=model, model_dir=folder / model)
            auc = evaluate(model_dir=folder / model, data=[folder / "test.parquet"])["auc"]
            missed |= auc < TARGET_AUC
            verdict = "MISSED" if auc < TARGET_AUC else "ok"
            print(f"{model}: validation AUC {result['auc']:.4f}, test AUC {auc:.4f}; {TARGET_AUC} {verdict}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
