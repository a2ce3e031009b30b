"""A log with planted rates of clicks and of purchases, in which a purchase is seen only after a click."""

import numpy as np
import pandas as pd
from scipy.special import expit

FEATURES = ["site", "item", "price"]


def funnel(rows, seed=0):
    """Returns the log, and each row's true click rate and purchase rate given a click.

    `buy` is missing on unclicked rows, and `spend` on those without a purchase.
    """
    random = np.random.default_rng(seed)
    site, item = random.integers(6, size=(2, rows))
    price = random.normal(size=rows).round(3)
    click_rate = expit(-0.5 + 0.5 * (site - 2.5) - 0.2 * (item - 2.5))
    buy_rate = expit(-0.8 + 0.6 * (item - 2.5) - 0.5 * price)
    click = random.random(rows) < click_rate
    buy = np.where(click, random.random(rows) < buy_rate, np.nan)
    spend = np.where(buy == 1, 50 + 10 * price + random.normal(size=rows), np.nan).round(2)
    ids = {"site": [f"s{n}" for n in site], "item": [f"i{n}" for n in item]}
    log = pd.DataFrame({**ids, "price": price, "click": click.astype(int), "buy": buy, "spend": spend})
    return log, click_rate, buy_rate
