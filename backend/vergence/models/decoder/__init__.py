"""The one decoder that serves every family."""
