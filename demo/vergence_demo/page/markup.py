"""Shows a user's or a model's words as Markdown that can neither run nor load anything."""

import html
import re

import gradio as gr

_CODE = re.compile(r"(^ {0,3}```.*?(?:\n {0,3}```|\Z)|(?<![\\`])`[^`\n]+`(?!`))", re.DOTALL | re.MULTILINE)


def as_markdown(text: str) -> str:
    """Tables, lists and code still render. Tags such as `<think>`, and images, show as the text that they are."""
    pieces = _CODE.split(text)
    pieces[::2] = [piece.replace("<", "&lt;").replace("![", r"!\[") for piece in pieces[::2]]
    return "".join(pieces)


def as_text(text: str, kind: str = "words") -> str:
    """Nothing renders. One line of HTML, so that Markdown leaves it alone."""
    return f'<div class="{kind}">{html.escape(text)}</div>'.replace("\r", "").replace("\n", "<br>")


def refusal(message: str) -> gr.Error:
    return gr.Error(html.escape(message), title="Not sent", print_exception=False)
