"""The transformers side of a comparison, which runs in a process of its own.

That process may be another interpreter, with an old transformers and no Vergence. So this package imports nothing from
the rest, and keeps to what Python 3.10 has.
"""
