"""Tools that work on a checkpoint's files without serving it."""
