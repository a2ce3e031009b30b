"""The backend for NVIDIA's GPUs: Triton kernels, and a step that is recorded as a CUDA graph."""
