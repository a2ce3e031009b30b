"""Uses saved models. See docs/evaluation.md, docs/prediction.md and docs/export.md."""

from inference.commands.evaluate import evaluate
from inference.commands.export import export
from inference.commands.predict import predict
from inference.scoring.predictor import Predictor

__all__ = ["Predictor", "evaluate", "export", "predict"]
