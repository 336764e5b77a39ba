"""The flags that several commands share, declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from vergence import Options

from .. import version

_FLAGS: dict[str, tuple[type, str]] = {
    "model": (str, "Hub id or folder. Default: Qwen2-VL-2B-Instruct with a CUDA GPU, else SmolVLM2-500M."),
    "revision": (str, "The hub's branch, tag or commit. Default: main."),
    "model_impl": (str, "auto, or transformers: its processor and tower, even for a family that has our own."),
    "chat_template": (str, "A file with a Jinja template, in place of the checkpoint's."),
    "device": (str, "auto, cpu, cuda, or cuda:N to start at that GPU."),
    "tp": (int, "Ranks: processes that each hold a share of the model, one to a GPU."),
    "dtype": (str, "auto, float32, bfloat16 or float16."),
    "vision_dtype": (str, "The vision tower's dtype. Default: that of --dtype."),
    "quantization": (str, "none, int8, int4 or fp8: rounds the language model's matrices as they load."),
    "attention": (str, "auto, triton, flash-attn or sdpa."),
    "min_pixels": (int, "The least area that the encoder is fed for an image. Default: the checkpoint's."),
    "max_pixels": (int, "The most, summed over an image's views. Default: the checkpoint's."),
    "deterministic": (bool, "Equal bits whatever the batch, the caches and --tp."),
    "draft": (str, "auto or off: check several guessed tokens in a step. The reply is the same, up to rounding."),
    "gpu_memory": (str, "A fraction (0.9) or a size (8GiB) of each GPU, or of RAM. Default: 90% of what is free."),
    "host_memory": (str, "The RAM that requests may hold, such as 2GiB. Default: a share of what is free."),
    "max_model_len": (int, "Tokens of prompt and reply together. Default: the model's, if it fits."),
    "max_batch_size": (int, "Requests that run at once."),
    "max_new_tokens": (int, "The longest reply. Default: what the context has left."),
    "max_step_tokens": (int, "Tokens in one step; longer prompts go in chunks. Default: 4096 on a GPU, 512 on a CPU."),
    "max_queue": (int, "Requests that may wait for their turn."),
    "num_blocks": (int, "Blocks in the KV cache. Default: what fits."),
    "block_size": (int, "Tokens in a block."),
    "rank_timeout": (float, "Seconds without progress before a rank counts as stalled; four times that at start."),
    "audio_dither": (float, "Noise in the audio filter bank, for a model that takes audio."),
    "random_weights": (bool, "Run a folder that has only its small files; for benchmarks."),
    "trust_remote_code": (bool, "Lets a comparison's reference run a checkpoint's code. The engine never does."),
}
_ALIASES = {"tp": ("--tensor-parallel-size",)}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vergence {version()}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]
ReferenceModel = Annotated[str | None, typer.Option(help="Another checkpoint for transformers' side of a comparison.")]
ReferencePython = Annotated[str | None, typer.Option(help="The interpreter in which transformers runs.")]


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the flags in place of the command's first parameter, which then gets them as `Options`."""

    @functools.wraps(command)
    def parse(**values: Any) -> None:
        command(Options.parse(**{name: values.pop(name) for name in _FLAGS}), **values)

    own = list(inspect.signature(command).parameters.values())[1:]
    parse.__signature__ = inspect.Signature([*own, *map(_parameter, _FLAGS)])  # type: ignore[attr-defined]
    parse.__annotations__ = {}
    return parse


def _parameter(name: str) -> inspect.Parameter:
    (kind, text), default = _FLAGS[name], getattr(Options, name)
    option = typer.Option("--" + name.replace("_", "-"), *_ALIASES.get(name, ()), help=text, rich_help_panel="Engine")
    annotation: Any = Annotated[kind | None if default is None else kind, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
