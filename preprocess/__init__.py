"""Turns raw tables into datasets and a fitted workflow. See docs/preprocessing.md."""

from preprocess.job import preprocess
from preprocess.recipes import get_embedding_sizes
from preprocess.workflow.columns import Columns
from preprocess.workflow.definition import Workflow
from preprocess.workflow.derived import DatePart, HashedCross, Rename
from preprocess.workflow.encoders import JoinGroupby, TargetEncoding
from preprocess.workflow.joins import JoinExternal
from preprocess.workflow.operators import (
    Bucketize,
    Categorify,
    Clip,
    FillMedian,
    FillMissing,
    HashBucket,
    LogOp,
    Normalize,
    QuantileBuckets,
    Split,
)
from preprocess.workflow.sequences import SequenceOf

__all__ = [
    "Bucketize",
    "Categorify",
    "Clip",
    "Columns",
    "DatePart",
    "FillMedian",
    "FillMissing",
    "HashBucket",
    "HashedCross",
    "JoinExternal",
    "JoinGroupby",
    "LogOp",
    "Normalize",
    "QuantileBuckets",
    "Rename",
    "SequenceOf",
    "Split",
    "TargetEncoding",
    "Workflow",
    "get_embedding_sizes",
    "preprocess",
]
