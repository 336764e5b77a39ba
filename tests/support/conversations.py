"""Seeded conversations, and a way to their prompts that needs no weights."""

from support.requests import noise
from vergence import Access
from vergence.checkpoint import Checkpoint
from vergence.families import family_of
from vergence.inputs.adapted import AdaptedVision
from vergence.inputs.host_memory import HostMemory
from vergence.inputs.native import NativeProcessor
from vergence.inputs.processor import InputProcessor, PixelLimits
from vergence.inputs.text.tokenizer import Tokenizer

PHRASES = [
    *(
        "Hello",
        "Is 1 < 2?",
        "a<b>c",
        " ",
        "  spaced  ",
        "\n",
        "\n\nline\n",
        "\t",
        "猫 🙂",
        "e\u0301",
        'it\'s "so"',
        "\\n",
    ),
    *("{{ x }}", "<", "<|", "|>", "</", "<think>", "</think>", "<think>\nhmm\n</think>\n\n", "<tool_call>"),
    *("<tool_response>", "</tool_response>", "<|box_start|>(1,2),(3,4)<|box_end|>", "<|object_ref_start|>", "<ref>"),
    *("<doctag><text><loc_12>", "</doctag>", "<filename>", "<|fim_prefix|>", "<|no such token|>"),
]


class Prompts:
    def __init__(self, folder, chat_template=None):
        family = family_of(checkpoint := Checkpoint(str(folder), chat_template=chat_template))
        self.tokenizer = Tokenizer(checkpoint, family.chat_format)
        adapted = isinstance(family.vision, AdaptedVision)
        media = family.vision if adapted else NativeProcessor(family.vision, family.audio, family.decoder.axes)
        pixels = family.vision and PixelLimits(family.vision.own_range, "")
        self._inputs = InputProcessor(
            media, self.tokenizer, family.decoder.vocabulary, 32768, pixels, HostMemory(2**32)
        )

    def __call__(self, messages, **settings):
        return self._inputs.chat(messages, Access(), **settings)


def conversation(chance, phrases=PHRASES, images=0.2, parts=0.5):
    """Up to three rounds, with or without a system turn. `images` and `parts` are how likely each is."""

    def text():
        return "".join(chance.choices(phrases, k=chance.randrange(1, 5)))

    def part(role):
        if role == "user" and chance.random() < images:
            return {"type": "image", "image": noise(chance.choice([56, 84]), 56)}
        return {"type": "text", "text": text()}

    def content(role):
        return [part(role) for _ in range(chance.randrange(1, 4))] if chance.random() < parts else text()

    roles = [*["system"] * chance.randrange(2), *["user", "assistant"] * chance.randrange(3), "user"]
    return [{"role": role, "content": content(role)} for role in roles]


def ids_in_transformers(processor, messages, **settings):
    """Through the processor's own template, tokenizer and placeholders."""
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    template = settings.pop("chat_template", None)
    text = processor.apply_chat_template(messages, chat_template=template, add_generation_prompt=True, tokenize=False)
    return list(processor(text=[text], images=[images] if images else None, **settings)["input_ids"][0])
