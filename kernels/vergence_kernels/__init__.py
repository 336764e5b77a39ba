"""The engine's arithmetic. `NAME_triton.py` holds kernels, and `NAME.py` their plain PyTorch twins.

`ops.select_ops` chooses between them. This package is internal to Vergence.
"""
