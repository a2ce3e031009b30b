"""The classic Criteo recipe as its peers run it. Each imports only its own library.

python benchmarks/preprocessing_peers.py nvtabular|polars LOG.tsv OUTPUT
"""

import sys
from pathlib import Path

COUNTS, CATEGORIES = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
NAMES = ["label", *COUNTS, *CATEGORIES]


def nvtabular(log: str, output: Path) -> None:
    import nvtabular as nvt
    from merlin.io import Shuffle

    types = {"label": "float32", **dict.fromkeys(COUNTS, "float64"), **dict.fromkeys(CATEGORIES, "str")}
    data = nvt.Dataset(log, engine="csv", names=NAMES, sep="\t", dtype=types, cpu=True, part_size="128MB")
    categories = CATEGORIES >> nvt.ops.Categorify(max_size=10_000_000, out_path=str(output))
    counts = COUNTS >> nvt.ops.FillMissing() >> nvt.ops.Clip(min_value=0) >> nvt.ops.Normalize()
    nvt.Workflow(categories + counts + ["label"]).fit_transform(data).to_parquet(
        str(output / "train"), shuffle=Shuffle.PER_PARTITION
    )


def polars(log: str, output: Path) -> None:
    """It doesn't shuffle, which favours it."""
    import polars as pl

    types = {"label": pl.Float32, **dict.fromkeys(COUNTS, pl.Float64), **dict.fromkeys(CATEGORIES, pl.String)}
    rows = pl.scan_csv(log, separator="\t", has_header=False, schema=types)
    rows = rows.with_columns(pl.col(COUNTS).fill_null(0).clip(lower_bound=0))
    moments = rows.select(pl.col(COUNTS).mean().name.prefix("mean"), pl.col(COUNTS).std().name.prefix("std"))
    counted = [
        rows.drop_nulls(name).group_by(name).len().sort("len", name, descending=[True, False])
        for name in CATEGORIES
    ]
    found, *vocabularies = pl.collect_all([moments, *counted], engine="streaming")
    rows = rows.with_columns(
        ((pl.col(n) - found[f"mean{n}"][0]) / found[f"std{n}"][0]).cast(pl.Float32) for n in COUNTS
    )
    for name, vocabulary in zip(CATEGORIES, vocabularies, strict=True):
        vocabulary.write_parquet(output / f"{name}.parquet")
        ids = vocabulary.select(name, id=pl.int_range(3, 3 + len(vocabulary))).lazy()
        rows = (
            rows.join(ids, on=name, how="left").with_columns(pl.col("id").fill_null(1).alias(name)).drop("id")
        )
    rows.sink_parquet(output / "train.parquet", compression="snappy")


if __name__ == "__main__":
    Path(sys.argv[3]).mkdir(exist_ok=True)
    {"nvtabular": nvtabular, "polars": polars}[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
