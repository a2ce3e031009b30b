"""AutoInt (Song et al., 2019). Train it with `--model examples/autoint.py:autoint`."""

from ctrforge import graph as g


def autoint(x: g.Inputs, dim: int = 16, heads: int = 2, layers: int = 3) -> g.Tensor:
    """Lets the fields' vectors attend to each other, in several residual layers."""
    continuous = g.reshape(g.weight_multiply(x.dense, dim), *x.dense.shape, dim)
    fields = g.concat(g.embedding(x.sparse, dim), continuous, axis=1)
    for _ in range(layers):
        fields = g.relu(g.self_attention(fields, heads=heads) + g.linear(fields, dim))
    return g.linear(g.flatten(fields), 1)
