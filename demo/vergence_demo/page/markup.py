"""Small pieces of HTML. A user's or a model's words in them can neither run nor load anything."""

import re
from html import escape as escaped

__all__ = ["banner", "button", "escaped", "hint", "in_page_words", "listed"]

# The engine's messages name flags and request fields. Where the page has a control for one, they name that.
_CONTROLS = {
    "max_pixels": "“Most tokens for an image”",
    "min_pixels": "“Fewest tokens for an image”",
    "max_tokens": "“Longest reply”",
    "reread_below": "“Read doubtful items again”",
    "--dtype": "“Language model's dtype”",
    "--vision-dtype": "“Vision tower's dtype”",
    "--quantization": "“Quantization”",
    "--attention": "“Attention”",
    "--reference-dtype": "“transformers' dtype”",
    "--reference-attention": "“transformers' attention”",
}
_FLAG = re.compile(rf"(?<![\w/-])({'|'.join(_CONTROLS)})(?![\w/-])")


def in_page_words(message: str) -> str:
    return _FLAG.sub(lambda flag: _CONTROLS[flag[0]], message)


def banner(kind: str, words: str, title: str = "", share: float | None = None) -> str:
    """`kind` sets the colour: "good", "warning", "bad", or "busy", which also draws a bar of `share`."""
    heading = f"<strong>{escaped(title)}.</strong> " if title else ""
    filled = "" if share is None else f' aria-valuenow="{share * 100:.0f}" style="width:{share:.0%}"'
    bar = f'<div class="progress" role="progressbar"{filled}></div>' if kind == "busy" else ""
    return f'<div class="banner {kind}" role="status">{heading}{escaped(words)}{bar}</div>'


def button(name: str, label: str, value: str = "", primary: bool = False) -> str:
    return f'<button name="{name}" value="{escaped(value)}" class="plain{" primary" * primary}">{label}</button>'


def hint(*sentences: str) -> str:
    return f'<p class="hint">{escaped(" ".join(filter(None, sentences)))}</p>' if any(sentences) else ""


def listed(title: str, items: list[str]) -> str:
    return f"<h4>{title}</h4><ul>{''.join(f'<li>{escaped(item)}</li>' for item in items)}</ul>" if items else ""
