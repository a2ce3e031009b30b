"""HugeCTR's layers as immutable data. Each knows its checks, output shapes, weights and JSON."""

from ctrforge.graph.layers import crossing, dense, elementwise, embedding, losses, routing

# Importing a module registers its layers.
__all__ = ["crossing", "dense", "elementwise", "embedding", "losses", "routing"]
