"""Raw click logs to datasets and a fitted workflow. See docs/preprocessing.md."""

from preprocess.job import preprocess
from preprocess.operators import Categorify, Clip, FillMissing, LogOp, Normalize
from preprocess.workflow import Workflow

__all__ = ["Categorify", "Clip", "FillMissing", "LogOp", "Normalize", "Workflow", "preprocess"]
