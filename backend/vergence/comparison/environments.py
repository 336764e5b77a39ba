"""The environment in which a checkpoint's own code runs as the reference."""

from ..checkpoint import Checkpoint
from ..families import own_code_of


def how_to_run(checkpoint: Checkpoint, cause: str, trusted: bool) -> str:
    """The remedy for a reference that failed with `cause`, if one is known."""
    own, config = own_code_of(checkpoint), checkpoint.config.values
    brings_code = own is not None or "auto_map" in config
    steps = ["It needs its own code; allow that with --trust-remote-code."] * (brings_code and not trusted)
    version = config.get("transformers_version")
    if own or (version and (brings_code or cause.startswith(("Import", "ModuleNot", "Attribute")))):
        packages = own.packages if own else f"transformers=={version}"
        clone = f", put a clone of {own.repository} on its PYTHONPATH" if own and own.repository else ""
        steps.append(
            f"To run it in the environment that it was written for: python -m venv old && old/bin/pip install torch "
            f"torchvision {packages}{clone}, then --reference-python old/bin/python."
        )
    return " ".join(steps)
