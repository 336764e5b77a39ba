"""The `compare` command."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from vergence import Comparison, Options, RequestError

from .chat import Film, Images, Recording, System, question
from .flags import ReferenceModel, ReferencePython, with_engine_flags

log = logging.getLogger("vergence")


@with_engine_flags
def compare(
    options: Options,
    prompt: Annotated[str | None, Option(help="The question.")] = None,
    image: Images = None,
    audio: Recording = None,
    video: Film = None,
    system: System = None,
    reference: ReferenceModel = None,
    reference_dtype: Annotated[str, Option(help="transformers' dtype. Default: the engine's.")] = "auto",
    reference_attention: Annotated[str, Option(help="auto, sdpa, eager or flash-attn.")] = "auto",
    reference_python: ReferencePython = None,
    endpoint: Annotated[str | None, Option(help="An OpenAI-compatible server, in the engine's place.")] = None,
    endpoint_model: Annotated[str | None, Option(help="The model's name there. Default: --model.")] = None,
    save: Annotated[Path | None, Option(help="Write the comparison to this new file.")] = None,
    saved: Annotated[
        list[Path] | None, Option(help="Show a saved comparison; twice, set two against each other.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of Markdown.")] = False,
) -> None:
    """Set the engine against transformers, and name the stage where they part. Exit status 1 for a mismatch."""
    if save and (save.exists() or not save.parent.is_dir()):
        raise RequestError(f"--save {save} must be a new file in an existing folder.")
    if endpoint_model and not endpoint:
        raise RequestError("--endpoint-model needs --endpoint.")
    reference_flags = (reference, reference_dtype, reference_attention, reference_python)
    if saved:
        asks = prompt or image or audio or video or system or endpoint
        asks_for_a_run = asks or reference_flags != (None, "auto", "auto", None)
        if asks_for_a_run or options != Options() or len(saved) > 2:
            raise RequestError("--saved takes one or two files, and no flags but --json and --save.")
        comparison = reopen(saved)
    elif prompt is None and audio is None:
        raise RequestError("Give --prompt, or --saved with a file.")
    else:
        messages = question(system, image, prompt, audio, video)
        comparison = _run(options, messages, reference_flags, endpoint, endpoint_model)
    print(json.dumps(comparison.to_json(), indent=2) if as_json else comparison.to_markdown())
    if save:
        comparison.save(save)
    raise typer.Exit(int(comparison.verdict == "mismatch"))


def reopen(paths: list[Path]) -> Comparison:
    first, *others = map(Comparison.load, paths)
    return first.against(others[0]) if others else first


def _run(
    options: Options, messages: Any, reference_flags: tuple[Any, ...], endpoint: str | None, endpoint_model: str | None
) -> Comparison:
    from vergence import ReferenceOptions, compare_endpoint

    from ..starting import start_engine

    reference, length, said = ReferenceOptions(*reference_flags), Comparison.reply_length(options.max_new_tokens), set()

    def watch(status: str, tokens: list[int]) -> None:
        if not tokens and status not in said:
            said.add(status)
            log.info("%s...", status)

    if endpoint:
        return compare_endpoint(endpoint, endpoint_model, messages, options, reference, watch)
    with start_engine(options) as engine:
        return engine.compare(
            messages,
            max_tokens=length,
            reference=reference.model,
            reference_dtype=reference.dtype,
            reference_attention=reference.attention,
            reference_python=reference.python,
            watch=watch,
        )
