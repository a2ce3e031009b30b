"""Exact, streaming metrics, shared by training and evaluation."""
