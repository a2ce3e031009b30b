"""Uses saved models. See docs/evaluation.md, docs/prediction.md and docs/export.md."""

from inference.evaluation import evaluate
from inference.export import export
from inference.prediction import predict
from inference.predictor import Predictor

__all__ = ["Predictor", "evaluate", "export", "predict"]
