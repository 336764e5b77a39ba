"""Tensor parallelism: the rank processes, the wire to them, and their supervision."""
