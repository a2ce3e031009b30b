"""The reference backend: plain PyTorch operations on any device."""
