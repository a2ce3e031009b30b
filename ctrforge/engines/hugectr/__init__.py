"""Runs a graph on NVIDIA's `hugectr` module. See docs/hugectr.md."""
