"""Joins Gradio's components to the scripts in browser/."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from .controls import LABELS
from .markup import escaped
from .visitors import Visitor

MAIN_SCRIPT = "page/scripts/browser/main.js"
_MAIN = f"(await import(new URL('{MAIN_SCRIPT}', document.baseURI)))"
# Gradio's queue keeps a stream open, and reloads the page when it breaks. These events are each one short request.
BRIEF: dict[str, Any] = {"queue": False, "show_progress": "hidden", "trigger_mode": "multiple"}


def script(body: str, parameters: str = "") -> str:
    """A function for an event's `js`, in which `main` is browser/main.js."""
    return f"async ({parameters}) => {{ const main = {_MAIN}; {body}; }}"


def elements(markup: str, on_load: str = "", **options: Any) -> gr.HTML:
    """Holds custom elements, which the scripts define."""
    js = f"({script(on_load)})()" if on_load else None
    return gr.HTML(html_template=markup, apply_default_css=False, js_on_load=js, **options)


def live_view(topic: str) -> str:
    return f'<live-view topic="{escaped(topic)}"></live-view>'


def number_controls(scope: str, *names: str) -> str:
    return "".join(
        f'<number-control scope="{scope}" name="{name}" label="{LABELS[name]}"></number-control>' for name in names
    )


def remember(page: gr.Blocks, fields: dict[str, Any]) -> Any:
    """The browser stores what these components hold, by name, and sends it along when it asks for news.

    Returns the event that puts the values back after a reload.
    """
    for name, field in fields.items():
        field.change(None, field, js=script(f"main.remember('{name}', value)", "value"))
    recalled = f"return {json.dumps(list(fields))}.map((name, index) => main.recall(name, values[index]))"
    return page.load(None, list(fields.values()), list(fields.values()), js=script(recalled, "...values"))


def operators_buttons(topic: str) -> gr.HTML:
    """A live view. A click on one of its buttons is its `click` event, with the button's `name` and `value`."""
    return elements(live_view(topic), "main.forwardClicks(element, trigger)", elem_classes="needs-server")


def on_operators(triggers: Sequence[Any], handler: Callable[..., Any], inputs: Any, name: str) -> None:
    """An event whose outcome shows in a live view. The handler must call `require_operator`."""
    gr.on(triggers, handler, inputs, api_name=name, **BRIEF).then(None, js=script("main.refresh()"))


def is_operator(request: gr.Request) -> bool:
    return Visitor.of(request.request).is_operator


def require_operator(request: gr.Request) -> None:
    if not is_operator(request):
        raise gr.Error("Only the operator may do that.", title="Refused", print_exception=False)
