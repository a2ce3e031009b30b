"""The tuned CPU backend, which compiles any graph into fused numba kernels over reused buffers."""
