"""Compiles the extension and its CUDA kernels, and loads them.

setup.py and `make cuda-build` import this folder as a package of its own, so that nothing is
compiled on the way. That is why all but `loader` use relative imports.
"""
