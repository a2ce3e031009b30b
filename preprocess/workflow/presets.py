"""The ready-made workflows that --preset names."""

from ctrforge.data import criteo
from preprocess.workflow.definition import Workflow
from preprocess.workflow.operators import Categorify, Clip, FillMissing, LogOp, Normalize

_MAX_IDS = 10_000_000
_CLIPPED_CONTINUOUS = criteo.CONTINUOUS >> FillMissing() >> Clip(min_value=0)

PRESETS = {
    # Rare values share an id, which curbs overfitting and trains the id that unseen values get.
    "criteo": Workflow(
        (criteo.CATEGORICAL >> Categorify(freq_threshold=10, max_size=_MAX_IDS))
        + (_CLIPPED_CONTINUOUS >> LogOp() >> Normalize()),
        label=criteo.LABEL,
        names=criteo.COLUMNS,
    ),
    "criteo-classic": Workflow(
        (criteo.CATEGORICAL >> Categorify(max_size=_MAX_IDS)) + (_CLIPPED_CONTINUOUS >> Normalize()),
        label=criteo.LABEL,
        names=criteo.COLUMNS,
    ),
}
