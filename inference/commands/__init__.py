"""The `evaluate`, `predict` and `export` commands and their Python functions."""
