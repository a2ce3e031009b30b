"""numba kernels. Their results do not depend on the count of threads."""
