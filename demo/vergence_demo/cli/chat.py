"""The `chat` command, and the question that it shares with `compare`. The engine is imported only when it runs."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from vergence import ModelInfo, Options, Reply, RequestError, SetupError, Stream, read_schema

from .flags import with_engine_flags

log = logging.getLogger("vergence")

Images = Annotated[list[str] | None, Option(help="A picture or a PDF: a file or a web address. May be repeated.")]
Recording = Annotated[str | None, Option(help="A spoken question or other sound: a file or a web address.")]
Film = Annotated[str | None, Option(help="A file or a web address.")]
System = Annotated[str | None, Option(help="A system prompt.")]


@with_engine_flags
def chat(
    options: Options,
    prompt: Annotated[str | None, Option(help="The question, unless --audio asks it.")] = None,
    image: Images = None,
    pages: Annotated[str | None, Option(help="Of each PDF or TIFF, such as 1-3,7. Default: all.")] = None,
    audio: Recording = None,
    video: Film = None,
    audio_out: Annotated[Path | None, Option(help="Also speak the answer, into this WAV file.")] = None,
    system: System = None,
    schema: Annotated[Path | None, Option(help="A file with a JSON Schema, which the answer will follow.")] = None,
    prediction: Annotated[Path | None, Option(help="A file with text that the reply will mostly repeat.")] = None,
    reasoning_effort: Annotated[str | None, Option(help="For a model that thinks; none turns that off.")] = None,
    max_tokens: Annotated[int | None, Option(help="The longest reply.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the checkpoint's.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    skip_special_tokens: Annotated[
        bool | None, Option(help="Hide all special tokens, or none. Default: only control tokens are hidden.")
    ] = None,
) -> None:
    """Stream one answer to standard output, and any thinking to standard error."""
    if prompt is None and audio is None:
        raise RequestError("There is no question. Give --prompt, or a spoken one as --audio.")
    if audio_out:
        _check_target(audio_out, audio)
    asked: dict[str, Any] = {"schema": schema and read_schema(schema), "reasoning_effort": reasoning_effort}
    try:
        asked["prediction"] = prediction and prediction.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise RequestError(f"--prediction {prediction} cannot be read as UTF-8 text ({error}).") from error
    messages = question(system, image, prompt, audio, video, pages)

    from vergence import Engine

    from ..starting import start_engine

    if audio or video or audio_out:  # what the model cannot do shows before its weights load
        with suppress(SetupError):  # starting names every fault
            _check_abilities(Engine.inspect(options), {"audio": audio, "video": video}, speaks=audio_out is not None)
    with start_engine(options) as engine:
        drawn = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        sampling = engine.sampling(drawn | {"skip_special_tokens": skip_special_tokens})
        prepared = engine.prepare(messages, **asked)
        for notice in prepared.notices:
            log.info("%s", notice)
        reply = _printed(engine.submit(prepared, sampling, speak=audio_out is not None))
    for notice in reply.notices[len(prepared.notices) :]:
        log.info("%s", notice)
    if audio_out and (speech := reply.audio):
        try:
            audio_out.write_bytes(speech.wav())
        except OSError as error:
            raise RequestError(f"{audio_out} cannot be written: {error.strerror}.") from error
        log.info("Wrote %.1f s of speech to %s", speech.seconds, audio_out)
    if schema and reply.confidence is None:  # the JSON is unfinished; `parsed` could be a finished null
        raise Exit(1)


def _printed(stream: Stream) -> Reply:
    thinking = False
    for piece in stream:
        print(piece.reasoning, end="", file=sys.stderr, flush=True)
        thinking |= bool(piece.reasoning)
        if thinking and (piece.text or piece.reply):
            thinking = False
            print(file=sys.stderr)
        print(piece.text, end="\n" if piece.reply else "", flush=True)
    assert piece.reply
    return piece.reply


def question(
    system: str | None,
    images: list[str] | None,
    prompt: str | None,
    audio: str | None = None,
    video: str | None = None,
    pages: str | None = None,
) -> list[dict[str, Any]]:
    """Reads the files now, so that a slip shows before the model loads."""
    from vergence import count_pages, read_media

    parts: list[Any] = []
    for kind, source in (*(("image", image) for image in images or []), ("video", video), ("audio", audio)):
        if source is None:
            continue
        try:
            data = read_media(source, kind)
            paged = pages is not None and kind == "image" and count_pages(data) is not None
        except RequestError as error:
            raise RequestError(f"The {kind} {source[:200]} {error}") from error
        parts.append({"type": kind, kind: data} | ({"pages": pages} if paged else {}))
    if pages is not None and not any("pages" in part for part in parts):
        raise RequestError("--pages chooses among a document's pages, but no --image is a PDF or a TIFF with several.")
    # An empty prompt beside a recording asks nothing, and must not change the model's own format.
    words = [prompt] if prompt or (prompt is not None and audio is None) else []
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, {"role": "user", "content": [*parts, *words]}]


def _check_abilities(model: ModelInfo, files: dict[str, str | None], speaks: bool) -> None:
    for kind, file in files.items():
        if file is not None and kind not in model.takes:
            raise RequestError(f"{model.family} takes {', '.join(['text', *model.takes])}; not {kind}.")
    if speaks:
        model.check_speaks("--audio-out")


def _check_target(file: Path, recording: str | None) -> None:
    if file.suffix.lower() not in (".wav", ".wave", ""):
        raise RequestError(f"--audio-out writes WAV, not {file.suffix}. Name a .wav file.")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise RequestError(f"--audio-out {file} cannot be written. Name a file in a folder that exists.")
    if recording and os.path.realpath(recording) == os.path.realpath(file):
        raise RequestError("--audio-out would overwrite the recording in --audio. Name another file.")
