"""The GPU back end: Triton kernels and CUDA graphs."""
