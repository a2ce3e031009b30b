"""The reference path: plain PyTorch operations on any device."""
