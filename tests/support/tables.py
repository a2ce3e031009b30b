"""Small raw tables, and the rows that preprocessing makes of them."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from ctrforge.data.dataset import Dataset
from ctrforge.io.paths import local_path


def clicks(rows, seed=0):
    """A click log whose column `row` numbers its rows."""
    random = np.random.default_rng(seed)
    columns = {
        "row": np.arange(rows),
        "click": random.integers(2, size=rows),
        "user_id": random.integers(1000, 1040, rows),
        "city": random.choice(np.array(["Köln", "New York", "a/b=c", None], object), rows),
        "price": np.round(random.lognormal(3, size=rows), 2),
        "tags": random.choice(["a|b", "b", "c|a|b"], rows),
    }
    return pd.DataFrame(columns)


def write(folder, files):
    """Writes text or bytes to each of the paths below a folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def rows_of(folder):
    """A dataset's rows as a DataFrame."""
    parts = Dataset.open(local_path(folder)).parts
    return pd.concat([pq.read_table(part.path).to_pandas() for part in parts], ignore_index=True)


def row_numbers(folder):
    """The kept column `row` of a dataset."""
    return rows_of(folder)["row"].astype(int).tolist()
