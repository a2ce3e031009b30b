"""Writes the checkpoints and the model of a run."""
