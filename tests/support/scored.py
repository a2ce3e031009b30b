"""Small trained models of each task, with their raw rows."""

import numpy as np
import pandas as pd
import pytest

import preprocess as p
from ctrforge import graph as g
from trainer import train

# A column name and values that would run as code if a page or a spreadsheet did not quote them.
ODD = '<img src=x onerror="document.title=1">'
SHOPS = ["north", "=1+1", "</svg><script>document.title=2</script>", "NA", "260"]


def shop_rows(count, seed, users=40):
    """Random raw rows with columns of every kind, two binary labels and a numeric one."""
    random = np.random.default_rng(seed)
    user, price = random.integers(users, size=count), random.gamma(2, 10, count).round(2)
    chance = 1 / (1 + np.exp(1 - np.sin(user) * 2 + price / 40))
    return pd.DataFrame(
        {
            "row": [f"{number:05}" for number in range(count)],
            "user": user,
            ODD: random.choice(SHOPS, count),
            "tags": [
                "|".join(random.choice(list("abcdefg"), size)) for size in random.integers(4, size=count)
            ],
            "word": [f"é{number}" for number in random.integers(users, size=count)],
            "code": random.integers(-50, 50, count),
            "price": np.where(random.random(count) < 0.1, np.nan, price),
            "age": random.integers(10, 90, count),
            "stars": np.where(random.random(count) < 0.1, np.nan, random.integers(1, 4, count)),
            "clicked": (random.random(count) < chance).astype(int),
            "bought": (random.random(count) < chance / 2).astype(int),
            "spent": (100 * chance + random.gamma(1, 5, count)).round(1),
        }
    )


# These features use every operator.
FEATURES = (
    ("user" >> p.Categorify(num_buckets=3))
    + ("tags" >> p.Split() >> p.Categorify(max_size=8))
    + ([ODD] >> p.Categorify())
    + ("word" >> p.HashBucket(1000))
    + ("code" >> p.HashBucket(7, "modulus"))
    + ("age" >> p.Bucketize([18, 40, 65]))
    + ("price" >> p.FillMedian() >> p.Clip(1, 60) >> p.LogOp() >> p.Normalize())
    + ("stars" >> p.FillMissing(2))
)


def train_on(folder, preprocessing, **settings):
    """Preprocesses rows and trains briefly on them, into `data` and `model` in the folder."""
    data = p.preprocess(**preprocessing, output=folder / "data", shuffle=False)
    usual = {"per_gpu_batch_size": 100, "max_iter": 12, "lr": 0.05, "display_interval": 4, "eval_interval": 6}
    train(train_data=data["train"], valid_data=data["valid"], model_dir=folder / "model", **usual | settings)
    return folder


def shop_model(folder, features=FEATURES, label="clicked", regression=False, **settings):
    """Trains a model on shop rows, and writes `valid.csv`, which has users and words that training lacks."""
    shop_rows(700, 2, users=44).to_csv(folder / "valid.csv", index=False)
    workflow = p.Workflow(features, label=label, regression=regression, keep="row")
    files = {"train": shop_rows(600, 1), "valid": folder / "valid.csv", "workflow": workflow}
    return train_on(folder, files, **{"dim": 3, "hidden": [6], **settings})


def ranking_model(folder, **settings):
    """Trains a ranking model, and writes `lists.txt`: 30 users' held-out items, each with 19 negatives."""
    random = np.random.default_rng(0)
    orders = [random.permutation(60) for _ in range(30)]
    pairs = pd.DataFrame([(user, item) for user, items in enumerate(orders) for item in items[:15]])
    lines = (
        f"({user},{items[15]}) {' '.join(map(str, items[16:35]))}\n" for user, items in enumerate(orders)
    )
    (folder / "lists.txt").write_text("".join(lines))
    files = {
        "train": pairs.set_axis(["user", "item"], axis=1),
        "valid": folder / "lists.txt",
        "preset": "ncf",
    }
    return train_on(folder, files, **{"model": "gmf", "factors": 3, **settings})


def shared_bottom(x, dim, hidden):
    """A multi-task model: one MLP, with a linear head for each label."""
    features = g.mlp(g.concat(g.flatten(g.embedding(x.sparse, dim)), x.dense), hidden, activate_last=True)
    return {label: g.linear(features, 1) for label in x.labels}


_made = {}


def _fixture(name, make, **settings):
    """Makes a fixture for a trained model, which is trained once and shared by all test files."""

    def made(tmp_path_factory):
        if name not in _made:
            _made[name] = make(tmp_path_factory.mktemp(name), **settings)
        return _made[name]

    return pytest.fixture(made, name=name)


shop = _fixture("shop", shop_model)
spending = _fixture(
    "spending", shop_model, label="spent", regression=True, log_target=True, model="wdl", dim=8
)
ranked = _fixture("ranked", ranking_model)
two_labels = _fixture(
    "two_labels",
    shop_model,
    features=("user" >> p.Categorify()) + ("stars" >> p.FillMissing()),
    label=["bought", "clicked"],
    model=shared_bottom,
)
