"""Trains a model and saves it. See docs/training.md."""

from trainer.job import train

__all__ = ["train"]
