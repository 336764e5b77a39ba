"""Masks over each kind of tokenizer: byte-level, sentencepiece, and sentencepiece's ways in a tokenizer.json."""

import json

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from support.conversations import Prompts
from support.tiny import edit_json
from vergence.structured.library import compile_matcher, serialised
from vergence.structured.schemas import enforceable
from vergence.structured.vocabulary import grammar_vocabulary

ORDER = {"total_price": 12.5, "Straße": "am Fluß 7", "发票": ["中文 🦜", "a\n☞"]}
TEXT = {"type": "string", "minLength": 4, "maxLength": 9}
SCHEMA = {
    "type": "object",
    "properties": {"total_price": {"enum": [12.5, 3]}, "Straße": TEXT, "发票": {"const": ORDER["发票"]}},
    "required": list(ORDER),
}


def assert_masks_fit(tokenizer):
    size = tokenizer.size + 45  # as if the embeddings were padded
    vocabulary, chance = grammar_vocabulary(tokenizer, size), np.random.default_rng(0)
    top = {"lark_grammar": vocabulary.header + "start: @answer"}
    start = compile_matcher(
        serialised(top, enforceable(SCHEMA, "schema") | {"name": "answer"}), vocabulary.tokens
    ).result()
    for _ in range(8):
        matcher, stream, text = start.deep_copy(), tokenizer.text_stream(), ""
        while not matcher.is_stopped():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            assert allowed.max() < tokenizer.size and not np.isin(allowed, list(tokenizer.control_ids)).any()
            token = int(chance.choice(allowed))
            assert matcher.consume_token(token)
            text += stream.push(token)
        jsonschema.validate(json.loads(text), SCHEMA)
        assert set(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))) == tokenizer.stop_ids
    return start, not vocabulary.header


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2-vl-2b", "internvl2-8b", "minicpm-v-2"])
def test_published_tokenizers(skeleton, name):
    tokenizer = Prompts(skeleton(name)).tokenizer
    matcher, forces = assert_masks_fit(tokenizer)
    assert forces == name.startswith("qwen")
    for token in tokenizer.encode(json.dumps(ORDER, ensure_ascii=False)) if forces else ():
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)  # the tokenizer's own spelling


def test_a_tokenizer_json_with_marked_spaces_and_raw_bytes(tiny_copy):
    folder = tiny_copy("gpt2")
    pieces = ["<|endoftext|>", *(f"<0x{byte:02X}>" for byte in range(256)), *'▁a中":,', "▁a", '▁"', "▁▁"]
    words = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    words.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    words.decoder = decoders.Sequence(steps)
    words.add_special_tokens(["<|endoftext|>"])
    words.save(str(folder / "tokenizer.json"))
    for file in ("config.json", "generation_config.json"):
        edit_json(folder / file, bos_token_id=0, eos_token_id=0)
    assert_masks_fit(Prompts(folder).tokenizer)
