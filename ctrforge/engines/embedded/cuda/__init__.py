"""The tuned path for NVIDIA's GPUs."""
