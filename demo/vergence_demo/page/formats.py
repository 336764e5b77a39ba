"""What a visitor asks of a reply's form, in Chat and in Batch. browser/formats.js is the editor."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from vergence import ModelInfo, RequestError, read_schema

_SHORT_TEXT = {"type": "string", "maxLength": 80}  # without a bound, a small model may never end it
FIELD_TYPES: dict[str, dict[str, Any]] = {
    "short text": _SHORT_TEXT,
    "long text": {"type": "string"},
    "number": {"type": "number"},
    "whole number": {"type": "integer"},
    "yes or no": {"type": "boolean"},
    "date": {"type": "string", "format": "date"},
    "list": {"type": "array", "items": _SHORT_TEXT, "maxItems": 30},
}


class Column(BaseModel):
    name: str = ""
    type: Literal[*FIELD_TYPES] = "short text"  # type: ignore[valid-type]


class Format(BaseModel):
    """The table and the text are both kept, whichever is in use."""

    mode: Literal["text", "fields", "schema"] = "text"
    fields: list[Column] = Field(default=[], max_length=1000)
    text: str = ""  # a JSON Schema, as typed

    def read(self) -> dict[str, Any] | None:
        """The schema, or `RequestError`."""
        if self.mode == "schema":
            if not self.text.strip():
                raise RequestError("The schema is empty. Write one, take an example, or choose “Text”.")
            return read_schema(self.text.encode(errors="replace"))
        return self._from_fields() if self.mode == "fields" else None

    def _from_fields(self) -> dict[str, Any]:
        properties: dict[str, Any] = {}
        for field in self.fields:
            if (name := field.name.strip()) in properties:
                raise RequestError(f"Two fields have the name “{name:.40}”.")
            properties |= {name: FIELD_TYPES[field.type]} if name else {}
        if not properties:
            raise RequestError("There is no field. Name one, or choose “Text”.")
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


class Asked(BaseModel):
    format: Format = Format()
    think: bool | None = None  # None leaves it to the template
    numbers: dict[str, str] = {}  # as typed

    def thinking(self, model: ModelInfo) -> dict[str, Any]:
        """A keyword of `Engine.prepare`, where the page shows the switch."""
        is_set = model.thinking_switch and self.think is not None
        return {"chat_template_kwargs": {"enable_thinking": self.think}} if is_set else {}
