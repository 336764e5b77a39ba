"""Our prompt ids against transformers', for seeded conversations through every published template."""

import json
import os
import random
from pathlib import Path

import jinja2
import pytest
import transformers

from support.conversations import Prompts, conversation, ids_in_transformers
from support.requests import SMOLVLM
from support.tiny import add_tokens
from vergence import RequestError
from vergence.checkpoint import Checkpoint

pytestmark = pytest.mark.slow
DOCLING = "ibm-granite/granite-docling-258M"
QWENS = [
    *("qwen2-vl-2b", "qwen2-vl-2b-awq", "qwen2-vl-7b", "qwen2.5-vl-3b", "qwen3-vl-2b"),
    *("resaved-qwen2-vl-7b", "resaved-qwen2.5-vl-3b", "resaved-qwen3-vl-8b"),
]


@pytest.mark.parametrize("name", QWENS)
def test_the_qwens(skeleton, name):
    ours, theirs = Prompts(skeleton(name)), transformers.AutoProcessor.from_pretrained(skeleton(name))
    chance = random.Random(name)
    for messages in (conversation(chance) for _ in range(60)):
        assert ours(messages).token_ids == ids_in_transformers(theirs, messages), messages
    assert ours.tokenizer.stop_ids == {151645, 151643}


def test_minicpm_v_2_6_whose_own_code_joins_a_turns_parts_with_newlines(skeleton):
    ours, chance = Prompts(folder := skeleton("minicpm-v-2.6")), random.Random(0)
    theirs = transformers.Qwen2Tokenizer.from_pretrained(folder)

    def joined(content):
        return content if isinstance(content, str) else "\n".join(part["text"] for part in content)

    for messages in (conversation(chance, images=0) for _ in range(100)):
        plain = [message | {"content": joined(message["content"])} for message in messages]
        assert ours(messages).token_ids == theirs.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]


@pytest.mark.real_weights
@pytest.mark.parametrize("model", [SMOLVLM, "HuggingFaceTB/SmolVLM2-500M-Video-Instruct", DOCLING])
def test_the_smolvlms(model):
    ours, chance = Prompts(folder := Checkpoint(model).folder), random.Random(model)
    theirs = transformers.AutoProcessor.from_pretrained(folder)
    for messages in (conversation(chance, images=0.03) for _ in range(60)):
        expected = ids_in_transformers(theirs, messages, do_image_splitting=False)
        assert ours(messages, max_pixels=512 * 512).token_ids == expected, messages
    if model == DOCLING:
        tags = "<doctag><text><loc_1>Hi</text><otsl><fcel><nl></otsl></doctag>"
        assert ours.tokenizer.decode(theirs.tokenizer.encode(f"{tags}<|end_of_text|>")) == tags


@pytest.mark.parametrize(
    ("file", "parts"),
    [
        ("qwen3-vl-30b-a3b/skeleton/chat_template.json", 0.5),
        ("qwen3.5-0.8b/skeleton/chat_template.jinja", 0.5),
        ("qwen3.5-35b-a3b/skeleton/qwen3.6_chat_template.jinja", 0.5),
        ("qwen3-0.6b/skeleton/chat_template.jinja", 0),  # which takes strings only
    ],
)
def test_templates_that_read_reasoning_and_tool_tags_given_as_a_flag(skeleton, tiny_copy, file, parts):
    skeleton("qwen3-vl-2b")  # which skips this without the published files
    path, folder = Path(os.environ["VERGENCE_TEST_MODELS"], file), tiny_copy("qwen2_vl")
    add_tokens(folder, ["<think>", "</think>", "<tool_call>", "<tool_response>", "</tool_response>"], special=False)
    add_tokens(folder, ["<|box_start|>", "<|box_end|>"], special=True)
    source = json.loads(path.read_text())["chat_template"] if path.suffix == ".json" else path.read_text()
    ours, theirs, chance = (
        Prompts(folder, str(path)),
        transformers.AutoProcessor.from_pretrained(folder),
        random.Random(0),
    )
    for messages in (conversation(chance, parts=parts) for _ in range(200)):
        try:
            expected = ids_in_transformers(theirs, messages, chat_template=source)
        except jinja2.TemplateError as refusal:
            with pytest.raises(RequestError, match=str(refusal)):
                ours(messages)
        else:
            assert ours(messages).token_ids == expected, messages
