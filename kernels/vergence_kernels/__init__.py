"""The engine's arithmetic. `NAME.py` holds plain PyTorch twins; `NAME_triton.py` holds kernels with the same signatures.

`ops.select_ops` chooses between them. This package is internal to Vergence.
"""
