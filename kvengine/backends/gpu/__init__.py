"""The GPU back end: Triton kernels, and cuBLAS for matrix products."""
