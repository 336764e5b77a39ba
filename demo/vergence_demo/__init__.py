"""The ways in: command line, page and HTTP API."""


def version() -> str:
    from importlib.metadata import distributions

    return next((found.version for found in distributions(name="vergence")), "not installed")
