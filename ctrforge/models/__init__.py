"""The built-in models, each a short function in the DSL."""

from ctrforge.models.deepfm import deepfm
from ctrforge.models.dlrm import dlrm

__all__ = ["deepfm", "dlrm"]
