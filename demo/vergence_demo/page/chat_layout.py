"""The Chat tab's components, and how they follow the model."""

from typing import Any

import gradio as gr

from vergence import Engine

from .attachments import Pictures
from .conversation import Conversation
from .engine_panel import EnginePanel
from .examples import cards
from .files import KEPT_SECONDS
from .markup import FORMULAS
from .preview import Preview
from .settings import Settings
from .shared import Shared, Update, Values, carrier
from .voice import Voice

_ADD_PHOTO = """(message, photo) =>
    [{text: message?.text ?? "", files: [...(message?.files ?? []), ...(photo ? [photo] : [])]}, null,
     {__type__: "update", visible: false}, photo?.path ?? ""]"""


class ChatLayout:
    def __init__(self, shared: Shared, pictures: Pictures) -> None:
        engine = shared.host.engine
        self.conversation = gr.State(Conversation())
        with gr.Row(elem_id="chat"):
            with gr.Column(scale=5, min_width=320, elem_id="talk"):
                self._lay_out_talk(engine)
            with gr.Column(scale=2, min_width=320, elem_id="side"):
                with gr.Accordion("What the model sees", elem_classes="flush"):
                    self.preview = Preview(shared, pictures, self.box, self.conversation)
                with gr.Accordion("Model and dtype", elem_id="engine"):
                    self.engine = EnginePanel(shared)
                with gr.Accordion("System prompt and sampling", open=False, elem_classes="flush"):
                    self.settings = Settings(engine)
        taken = [self.box, self._photo, self._booth, self.preview.cue]
        self._photo.input(None, taken[:2], taken, js=_ADD_PHOTO)
        self.controls = [*self.preview.resolution.sliders, *self.settings.controls, self.voice.switch]
        self.adapted = [*self.controls, self.chatbot, self.box, self._webcam, self.preview.cue]

    def adapt(self, engine: Engine, kept: Values | None) -> Update:
        update = self.preview.resolution.adapt(engine, kept) | self.settings.adapt(engine, kept)
        update |= self.voice.adapt(engine, kept)
        return update | {
            self.chatbot: gr.update(**_empty_chat(engine)),
            self.box: gr.update(**_message_box(engine)),
            self._webcam: gr.update(visible=engine.family.vision is not None),
            self.preview.cue: self.preview.new_cue(),
        }

    def _lay_out_talk(self, engine: Engine) -> None:
        self.chatbot = gr.Chatbot(
            label="Conversation",
            show_label=False,
            height="max(360px, 100dvh - 265px)",
            buttons=[],
            allow_tags=False,
            latex_delimiters=FORMULAS,
            elem_id="conversation",
            **_empty_chat(engine),
        )
        with gr.Column(visible=False) as self._booth:
            self._photo = gr.Image(label="Webcam", sources=["webcam"], height=320, buttons=[], elem_id="webcam")
        self.box = gr.MultimodalTextbox(
            label="Message",
            show_label=False,
            file_count="multiple",
            max_plain_text_length=10**9,  # or a long paste turns into a file
            autofocus=True,
            elem_id="message",
            **_message_box(engine),
        )
        with gr.Row(elem_classes="tools"):
            small: dict[str, Any] = {"size": "sm", "scale": 0, "min_width": 0}
            self._webcam = gr.Button("Webcam", visible=engine.family.vision is not None, **small)
            self.as_markdown, self.as_json = gr.Button("Export Markdown", **small), gr.Button("Export JSON", **small)
            self.voice = Voice(engine)
            gr.HTML(f'<p class="hint">Uploads are deleted after {KEPT_SECONDS // 3600} hours.</p>', elem_id="keeping")
        self.download = carrier()
        self.actions = gr.HTML(js_on_load="vergence.watchConversation(trigger)", visible="hidden")
        self._webcam.click(
            None, None, self._booth, js="() => ({__type__: 'update', visible: !vergence.shows('#webcam')})"
        )
        self.download.change(None, self.download, js="url => vergence.download(url)")


def _empty_chat(engine: Engine) -> dict[str, Any]:
    words = "## Ask about a picture\nDrop, paste or attach one below, or try one of these."
    if not engine.family.vision:
        words = "## Write the start of a text\nThe model continues it."
    return {"placeholder": words, "examples": cards(engine)}


def _message_box(engine: Engine) -> dict[str, Any]:
    takes = engine.family.takes
    words = "Ask about a picture" + " or a video" * ("video" in takes) + ", or speak" * ("audio" in takes)
    sources = ["upload"] * bool(takes) + ["microphone"] * ("audio" in takes)
    return {"placeholder": words if takes else "Write something", "sources": sources}
