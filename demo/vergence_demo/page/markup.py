"""Shows a user's or a model's words so that they can neither run nor load anything."""

import html
import re

import gradio as gr
from markdown_it import MarkdownIt

# Gradio takes formulas out of a message without regard for code, and puts them back as HTML. So we find them
# ourselves, and fence them with noncharacters, which no text keeps.
_DISPLAY, _INLINE = "\ufdd0\ufdd1", "\ufdd2\ufdd3"
FORMULAS = [{"left": pair[0], "right": pair[1], "display": pair == _DISPLAY} for pair in (_DISPLAY, _INLINE)]
_WITHOUT_FENCES = dict.fromkeys(map(ord, _DISPLAY + _INLINE))

_BLOCKS = MarkdownIt("js-default").disable("inline")
_PROSE = re.compile(
    r"""(?<!`)(?P<ticks>`{1,3})(?!`)(?P<code>[^\n]{1,500}?)(?<!`)(?P=ticks)(?!`)
    | \$\$(?P<display>.{1,2000}?)\$\$ | \\\[(?P<brackets>.{1,2000}?)\\\]
    | \\\((?P<parentheses>[^\n]{1,500}?)\\\) | (?<![\w$])\$(?P<dollars>(?!\s)[^$`\n]{1,500}(?<!\s))\$(?![\w$])
    | \\?(?P<plain>[<&`]|(?<=!)\[) | \\[\\$]""",
    re.VERBOSE | re.DOTALL,
)


def as_markdown(text: str) -> str:
    """Tables, lists, code and formulas render. Tags such as `<think>`, and images, show as the text that they are."""
    text = re.sub(r"\r\n?", "\n", text.translate(_WITHOUT_FENCES))
    lines, pieces, done = [f"{line}\n" for line in text.split("\n")], [], 0
    for block in _BLOCKS.parse(text):
        if block.type in ("fence", "code_block") and block.map:
            first, end = block.map
            if block.type == "fence":  # a diagram could load pictures
                lines[first] = lines[first].replace("mermaid", "text")
            pieces += [_PROSE.sub(_harmless, "".join(lines[done:first])), *lines[first:end]]
            done = end
    return "".join([*pieces, _PROSE.sub(_harmless, "".join(lines[done:]))])


def _harmless(match: re.Match[str]) -> str:
    if match["code"]:
        return f"<code>{_entities(match['code'])}</code>"
    if formula := match["display"] or match["brackets"]:
        return html.escape(formula).join(_DISPLAY)
    if formula := match["parentheses"] or match["dollars"]:
        return html.escape(formula).join(_INLINE)
    return _entities(match["plain"]) if match["plain"] else match[0]


def _entities(text: str) -> str:
    return re.sub(r"[!-/:-@\[-`{-~]", lambda sign: f"&#{ord(sign[0])};", text)


def escaped(text: str) -> str:
    """For an element or an attribute. It stays on one line, so that Markdown leaves it alone."""
    return re.sub(r"""[<>&"'%\r\n]""", lambda sign: f"&#{ord(sign[0])};", text.translate(_WITHOUT_FENCES))


def banner(kind: str, words: str, title: str = "", share: float | None = None) -> str:
    """`kind` sets the colour: "good", "warning", "bad", or "busy", which also draws a bar of `share`."""
    heading = f"<strong>{escaped(title)}.</strong> " if title else ""
    filled = "" if share is None else f' aria-valuenow="{share * 100:.0f}" style="width:{share:.0%}"'
    bar = f'<div class="bar" role="progressbar"{filled}></div>' if kind == "busy" else ""
    return f'<div class="banner {kind}" role="status">{heading}{escaped(words)}{bar}</div>'


def listed(title: str, items: list[str]) -> str:
    return f"<h4>{title}</h4><ul>{''.join(f'<li>{escaped(item)}</li>' for item in items)}</ul>" if items else ""


def refusal(message: str, title: str = "Not sent") -> gr.Error:
    return gr.Error(html.escape(message), title=title, print_exception=False)
