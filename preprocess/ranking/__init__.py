"""Prepares implicit feedback: pairs to train on, and lists of candidates to rank. See docs/tasks.md."""

from preprocess.ranking.datasets import candidate_sources, headerless_layout, ranking_sources

__all__ = ["candidate_sources", "headerless_layout", "ranking_sources"]
