"""The one place where bytes become pictures and sound."""
