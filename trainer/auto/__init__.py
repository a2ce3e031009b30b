"""Chooses features and a model for a raw log, and trains it. See docs/auto.md."""

from trainer.auto.job import auto

__all__ = ["auto"]
