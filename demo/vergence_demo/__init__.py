"""The ways in: command line, page and HTTP API."""
