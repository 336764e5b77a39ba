"""The kernels for CPUs. They are written in C (in `c/`), and compiled at the first start.

They compute in float32 and in a fixed order. The file of the same name in `torch/` documents each signature.
"""
