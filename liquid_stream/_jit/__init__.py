"""The compiler layer: how kernels are compiled by numba, cached and linked.

This is the only package that imports numba's internals, `numba.extending`, `llvmlite` or `ctypes`.
"""
