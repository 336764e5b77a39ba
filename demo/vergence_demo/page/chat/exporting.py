"""A conversation as a file."""

import base64
import json
import mimetypes
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from vergence import ContextOverflow, Engine, Lease, RequestError

from ..controls import Numbers
from ..files import File, Files
from ..turns import Conversation, messages_of
from ..visitors import Visitor
from .markdown import with_fence_closed

FORMAT, VERSION = "vergence-conversation", 1
_CHUNK_BYTES = 3 * 2**18  # a multiple of three, so that the pieces of base64 join


class Titled(Conversation):
    title: str = ""


def to_markdown(conversation: Titled) -> bytes:
    sections = [f"## System\n\n{with_fence_closed(conversation.system)}"] if conversation.system.strip() else []
    for turn in conversation.turns:
        files = [f"Attached: {file.name}" for file in turn.files]
        sections.append("\n\n".join(["## You", *files, with_fence_closed(turn.text)]))
        facts = " ".join([f"{(turn.reply.facts or 'Still being written').rstrip('.')}.", *turn.reply.notices])
        thinking = "".join(f"> {line}\n" for line in turn.reply.reasoning.strip().splitlines())
        text = f"````json\n{turn.reply.text}\n````" if turn.reply.is_json else with_fence_closed(turn.reply.text)
        sections.append("\n\n".join(filter(None, ["## Model", thinking.rstrip(), text, f"*{facts}*"])))
    return ("\n\n".join(sections) + "\n").encode(errors="replace")


def to_request(
    conversation: Titled, engine: Engine, files: Files, visitor: Visitor, lease: Lease
) -> tuple[Iterator[bytes], list[str]]:
    """A body for /v1/chat/completions with the files inside, in pieces; and warnings."""
    missing = {file for turn in conversation.turns for file in turn.files if not files.has(visitor, file)}
    warnings = [f"{file.name} is no longer on the server, so it is left out." for file in missing]
    turns = [
        turn.model_copy(update={"files": [f for f in turn.files if f not in missing]}) for turn in conversation.turns
    ]
    held = [file for turn in turns for file in turn.files]
    numbers = Numbers(engine, conversation.numbers)
    pixels, settings = numbers.pixels(), numbers.sampling()
    settings |= (thinking := conversation.thinking(engine.info.model))
    try:
        if (schema := conversation.format.read()) is not None:
            settings["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    except RequestError as error:
        warnings.append(f"The reply format is left out. {error}")
    try:
        parts = messages_of(turns, conversation.system, partial(files.part, visitor))
        engine.prepare(parts, **pixels, **thinking, lease=lease)
    except RequestError as error:
        cause = error.cause if isinstance(error, ContextOverflow) else error
        warnings.append(f"Import will open it, but this server's API would refuse it as it is. {cause}")

    slot = secrets.token_hex()
    names = json.dumps([file.name for file in held])  # OpenAI's metadata holds only strings
    label = {"format": FORMAT, "version": str(VERSION), "title": conversation.title, "files": names}
    settings |= {"mm_processor_kwargs": pixels} if pixels else {}
    messages = messages_of(turns, conversation.system, lambda file: _part(file, slot))
    first, *others = (
        json.dumps({"metadata": label, **settings, "messages": messages}, indent=1).encode().split(slot.encode())
    )

    def pieces() -> Iterator[bytes]:
        yield first
        for file, after in zip(held, others, strict=True):
            yield from _base64(files.path(visitor, file))
            yield after

    return pieces(), warnings


def _part(file: File, content: str) -> dict[str, Any]:
    if file.kind == "audio":
        return {
            "type": "input_audio",
            "input_audio": {"data": content, "format": PurePath(file.name).suffix[1:].lower()},
        }
    form = mimetypes.guess_type(file.name)[0] or "application/octet-stream"
    url = f"data:{form};base64,{content}"
    if file.page_count:
        return {"type": "file", "file": {"file_data": url} | ({"pages": file.pages} if file.pages.strip() else {})}
    return {"type": f"{file.kind}_url", f"{file.kind}_url": {"url": url}}


def _base64(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield base64.b64encode(chunk)
