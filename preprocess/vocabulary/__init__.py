"""Counts categorical values and maps them to ids."""
