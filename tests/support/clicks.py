"""A small click log whose true click probabilities are known."""

import numpy as np
import pandas as pd

FEATURES = ["site", "user", "price"]
# Settings with which a model learns this log in a moment.
QUICK = {"hidden": [8], "dim": 2, "dropout": 0.0, "per_gpu_batch_size": 256, "max_iter": 120, "lr": 0.02}


def click_log(rows, seed=0):
    """Rows with a click rate near 0.15, and a weight `w` that is higher for clicks and sometimes 0."""
    random = np.random.default_rng(seed)
    site, price = random.integers(6, size=rows), random.normal(size=rows).round(3)
    clicks = (random.random(rows) < 1 / (1 + np.exp(3.2 - 0.4 * site - price))).astype(int)
    return pd.DataFrame(
        {
            "click": clicks,
            "site": [f"s{number}" for number in site],
            "user": [f"u{number}" for number in random.integers(12, size=rows)],
            "price": price,
            "w": random.integers(4, size=rows) * (1 + 2 * clicks) / 2,
        }
    )
