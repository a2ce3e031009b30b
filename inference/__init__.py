"""Evaluates saved models, scores rows with them, exports them, and serves them."""

import ctrforge  # noqa: F401  (first, so that Ctrl-C is handled while the libraries are imported)
from inference.commands.evaluate import evaluate
from inference.commands.export import export
from inference.commands.predict import predict
from inference.commands.serve import serve
from inference.scoring.predictor import Predictor

__all__ = ["Predictor", "evaluate", "export", "predict", "serve"]
