"""The `vergence` command."""

from .app import main

__all__ = ["main"]
