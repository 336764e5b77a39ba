"""Reads an exported conversation, or any body for /v1/chat/completions whose files are inside it."""

import base64
import json
import mimetypes
from contextlib import suppress
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, ValidationError

from vergence import Engine, Lease, RequestError

from ..controls import SAMPLING
from ..files import File, Files
from ..formats import Asked, Format
from ..turns import Answer, Turn
from ..visitors import Visitor
from .exporting import FORMAT, VERSION

_PARSING_BYTES = 6  # for each of the file's: itself, its text, the values, and one decoded file


class _Source(BaseModel):
    url: str = Field(default="", validation_alias=AliasChoices("url", "file_data"))
    pages: str | int = ""
    data: str = ""
    format: str = ""


class _Part(BaseModel):
    type: Literal["text", "image_url", "video_url", "input_audio", "file"]
    text: str = ""
    image_url: _Source = _Source()
    video_url: _Source = _Source()
    input_audio: _Source = _Source()
    file: _Source = _Source()


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Part] | str
    reasoning_content: str | None = None

    @property
    def parts(self) -> list[_Part]:
        return [_Part(type="text", text=self.content)] if isinstance(self.content, str) else self.content


class _Body(BaseModel, extra="allow"):
    messages: list[_Message]
    mm_processor_kwargs: dict[str, int | None] | None = None
    response_format: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class Importer:
    def __init__(self, files: Files, visitor: Visitor, lease: Lease) -> None:
        self._files, self._visitor, self._lease = files, visitor, lease
        self._names: list[str] = []
        self._count = 0
        self._warnings: list[str] = []

    def read(self, file: File, engine: Engine) -> dict[str, Any]:
        """The conversation as conversations.js stores it, and warnings."""
        path = self._files.path(self._visitor, file)
        self._lease.reserve(_PARSING_BYTES * path.stat().st_size)
        body, label = _parsed(path.read_bytes(), file.name)
        with suppress(ValidationError):
            self._names = TypeAdapter(list[str]).validate_json(str(label.get("files")))
        system, turns = [], list[Turn]()
        for message in body.messages:
            text = "\n".join(part.text for part in message.parts if part.type == "text")
            files = [self._file(part) for part in message.parts if part.type != "text"]
            if message.role == "user":
                turns.append(Turn(text=text, files=files, reply=Answer(facts="Imported without a reply")))
            elif files or (message.role == "assistant" and not turns):
                raise RequestError(f"{file.name} is not a chat: the user speaks first, and only the user has files.")
            elif message.role == "assistant":
                text = "\n\n".join(filter(None, [turns[-1].reply.text, text]))
                turns[-1].reply = Answer(text=text, reasoning=message.reasoning_content or "", facts="Imported")
            else:
                system.append(text)
        if not turns:
            raise RequestError(f"{file.name} holds no message of a user's.")
        return {
            "title": str(label.get("title", "")),
            "system": "\n\n".join(system),
            "turns": turns,
            **self._asked(body, engine).model_dump(),
            "warnings": self._warnings,
        }

    def _file(self, part: _Part) -> File:
        source: _Source = getattr(part, part.type)
        header, _, content = source.url.partition(",")
        suffix = mimetypes.guess_extension(header.removeprefix("data:").partition(";")[0]) or ""
        self._count += 1
        name = f"file {self._count}{f'.{source.format}' if source.format else suffix}"
        name = self._names[self._count - 1] if self._count <= len(self._names) else name
        try:
            if not (source.data or header.startswith("data:")):
                raise RequestError(f"{name} is an address, not a file. Attach it by way of Edit.")
            file = self._files.add(self._visitor, name, [base64.b64decode(source.data or content)])
            return self._files.as_media(
                self._visitor, file.model_copy(update={"pages": str(source.pages)}), self._lease
            )
        except ValueError as error:
            self._warnings.append(str(error) if isinstance(error, RequestError) else f"{name} is damaged.")
            return File(name=name)

    def _asked(self, body: _Body, engine: Engine) -> Asked:
        """As if it had been typed."""
        given = {name: value for name, value in (body.model_extra or {}).items() if value is not None}
        variables, form = dict(body.chat_template_kwargs or {}), Format()
        think = variables.pop("enable_thinking", None)
        given |= {f"chat_template_kwargs.{name}": value for name, value in variables.items()}
        if body.response_format and body.response_format.get("type") != "text":
            form = Format(mode="schema", text=json.dumps(body.response_format, indent=2, ensure_ascii=False))
        if "max_completion_tokens" in given:
            given["max_tokens"] = given.pop("max_completion_tokens")
        if unused := [name for name in given if name not in (*SAMPLING, "model", "stream", "metadata")]:
            self._warnings.append(f"The page has no control for {', '.join(unused):.200}, so it will not use that.")
        numbers = {name: str(given[name]) for name in SAMPLING if name in given}
        vision, pixels = engine.info.model.vision, body.mm_processor_kwargs or {}
        for name, key in (("most_tokens", "max_pixels"), ("fewest_tokens", "min_pixels")):
            if vision and (count := pixels.get(key)):
                numbers[name] = str(count // vision.token_pixels)
        return Asked(format=form, think=None if think is None else bool(think), numbers=numbers)


def _parsed(content: bytes, name: str) -> tuple[_Body, dict[str, Any]]:
    """The body and its metadata."""
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is damaged, or not JSON: {error}.") from error
    label = values.get("metadata") if isinstance(values, dict) else None
    label = label if isinstance(label, dict) and label.get("format") == FORMAT else {}
    if (version := str(label.get("version", VERSION))) != str(VERSION):
        raise RequestError(f"{name} has version {version:.20}, and this release reads {VERSION}. Update Vergence.")
    try:
        return _Body.model_validate(values), label
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"])) or "the top"
        raise RequestError(f"{name} is not an exported conversation. At {where}: {first['msg']}.") from error
