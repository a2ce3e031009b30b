"""Layers as immutable data. Each knows its checks, output shapes, weights and JSON."""

from ctrforge.graph.layers import (
    attention,
    crossing,
    dense,
    elementwise,
    embedded_only,
    embedding,
    losses,
    routing,
)

# Importing a module registers its layers.
__all__ = ["attention", "crossing", "dense", "elementwise", "embedded_only", "embedding", "losses", "routing"]
