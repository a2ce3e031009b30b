"""Runs jobs, studies and pipelines on Vertex AI or on this machine, and deploys models.

See docs/vertex.md, docs/tuning.md and docs/pipelines.md.
"""

from vertex.deployment.registry import register
from vertex.deployment.rollout import deploy, rollback
from vertex.jobs.submit import (
    cancel,
    status,
    submit_auto,
    submit_doctor,
    submit_evaluate,
    submit_predict,
    submit_preprocess,
    submit_train,
    submit_tune,
)
from vertex.pipeline.local import run_pipeline
from vertex.pipeline.remote import schedules, submit_pipeline
from vertex.tuning.local import tune

__all__ = [
    "cancel",
    "deploy",
    "register",
    "rollback",
    "run_pipeline",
    "schedules",
    "status",
    "submit_auto",
    "submit_doctor",
    "submit_evaluate",
    "submit_pipeline",
    "submit_predict",
    "submit_preprocess",
    "submit_train",
    "submit_tune",
    "tune",
]
