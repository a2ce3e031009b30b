"""Saved models and checkpoints: their folders, HugeCTR's weight files, and key lookup in them."""
