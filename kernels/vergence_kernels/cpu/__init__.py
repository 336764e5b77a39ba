"""The kernels for CPUs, written in C and compiled at the first start."""
