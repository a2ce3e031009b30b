"""The operators by the names that YAML recipes and workflow.json use."""

from preprocess.workflow import operators
from preprocess.workflow.columns import Step
from preprocess.workflow.derived import DatePart, HashedCross, Rename
from preprocess.workflow.encoders import JoinGroupby, TargetEncoding
from preprocess.workflow.sequences import SequenceOf

# The operators that version 1 of workflow.json has.
FIRST_OPERATORS: tuple[type[operators.Operator], ...] = (
    operators.Bucketize,
    operators.Categorify,
    operators.Clip,
    operators.FillMedian,
    operators.FillMissing,
    operators.HashBucket,
    operators.LogOp,
    operators.Normalize,
    operators.Split,
)
_LATER_OPERATORS: tuple[type[operators.Operator], ...] = (
    DatePart,
    JoinGroupby,
    operators.QuantileBuckets,
    SequenceOf,
    TargetEncoding,
)
# The operators that can be in a feature's chain.
OPERATORS = {operator.__name__: operator for operator in FIRST_OPERATORS + _LATER_OPERATORS}
# All that a YAML recipe can list as `operators`.
STEPS: dict[str, type[Step]] = {**OPERATORS, "HashedCross": HashedCross, "Rename": Rename}
