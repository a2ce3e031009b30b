"""Runs jobs and studies on Vertex AI, and studies on this machine. See docs/vertex.md and docs/tuning.md."""

from vertex.jobs.submit import (
    cancel,
    status,
    submit_auto,
    submit_doctor,
    submit_preprocess,
    submit_train,
    submit_tune,
)
from vertex.tuning.local import tune

__all__ = [
    "cancel",
    "status",
    "submit_auto",
    "submit_doctor",
    "submit_preprocess",
    "submit_train",
    "submit_tune",
    "tune",
]
