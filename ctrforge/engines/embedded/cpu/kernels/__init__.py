"""The CPU backend's numba kernels. Their results do not depend on the number of threads."""
