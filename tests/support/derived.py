"""A small log with a side table, and a workflow that uses every kind of derived feature."""

import numpy as np
import pandas as pd

from preprocess import (
    Categorify,
    DatePart,
    FillMissing,
    HashedCross,
    JoinExternal,
    JoinGroupby,
    LogOp,
    Normalize,
    QuantileBuckets,
    Rename,
    SequenceOf,
    Split,
    TargetEncoding,
    Workflow,
)

USERS = pd.DataFrame({"user": range(30), "age": np.arange(30) * 1.5 + 18, "city": list("abc") * 10})


def log(rows, seed=0):
    """A quarter of the rows have a user whom USERS lacks, and a tenth have no site."""
    random = np.random.default_rng(seed)
    user = random.integers(0, 40, rows)
    return pd.DataFrame(
        {
            "click": (random.random(rows) < 0.1 + user / 60).astype(int),
            "user": user,
            "item": random.integers(0, 12, rows),
            "seen": ["|".join(map(str, random.integers(5, 20, 2))) for _ in range(rows)],
            "site": np.where(random.random(rows) < 0.1, None, random.choice(["x", "y", "z"], rows)),
            "price": random.gamma(2, 3, rows).round(2),
            "time": 1_700_000_000 + random.integers(0, 10**6, rows),
            "device": [{"os": os} for os in random.choice(["ios", "android"], rows).tolist()],
            "vec": random.random((rows, 2)).round(3).tolist(),
        }
    )


def every_operator():
    joined = "user" >> JoinExternal(USERS, on="user")
    features = (
        (joined["user", "city"] >> Categorify())
        + (joined["age"] >> Normalize() >> FillMissing())
        + ([["item", "seen"]] >> Split() >> Categorify())
        + ("seen" >> SequenceOf("item", 1) >> Rename(name="latest"))
        + ("price" >> QuantileBuckets(4) >> Rename(postfix="_band"))
        + (["price", "vec[0]", "vec[1]"] >> Normalize())
        + ("device.os" >> Categorify())
        + ("time" >> DatePart("hour", "Europe/Paris") >> Categorify())
        + ([["site", "time_hour"], ["site", "city"]] >> Categorify(encode_type="combo"))
        + (["site", "item"] >> HashedCross(50))
        + (["site", ["user", "site"]] >> JoinGroupby() >> LogOp())
        + (["user", ["item", "site"]] >> TargetEncoding("click") >> Normalize())
        + ("item" >> TargetEncoding("click", time="time") >> QuantileBuckets(3))
    )
    return Workflow(features, label="click")
