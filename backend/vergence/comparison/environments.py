"""Which checkpoints need their own code as the reference, and the environment in which that code runs."""

from typing import NamedTuple

from ..checkpoint import Checkpoint


class OwnCode(NamedTuple):
    name: str  # as the reference's process knows it
    packages: str  # for pip, beside torch and torchvision
    repository: str = ""  # where the code is, if not in the checkpoint


_MINICPM = "transformers==4.40.0 timm==0.9.10 sentencepiece"
_INTERNVL = "transformers==4.40.0 timm==0.9.10 sentencepiece==0.2.0 protobuf einops"
_VITA = "transformers==4.44.2 timm==0.9.10 torchaudio einops decord six"


def own_code_of(checkpoint: Checkpoint) -> OwnCode | None:
    config = checkpoint.config.values
    if config.get("model_type") == "minicpmv":
        return OwnCode("MiniCPM-V 2.6" if "vision_config" in config else "MiniCPM-V 2", _MINICPM)
    if config.get("model_type") == "internvl_chat":
        return OwnCode("InternVL2", _INTERNVL)
    if config.get("model_type") == "vita-Qwen2" or checkpoint.has("origin_config.json"):
        return OwnCode("VITA-1.5", _VITA, "github.com/VITA-MLLM/VITA")
    return None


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
