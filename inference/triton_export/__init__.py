"""Writes a model repository for NVIDIA's Triton Inference Server, and holds the code that it runs."""
