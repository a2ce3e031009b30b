"""Launchers, processes, the environment and users' code."""
