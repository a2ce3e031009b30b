"""The built-in models. Each is a short function from `Inputs` to a logit, written with `ctrforge.graph`.

On data with several labels, each returns a dict of logits by label.
"""

from ctrforge.models.dcn import dcn, dcnv2
from ctrforge.models.deepfm import deepfm
from ctrforge.models.dlrm import dlrm
from ctrforge.models.finalmlp import finalmlp
from ctrforge.models.fm import fm, logistic
from ctrforge.models.multitask import esmm, mmoe
from ctrforge.models.ncf import gmf, neumf
from ctrforge.models.sequential import bst, din
from ctrforge.models.tabular import mlp
from ctrforge.models.wdl import wdl

__all__ = [
    "bst",
    "dcn",
    "dcnv2",
    "deepfm",
    "din",
    "dlrm",
    "esmm",
    "finalmlp",
    "fm",
    "gmf",
    "logistic",
    "mlp",
    "mmoe",
    "neumf",
    "wdl",
]
