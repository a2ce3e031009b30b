"""Runs a workflow over raw data: fitting, splitting, transforming and shuffling."""
