"""A checkpoint's chat template: found where transformers finds it, and run as transformers runs it."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2

from ...checkpoint import COPY, Checkpoint
from ...errors import RequestError, SetupError, one_line
from .chat_format import ChatFormat, message
from .messages import Turn, media_of

JINJA_FILE, TOKENIZER_FILE = "chat_template.jinja", "tokenizer_config.json"
TEMPLATE_FILES = ("processor_config.json", "chat_template.json", JINJA_FILE, "additional_chat_templates/default.jinja")
_PROBE = "a\tb"  # which a list's repr, or its JSON, would not show as it is


class ChatTemplateError(SetupError):
    """The template is missing, or does not run."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    file: str
    is_given: bool = False  # by --chat-template
    named_tokens: Mapping[str, Any] = field(default_factory=dict)  # `bos_token` and the like

    def render(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            return render_jinja_template([messages], chat_template=self.source, **{**self.named_tokens, **variables})[
                0
            ][0]
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The model's chat template refuses these messages: {error}", "messages") from error

    def failure(self, fault: str) -> ChatTemplateError:
        """For what goes wrong with messages that every template should take."""
        remedy = f"{COPY} A text model's template does not know images."
        return ChatTemplateError(f"The chat template in {self.file} {fault}.", remedy)

    def fitted(self, turn: Turn) -> Turn:
        """The content stays a string or a list, as it was sent, unless the template would garble or drop that form."""
        return replace(turn, is_string=self._only_form.get(turn.role, turn.is_string) and not media_of([turn]))

    @functools.cached_property
    def _only_form(self) -> dict[str, bool]:
        """The roles for which one form alone works, and whether that is the string."""
        only: dict[str, bool] = {}
        calling = Turn("assistant", ["?"], True, [{"id": "call00001", "name": "f", "arguments": {}}])
        for role in ("user", "system", "assistant", "tool"):
            question, working = Turn("user", ["?"], only.get("user", True)), []
            for is_string in (True, False):
                probe = Turn(role, [_PROBE], is_string)
                turns = {
                    "user": [probe],
                    "system": [probe, question],
                    "assistant": [question, probe, question],
                    "tool": [question, replace(calling, is_string=only.get("assistant", True)), probe],
                }[role]
                with suppress(RequestError):
                    working += [is_string] * (_PROBE in self.render(list(map(message, turns))))
            if len(working) == 1:
                only[role] = working[0]
        return only


def load_template(checkpoint: Checkpoint, chat_format: ChatFormat) -> ChatTemplate | None:
    """None for a family that writes its own prompts, and for a text model that has no template."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if chat_format.own_format:
        if checkpoint.chat_template:
            cause = f"--chat-template does not apply: the prompts of {checkpoint.name} follow its own code."
            raise ChatTemplateError(cause, "Drop the flag.")
        return None
    if (template := _given(checkpoint) or find_template(checkpoint, chat_format.through_processor)) is None:
        if chat_format.needed:
            cause = f"{checkpoint.name} has no chat template, in {JINJA_FILE}, chat_template.json or {TOKENIZER_FILE}."
            raise ChatTemplateError(cause, "Copy it from the original checkpoint, or give one as --chat-template.")
        return None
    try:
        render_jinja_template([], chat_template=template.source)
    except jinja2.TemplateSyntaxError as error:
        cause = f"The chat template in {template.file} has a syntax error in its line {error.lineno}: {error.message}"
        raise ChatTemplateError(cause, "Correct it, or copy it from the original checkpoint.") from error
    return template


def find_template(checkpoint: Checkpoint, through_processor: bool = True) -> ChatTemplate | None:
    """The one that transformers' processor would load, or else the tokenizer's. A text model's tokenizer goes first."""
    in_tokenizer = tokenizer_template(checkpoint)
    tokenizer_has_one = in_tokenizer or any(map(checkpoint.has, TEMPLATE_FILES[2:]))
    files = TEMPLATE_FILES[2:] if tokenizer_has_one and not through_processor else TEMPLATE_FILES
    held = {file: _source_in(checkpoint, file) for file in filter(checkpoint.has, files)}
    sources = {source for file, source in held.items() if source or file != TEMPLATE_FILES[0]}
    # Asking transformers takes seconds of imports, so it only settles what is in doubt.
    source = _processors_choice(checkpoint, files) if len(sources) > 1 or None in sources else next(iter(sources), None)
    return next((ChatTemplate(source, file) for file in held if source and held[file] == source), in_tokenizer)


def _processors_choice(checkpoint: Checkpoint, files: tuple[str, ...]) -> str | None:
    from transformers.processing_utils import ProcessorMixin

    with checkpoint.plain_copy(files) as folder:
        try:
            return _default_of(ProcessorMixin.get_processor_dict(folder)[0].get("chat_template"))
        except Exception as error:
            cause = f"transformers cannot load the chat template of {checkpoint.name}: {one_line(error)}"
            raise ChatTemplateError(cause, f"Keep the template in {JINJA_FILE} alone.") from error


def _source_in(checkpoint: Checkpoint, file: str) -> str | None:
    if file.endswith(".json"):
        return _default_of(checkpoint.fields(file).values.get("chat_template"))
    return checkpoint.text(file)


def tokenizer_template(checkpoint: Checkpoint) -> ChatTemplate | None:
    source = _default_of(checkpoint.fields(TOKENIZER_FILE, optional=True).values.get("chat_template"))
    return ChatTemplate(source, TOKENIZER_FILE) if source else None


def _given(checkpoint: Checkpoint) -> ChatTemplate | None:
    if (path := checkpoint.chat_template) is None:
        return None
    file = str(path)  # absolute, so it is read from where it lies
    if not (source := _source_in(checkpoint, file)):
        raise ChatTemplateError(f"--chat-template {file} holds no chat template.", "Give a Jinja file.")
    return ChatTemplate(source, file, is_given=True)


def _default_of(templates: Any) -> str | None:
    """A checkpoint may hold several by name, as a mapping or as a list."""
    if isinstance(templates, list):
        templates = {entry.get("name"): entry.get("template") for entry in templates if isinstance(entry, dict)}
    source = templates.get("default") if isinstance(templates, dict) else templates
    return source if isinstance(source, str) else None
