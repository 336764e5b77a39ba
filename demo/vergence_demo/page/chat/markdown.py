"""A reply as HTML. Tables, lists, code and formulas render; tags such as `<think>`, and images, stay text."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from typing import Any

import pygments
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

_LONGEST_HIGHLIGHTED = 20_000
_DISPLAY = r"\$\$(?P<display>.{1,2000}?)\$\$ | \\\[(?P<brackets>.{1,2000}?)\\\]"
_DISPLAY_LINES = re.compile(rf"(?>{_DISPLAY})[ ]*$", re.VERBOSE | re.DOTALL | re.MULTILINE)
_FORMULA = re.compile(
    _DISPLAY
    + r"""| \\\((?P<parentheses>[^\n]{1,500}?)\\\)
    | (?<![\w$])\$(?P<dollars>(?!\s)[^$`\n]{1,500}(?<!\s))\$(?![\w$])""",
    re.VERBOSE | re.DOTALL,
)
_LITERAL = re.compile(r"!\[|(?<=\d)\*+(?=\d)")  # an image; a product or a power, which is no emphasis


def to_html(text: str) -> str:
    rendered = _MARKDOWN.render(text)
    is_blank = not re.sub(r"<[^>]*>", "", rendered).strip()  # all of it was taken for markup: "#", ">", "***"
    return f'<p class="raw">{escape(text)}</p>' if is_blank and text.strip() else rendered


def with_fence_closed(text: str) -> str:
    """So that what follows a reply that was cut off is not swallowed by its code block."""
    last = _MARKDOWN.parse(f"{text}\n\nend")[-1]
    return f"{text.rstrip(chr(10))}\n{last.markup}" if last.type == "fence" else text


def _inline(state: StateInline, silent: bool) -> bool:
    match = _FORMULA.match(state.src, state.pos, state.posMax) or _LITERAL.match(state.src, state.pos, state.posMax)
    if match and not silent:
        if match.lastgroup:
            _push_formula(state, match)
        else:
            state.pending += match[0]
    state.pos = match.end() if match else state.pos
    return bool(match)


def _display_lines(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """A formula on lines of its own, of which one may look like a list's item."""
    match = _DISPLAY_LINES.match(state.src, state.bMarks[line] + state.tShift[line], state.eMarks[end - 1])
    if not match:
        return False
    if not silent:
        _push_formula(state, match)
        state.line = line + match[0].count("\n") + 1
    return True


def _push_formula(state: StateInline | StateBlock, match: re.Match[str]) -> None:
    token = state.push("formula", "span", 0)
    token.content = match[match.lastgroup or 0]
    token.info = "display" if match.lastgroup in ("display", "brackets") else ""


def _formula(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """transcript.js sets it."""
    return f'<span class="formula {tokens[index].info}">{escape(tokens[index].content)}</span>'


def _list_item(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """The marker is the model's own text. A browser would renumber it, and clip a long one."""
    token, is_empty = tokens[index], tokens[index + 1].type == "list_item_close"
    marker = token.info + token.markup if token.info or is_empty else "•"
    return f'<li><span class="marker">{marker} </span><div>'


def _link(renderer: Any, tokens: Sequence[Token], index: int, *rest: Any) -> str:
    tokens[index].attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
    return renderer.renderToken(tokens, index, *rest)


@functools.lru_cache(64)
def _highlighted(code: str, language: str, _: str) -> str:
    with suppress(ClassNotFound):
        if language and len(code) <= _LONGEST_HIGHLIGHTED:
            return pygments.highlight(code, get_lexer_by_name(language, stripnl=False), HtmlFormatter(nowrap=True))
    return ""


# Entities and link definitions would each show as something other than what the model wrote.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True, "highlight": _highlighted})
_MARKDOWN.disable(["image", "entity", "reference"])
_MARKDOWN.inline.ruler.before("escape", "formula", _inline)
_MARKDOWN.block.ruler.before("fence", "formula", _display_lines, {"alt": ["paragraph"]})
_MARKDOWN.add_render_rule("formula", _formula)
_MARKDOWN.add_render_rule("list_item_open", _list_item)
_MARKDOWN.add_render_rule("list_item_close", lambda *_: "</div></li>")
_MARKDOWN.add_render_rule("link_open", _link)
