"""What every part of the page works with."""

from dataclasses import dataclass
from typing import Any

import gradio as gr

from ..gate import OPERATOR, OPERATOR_LOGIN
from ..host import Host
from ..site import Site
from .files import COOKIE, Files
from .markup import refusal

Update = dict[Any, Any]  # component: its new value, or a `gr.update`
Values = dict[Any, Any]  # component: its value in the visitor's browser
QUIET: dict[str, Any] = {"show_progress": "hidden"}


@dataclass(frozen=True)
class Shared:
    host: Host
    site: Site
    files: Files
    page: gr.Blocks

    def how_to_operate(self) -> str:
        """For a visitor, as HTML."""
        if self.site.operator:
            return f'<a href="{self.site.prefix}{OPERATOR_LOGIN}">Log in as the operator</a>.'
        return "Open the page on the server itself, or start it with <code>--operator USER:PASSWORD</code>."


def visitor_of(request: gr.Request) -> str:
    return request.request.cookies.get(COOKIE, "")


def is_operator(request: gr.Request) -> bool:
    return request.request.scope.get(OPERATOR, False)


def require_operator(request: gr.Request) -> None:
    if not is_operator(request):
        raise refusal("Only the operator may do that.", "Refused")


def carrier() -> gr.Textbox:
    """Carries a value between Python and script.js. It must be in the document to have events."""
    return gr.Textbox(visible="hidden", container=False)
