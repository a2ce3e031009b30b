"""The embedded engine, which trains and scores HugeCTR's models on PyTorch. See docs/engine.md."""
