"""Evaluates saved models, scores rows with them, and exports them to ONNX."""

import ctrforge  # noqa: F401  (first, so that Ctrl-C is handled while the libraries are imported)
from inference.commands.evaluate import evaluate
from inference.commands.export import export
from inference.commands.predict import predict
from inference.scoring.predictor import Predictor

__all__ = ["Predictor", "evaluate", "export", "predict"]
