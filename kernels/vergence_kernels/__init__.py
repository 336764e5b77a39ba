"""The engine's arithmetic. `torch/`, `triton/` and `cpu/` do the same jobs, in files of the same names.

`ops.select_ops` chooses between them. This package is internal to Vergence.
"""
