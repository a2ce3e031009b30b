"""Converts a saved model to ONNX."""
