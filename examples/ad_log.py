"""Writes one week of a made-up advertising log as CSV, for docs/walkthrough.md.

    python examples/ad_log.py --week 1 --output week1.csv

Each row is one impression. Its chance of a click depends on the user, the ad, the site, the device, the
price and the tags, so a model has something to learn. Every week, new ads replace a third of the old ones.
"""

import argparse
import csv
from datetime import datetime, timedelta

import numpy as np

FIRST_DAY = datetime(2024, 1, 1)
SECONDS_IN_A_WEEK = 7 * 24 * 3600
USERS, SITES = 1000, 40
ADS_IN_A_WEEK, NEW_ADS_IN_A_WEEK = 150, 50
DEVICE_EFFECTS = {"phone": 0.3, "tablet": 0.0, "desktop": -0.4}
TAG_EFFECTS = {"sports": 0.5, "games": 0.4, "travel": 0.2, "food": 0.0, "news": -0.3, "finance": -0.6}


def effects(seed: int, count: int, deviation: float) -> np.ndarray:
    """Returns what each id of a column adds to the logit of a click. It is the same in every week."""
    return np.random.default_rng(seed).normal(0, deviation, count)


def write_week(week: int, rows: int, output: str) -> None:
    random = np.random.default_rng([week, rows])
    seconds = np.sort(random.integers(SECONDS_IN_A_WEEK, size=rows)) + (week - 1) * SECONDS_IN_A_WEEK
    first_ad = (week - 1) * NEW_ADS_IN_A_WEEK
    ads = first_ad + random.integers(ADS_IN_A_WEEK, size=rows)
    # Squaring makes a few users and sites far more common than the rest.
    users = (USERS * random.random(rows) ** 2).astype(int)
    sites = (SITES * random.random(rows) ** 2).astype(int)
    devices = random.choice(list(DEVICE_EFFECTS), size=rows, p=[0.6, 0.1, 0.3])
    log_prices = random.normal(3, 0.6, rows)
    has_tag = random.random((rows, len(TAG_EFFECTS))) < 0.3

    logits = (
        -1.8
        + effects(1, USERS, 0.5)[users]
        + effects(2, first_ad + ADS_IN_A_WEEK, 1.0)[ads]
        + effects(3, SITES, 0.5)[sites]
        + np.array([DEVICE_EFFECTS[device] for device in devices])
        - 0.8 * (log_prices - 3)
        + has_tag @ np.array(list(TAG_EFFECTS.values()))
    )
    clicks = random.random(rows) < 1 / (1 + np.exp(-logits))

    with open(output, "w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["time", "user", "ad", "site", "device", "price", "tags", "click"])
        for row in range(rows):
            time = FIRST_DAY + timedelta(seconds=int(seconds[row]))
            user = f"u{users[row]}" if random.random() > 0.05 else ""
            price = f"{np.exp(log_prices[row]):.2f}" if random.random() > 0.1 else ""
            tags = "|".join(tag for tag, present in zip(TAG_EFFECTS, has_tag[row], strict=True) if present)
            site = f"site{sites[row]}.example"
            writer.writerow([time, user, ads[row], site, devices[row], price, tags, int(clicks[row])])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes one week of a made-up advertising log as CSV.")
    parser.add_argument("--week", type=int, default=1, help="which week to write, counted from 1")
    parser.add_argument("--rows", type=int, default=30_000, help="the number of impressions")
    parser.add_argument("--output", required=True, help="the CSV file to write")
    arguments = parser.parse_args()
    write_week(arguments.week, arguments.rows, arguments.output)
