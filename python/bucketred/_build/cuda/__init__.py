"""Compiles the CUDA kernels with NVRTC, which every CUDA build of torch brings.

A build imports this folder without the package, as `_cuda`, so its imports are relative.
"""
