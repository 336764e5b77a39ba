"""Starts the workers, watches them and talks to them: one on the engine's thread, or a process for each rank."""
