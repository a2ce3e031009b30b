"""A small click log for each day, for the tests of pipelines."""

import numpy as np
import pandas as pd

SMALL_MODEL = {"dim": 2, "hidden": [4], "batch_size": 100, "max_iter": 30, "lr": 0.05, "preflight": False}


def day_of_clicks(day, rows=1500, shuffled=False):
    """Each day has two new ads. The day's last fifth of rows is marked as `held_out`."""
    random = np.random.default_rng(day)
    ad, price = random.integers(20 + 2 * day, size=rows), random.normal(size=rows)
    click = random.random(rows) < 1 / (1 + np.exp(price - 2 * np.sin(ad)))
    held_out = np.arange(rows) >= 0.8 * rows
    if shuffled:
        click[~held_out] = random.permutation(click[~held_out])
    ids = [f"{day}-{number}" for number in range(rows)]
    columns = {"id": ids, "day": f"2026-05-{day:02}", "held_out": held_out, "ad": 2**60 + ad, "price": price}
    return pd.DataFrame({**columns, "click": click.astype(int)})


def write_day(folder, day, **options):
    """Writes `train-DATE.csv` and `valid-DATE.csv`."""
    rows = day_of_clicks(day, **options)
    for name, part in (("train", rows[~rows.held_out]), ("valid", rows[rows.held_out])):
        part[["ad", "price", "click"]].to_csv(folder / f"{name}-2026-05-{day:02}.csv", index=False)
