"""The engine's options: one field for each flag, checked before anything loads."""

import math
import os
import re
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from .errors import SetupError

DTYPES = ("float32", "bfloat16", "float16")
DEFAULT_MODELS = {"cuda": "Qwen/Qwen2-VL-2B-Instruct", "cpu": "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"}
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_CHOICES = {
    "device": ("auto", "cpu", "cuda", "cuda:N"),
    "dtype": ("auto", *DTYPES),
    "vision_dtype": ("auto", *DTYPES),
    "attention": ("auto", "triton", "flash-attn", "sdpa"),
    "quantization": ("none", "int8", "int4", "fp8"),
    "model_impl": ("auto", "transformers"),
    "draft": ("auto", "off"),
}
_COUNTS = (
    *("tp", "min_pixels", "max_pixels", "max_model_len", "max_batch_size", "max_new_tokens"),
    *("max_step_tokens", "max_queue", "num_blocks", "block_size"),
)
_NAMES = {"model": "a hub id or a folder", "revision": "a branch, a tag or a commit", "chat_template": "a file"}
_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


@dataclass(frozen=True)
class Options:
    """None leaves a value to the checkpoint and the hardware."""

    DTYPES: ClassVar = DTYPES
    ATTENTIONS: ClassVar = _CHOICES["attention"]
    QUANTIZATIONS: ClassVar = _CHOICES["quantization"]
    DEFAULT_MODELS: ClassVar = DEFAULT_MODELS  # for each type of device

    model: str | None = None
    revision: str | None = None
    chat_template: str | None = None  # a file
    device: str = "auto"
    tp: int = 1
    dtype: str = "auto"
    vision_dtype: str | None = None
    attention: str = "auto"
    min_pixels: int | None = None
    max_pixels: int | None = None
    deterministic: bool = False
    gpu_memory: str | float | None = None
    host_memory: str | int | None = None
    max_model_len: int | None = None
    max_batch_size: int = 64
    max_new_tokens: int | None = None
    max_step_tokens: int | None = None
    max_queue: int = 256
    num_blocks: int | None = None
    block_size: int = 16
    rank_timeout: float = 30
    audio_dither: float | None = None
    random_weights: bool = False
    trust_remote_code: bool = False
    model_impl: str = "auto"
    quantization: str = "none"
    draft: str = "auto"

    @classmethod
    def parse(cls, **given: Any) -> "Options":
        """Resolves aliases, and raises `SetupError` for a name or a value that is not understood."""
        given = {name: value for name, value in given.items() if value is not None}
        if "tensor_parallel_size" in given:
            ranks = given.pop("tensor_parallel_size")
            if given.setdefault("tp", ranks) != ranks:
                raise SetupError("tp and tensor_parallel_size are the same option; give only one.")
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise SetupError(f"There is no option {unknown[0]!r}. The options are: {', '.join(known)}.")
        given |= {name: os.fspath(value) for name, value in given.items() if isinstance(value, os.PathLike)}
        for name in _CHOICES.keys() & given.keys():
            given[name] = _choice(name, given[name])
        options = cls(**given)
        options._check()
        return options

    @property
    def device_type(self) -> str:
        """Of those asked for: "auto", "cpu" or "cuda"."""
        return self.device.partition(":")[0]

    @property
    def first_gpu(self) -> int:
        return int(self.device.partition(":")[2] or 0)

    @property
    def host_memory_bytes(self) -> int | None:
        if self.host_memory is None:
            return None
        size = self.host_memory if type(self.host_memory) is int else size_in_bytes(str(self.host_memory))
        if size is None or size < 1:
            raise SetupError(f"--host-memory {self.host_memory} is not a size, such as 2GiB.")
        return size

    def memory_budget(self, total: int) -> int | None:
        """The bytes that `gpu_memory` grants on a device with `total` bytes."""
        if self.gpu_memory is None:
            return None
        if (size := size_in_bytes(str(self.gpu_memory), total)) is not None:
            return size
        raise SetupError(f"--gpu-memory {self.gpu_memory} is neither a fraction (0.9) nor a size (8GiB).")

    def _check(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise SetupError(f"{_flag(name)} must be a whole number of at least 1, not {value!r}.")
        for name in ("deterministic", "random_weights", "trust_remote_code"):
            if not isinstance(getattr(self, name), bool):
                raise SetupError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        for name, meaning in _NAMES.items():
            if not isinstance(value := getattr(self, name), str | None) or value == "":
                raise SetupError(f"{_flag(name)} must be {meaning}, not {value!r}.")
        if not isinstance(self.rank_timeout, int | float) or not 0 < self.rank_timeout < math.inf:
            raise SetupError(f"--rank-timeout must be a positive number of seconds, not {self.rank_timeout!r}.")
        dither = self.audio_dither or 0
        if not isinstance(dither, int | float) or not 0 <= dither < math.inf:
            raise SetupError(f"--audio-dither must be a number of at least 0, not {dither!r}.")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise SetupError(f"--min-pixels {self.min_pixels} is above --max-pixels {self.max_pixels}.")
        if self.max_model_len == 1:
            raise SetupError("--max-model-len 1 leaves no room for both a prompt and a reply.")
        _ = self.memory_budget(total=1), self.host_memory_bytes


def size_in_bytes(text: str, whole: int | None = None) -> int | None:
    """Reads "8GiB" or "500 MB" and, given a `whole`, a fraction of it. None for anything else."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower())
    amount, unit = (float(match[1]), match[2]) if match else (0, "")
    if amount > 0 and unit in _UNITS:
        return int(amount * _UNITS[unit])
    return int(amount * whole) if whole is not None and not unit and 0 < amount <= 1 else None


def dtype_name(value: object) -> str:
    """Our spelling of a dtype given as a name, an alias or a `torch.dtype`."""
    name = str(value).lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _choice(name: str, value: object) -> str:
    choice = dtype_name(value) if name.endswith("dtype") else str(value).lower()
    if name == "device" and choice == "nvidia":
        return "cuda"
    if re.sub(r"^cuda:[0-9]{1,3}\Z", "cuda:N", choice) not in _CHOICES[name]:
        raise SetupError(f"Unknown {_flag(name)} {str(value)!r}. Choose one of: {', '.join(_CHOICES[name])}.")
    return choice


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
