"""Compiles the CUDA kernels with NVRTC, which every CUDA build of torch brings."""
