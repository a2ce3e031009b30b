"""Checks the inputs and derives the model and schedule of a run, before its first step."""
