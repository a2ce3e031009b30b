"""Uses saved models. See docs/evaluation.md."""

from inference.evaluation import evaluate

__all__ = ["evaluate"]
