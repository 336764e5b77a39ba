"""The `chat` command, and the question that it shares with `compare`. The engine is imported only when it runs."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from vergence import RequestError
from vergence.options import Options

from .flags import with_engine_flags

log = logging.getLogger("vergence")

Images = Annotated[list[str] | None, Option(help="A file or a web address; may be repeated.")]
System = Annotated[str | None, Option(help="A system prompt.")]


@with_engine_flags
def chat(
    options: Options,
    prompt: Annotated[str, Option(help="The question.")],
    image: Images = None,
    audio: Annotated[Path | None, Option(help="For a model that takes audio.")] = None,
    video: Annotated[Path | None, Option(help="For a model that takes video.")] = None,
    system: System = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the checkpoint's.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Stream one answer to standard output."""
    if audio or video:
        raise RequestError(f"The supported models take text and images, not {'audio' if audio else 'video'}.")
    messages = question(system, image, prompt)

    from vergence.core import Core
    from vergence.media.sources import Access

    core = Core(options)
    try:
        sampling = core.sampling({"temperature": temperature, "seed": seed})
        prepared = core.prompter.chat(messages, Access())
        for notice in prepared.notices:
            log.info("%s", notice)
        for piece in core.submit(prepared, sampling):
            print(piece.text, end="\n" if piece.reply else "", flush=True)
    finally:
        core.close()


def question(system: str | None, images: list[str] | None, prompt: str) -> list[dict[str, Any]]:
    """Reads the images now, so that a slip shows before the model loads."""
    from vergence.media.images import open_image
    from vergence.media.sources import Access, read_source

    pictures = []
    for source in images or []:
        try:
            pictures.append(read_source(source, Access()))
            open_image(pictures[-1])
        except RequestError as error:
            raise RequestError(f"The image {source[:200]} {error}") from error
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, {"role": "user", "content": [*pictures, prompt]}]
