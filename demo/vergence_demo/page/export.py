"""A conversation as a file."""

import base64
import json
import mimetypes
from typing import Any

from vergence import RequestError
from vergence.inputs.media.sources import Access, read_source

from .attachments import Attachment
from .conversation import Exchange

VERSION = 1


def to_markdown(exchanges: list[Exchange], system: str) -> bytes:
    sections = [f"## System\n\n{system}"] if system.strip() else []
    for exchange in exchanges:
        files = [f"Attached: {file.path.name}" for file in exchange.files]
        sections.append("\n\n".join(["## You", *files, exchange.question]))
        sections.append(f"## Model\n\n{exchange.answer}\n\n*{' '.join([f'{exchange.facts}.', *exchange.notices])}*")
    return ("\n\n".join(sections) + "\n").encode(errors="replace")


def to_request(exchanges: list[Exchange], system: str, settings: dict[str, Any]) -> bytes:
    """A body for /v1/chat/completions, with the files inside."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system.strip() else []
    for exchange in exchanges:
        content = [
            *map(_part, exchange.files),
            *[{"type": "text", "text": exchange.question}] * bool(exchange.question),
        ]
        messages += [{"role": "user", "content": content}, {"role": "assistant", "content": exchange.answer}]
    label = {"format": "vergence-conversation", "version": str(VERSION)}
    return json.dumps({"metadata": label, **settings, "messages": messages}, indent=1).encode()


def _part(file: Attachment) -> dict[str, Any]:
    try:
        content = base64.b64encode(read_source(file.path, Access(), file.kind)).decode()
    except RequestError as error:
        raise RequestError(f"{file.path.name} {error}") from error
    if file.kind == "audio":
        return {"type": "input_audio", "input_audio": {"data": content, "format": file.path.suffix[1:].lower()}}
    form = mimetypes.guess_type(file.path)[0] or "application/octet-stream"
    return {"type": f"{file.kind}_url", f"{file.kind}_url": {"url": f"data:{form};base64,{content}"}}
