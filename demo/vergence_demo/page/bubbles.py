"""Draws a conversation. script.js hears the buttons, whose name is the action and whose value is the turn.

Gradio's own buttons would copy and edit the escaped text in place of the raw one.
"""

import functools
from typing import Any

from .attachments import Attachment
from .conversation import Conversation, Exchange
from .markup import as_markdown, escaped

_finished_markdown = functools.lru_cache(512)(as_markdown)


def bubbles(conversation: Conversation) -> list[dict[str, Any]]:
    messages = []
    for turn, exchange in enumerate(conversation.exchanges):
        is_last = turn == len(conversation.exchanges) - 1
        messages.append(_message("user", [_question(exchange, turn, conversation.editing == turn)]))
        if exchange.facts:
            parts = [_finished_markdown(exchange.answer), _footer(exchange, turn, is_last)]
        else:
            parts = [as_markdown(exchange.answer) if exchange.answer.strip() else _waiting(exchange)]
        messages.append(_message("assistant", parts))
    return messages


def _message(role: str, parts: list[str]) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": part} for part in parts]}


def _question(exchange: Exchange, turn: int, is_edited: bool) -> str:
    media = f'<div class="media">{"".join(map(_medium, exchange.files))}</div>' if exchange.files else ""
    words = f'<div class="words">{escaped(exchange.question)}</div>' if exchange.question.strip() else ""
    action = _button("keep", turn, "Cancel the edit") if is_edited else _button("edit", turn, "Edit")
    return f'<div class="question{" edited" * is_edited}">{media}{words}<div class="actions">{action}</div></div>'


def _medium(file: Attachment) -> str:
    name, url = escaped(file.path.name), escaped(file.url)
    if file.kind == "image":
        return f'<a href="{url}"><img src="{url}" alt="{name}"></a>'
    return f'<{file.kind} src="{url}" title="{name}" controls preload="metadata"></{file.kind}>'


def _waiting(exchange: Exchange) -> str:
    kinds = {file.kind for file in exchange.files}
    return f'<div class="waiting">{"Looking" if kinds - {"audio"} else "Listening" if kinds else "Reading"}…</div>'


def _footer(exchange: Exchange, turn: int, is_last: bool) -> str:
    notes = "".join(f"<div>{escaped(line)}</div>" for line in (exchange.facts, *exchange.notices))
    actions = [_button("copy", escaped(exchange.answer), "Copy")]
    actions += [_button("retry", turn, "Retry"), _button("undo", turn, "Undo")] * is_last
    actions.append(_button("compare", turn, "Compare with transformers"))
    speech = f'<audio src="{escaped(exchange.speech_url)}" title="The spoken reply" controls></audio>'
    player = f"<div>{speech}</div>" if exchange.speech_url else ""
    return f'{player}<div class="footnote">{notes}</div><div class="actions">{"".join(actions)}</div>'


def _button(action: str, value: object, label: str) -> str:
    return f'<button name="{action}" value="{value}">{label}</button>'
