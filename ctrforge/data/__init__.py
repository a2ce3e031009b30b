"""Schemas, dataset folders, the batch reader and the synthetic click log."""

from ctrforge.data.generator import generate

__all__ = ["generate"]
