"""Two towers. Train them with `--model examples/two_towers.py:two_towers --item COLUMN...`."""

from ctrforge import graph as g


def two_towers(x: g.Inputs, item: tuple[str, ...], dim: int = 16, width: int = 32) -> g.Tensor:
    """Scores a row by the cosine of two vectors: one from the `item` columns, and one from the others."""

    def tower(columns: g.Inputs, name: str) -> g.Tensor:
        features = g.concat(g.flatten(g.embedding(columns.sparse, dim, combiner="mean")), columns.dense)
        return g.output(g.l2_normalize(g.mlp(features, [2 * width, width])), name)

    cosine = tower(x.drop(*item), "user_vector") @ tower(x.select(*item), "item_vector")
    return cosine * g.parameter(1, value=5) + g.parameter(1, value=0)
