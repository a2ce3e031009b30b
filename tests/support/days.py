"""A log of several days whose ads change, and its preprocessing day by day."""

import numpy as np
import pandas as pd

import preprocess as p

FEATURES = (["ad", "site"] >> p.Categorify()) + ("tags" >> p.Split() >> p.Categorify()) + "price"
SETTINGS = {"hidden": [4], "dim": 2, "dropout": 0, "batch_size": 20, "lr": 0.02}


def day_rows(day, count=120):
    """One day's rows. Each ad and each tag is shown on two days."""
    random = np.random.default_rng(day)
    ads = 5 * day + np.arange(count) % 10
    tags = ["|".join(f"t{day + n}" for n in random.integers(2, size=1 + day % 3)) for _ in ads]
    return pd.DataFrame(
        {
            "ad": [f"ad{ad}" for ad in ads],
            "site": random.choice(list("abc"), count),
            "tags": tags,
            "price": random.random(count),
            "click": (random.random(count) < 0.2 + 0.6 * (ads % 2)).astype(int),
        }
    )


def preprocess_days(folder, days, **extending):
    """Fits on the first day and extends on each later one. Returns the folders, named `day N`."""
    folders = [folder / f"day {day}" for day in range(days)]
    for day, output in enumerate(folders):
        recipe = {"workflow": p.Workflow(FEATURES, label="click")}
        if day:
            recipe = {"workflow": folders[day - 1], "extend": True, **extending}
        p.preprocess(train=day_rows(day), valid=day_rows(day, 60), output=output, shuffle=False, **recipe)
    return folders
