"""numba settings, intrinsics and SIMD vectors, for the compiled kernels."""
