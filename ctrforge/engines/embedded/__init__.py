"""HugeCTR's mathematics and files on PyTorch. See docs/engine.md."""
