"""Turns raw tables into datasets and a fitted workflow. See docs/preprocessing.md."""

from preprocess.job import preprocess
from preprocess.recipes import get_embedding_sizes
from preprocess.workflow.definition import Workflow
from preprocess.workflow.operators import (
    Bucketize,
    Categorify,
    Clip,
    Columns,
    FillMedian,
    FillMissing,
    HashBucket,
    LogOp,
    Normalize,
    Split,
)

__all__ = [
    "Bucketize",
    "Categorify",
    "Clip",
    "Columns",
    "FillMedian",
    "FillMissing",
    "HashBucket",
    "LogOp",
    "Normalize",
    "Split",
    "Workflow",
    "get_embedding_sizes",
    "preprocess",
]
