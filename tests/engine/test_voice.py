"""The speech decoder and the codec against VITA's published code, and the text on its way to them."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.voice import ORACLE, add_voice, generated
from vergence import SetupError
from vergence.checkpoint import Checkpoint
from vergence.speech.files import voice_spec
from vergence.speech.sentences import Sentences, seconds_to_say
from vergence.speech.voice import Voice

CASE = json.loads((ORACLE / "speech" / "case.json").read_text())
EXPECTED = load_file(ORACLE / "speech" / "expected.safetensors")
EMBEDDING = "model.embed_tokens.weight"


def voice_of(folder):
    (folder / "config.json").write_text("{}")
    entry = json.loads((ORACLE / "tensors.json").read_text())[EMBEDDING] | {"shape": [8000, 64]}  # its first rows
    save_file(generated({EMBEDDING: entry}), folder / "model.safetensors")
    checkpoint = Checkpoint(str(folder))
    return Voice(voice_spec(checkpoint, 64), checkpoint, checkpoint.tensors[EMBEDDING], torch.device("cpu"))


def said(voice, seed=0):
    pieces = []
    ended = voice.say(CASE["text_ids"][:1], (seed,), lambda: True, pieces.append)
    return b"".join(piece.pcm for piece in pieces), ended


@pytest.mark.slow
def test_codes_and_waveform_equal_the_published_codes(tmp_path):
    voice, stages = voice_of(add_voice(tmp_path, channels=512)), {"text": [], "logits": []}
    text = torch.stack(list(map(voice._embed, CASE["text_ids"])))
    codes = list(voice.decoder.codes(text, 100, 1, np.random.default_rng(), lambda name, x: stages[name].append(x)))
    assert codes == CASE["codec_tokens"]
    pieces = list(voice.codec.stream(codes))
    assert list(map(len, pieces)) == [24000, 24000, 12000]
    for name, ours in {
        "pre_nn_out": stages["text"][0],
        "first_logits": stages["logits"][0],
        "step_top_logit": torch.stack(stages["logits"]).amax(1),
        "waveform_chunked": torch.cat(pieces)[::7],
        "waveform_whole": torch.cat(pieces)[::7],
    }.items():
        assert (ours - EXPECTED[name]).abs().max() < 1e-4, name


def test_a_seed_fixes_the_sound_and_a_runaway_is_stopped(tmp_path):
    voice = voice_of(add_voice(tmp_path))
    sound, ended = said(voice)
    assert (len(sound), ended) == (3 * 24000 * 2, False)
    assert said(voice)[0] == sound != said(voice, seed=1)[0]


def test_the_end_mark_ends_a_sentence_and_the_other_marks_are_never_drawn(tmp_path):
    voice = voice_of(add_voice(tmp_path))
    before, bias = said(voice), voice.decoder._weights["head.bias"]
    bias[[1024, 1025, 1027]] = 100
    assert said(voice) == before
    bias[1026] = 50
    assert said(voice) == (b"", True)


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.unlink(), "has no vita_tts_ckpt/decoder/final.pt"),
        (lambda file: file.write_bytes(file.read_bytes()[:9000]), "truncated or damaged"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "Copy it from"),
        (lambda file: torch.save({"model": Trap(file.with_name("sprung"))}, file), "plain tensors"),
        (
            lambda file: torch.save({"embedding.weight": torch.zeros(3)}, file),
            r"embedding.weight of shape \[1028, 16\]",
        ),
        (lambda file: file.with_name("model.json").write_text("[16]"), "model.json in vita_tts_ckpt is damaged"),
    ],
)
def test_a_bad_speech_file_is_named(tmp_path, damage, cause):
    damage(file := add_voice(tmp_path) / "vita_tts_ckpt" / "decoder" / "final.pt")
    with pytest.raises(SetupError, match=cause):
        voice_of(tmp_path)
    assert not file.with_name("sprung").exists()


SPOKEN = {
    "☜The round shape is red. It is small!": ["The round shape is red", "It is small"],
    "☞你好，世界。再见": ["你好", "世界", "再见"],
    "Pi is 3.14, not 1,000.": ["Pi is 3.14", "not 1,000"],
    'He said "stop." Then he left': ["He said stop", "Then he left"],
    "Using a well-known cost since 2024-05-01": ["Using a well-known cost since 2024-05-01"],
    "# Title\n- **bold** and *soft* `code` 😀❤️\n---\n[a link](http://a.b/c)": ["Title", "bold and soft code", "a link"],
    "So 5-3=2 and x^2 >= -1": ["So 5 minus 3 equals 2 and x to the power of 2 is at least minus 1"],
    "Take sin(θ) * 2 = λ": ["Take sine theta times 2 equals lambda"],
    "答案是，1+2=3。x^2是-4": ["答案是", "1加2等于3", "x的2次方是负4"],
    "☟ ... <|im_end|>": [],
}


@pytest.mark.parametrize("text", SPOKEN)
def test_what_is_spoken(text):
    assert Sentences().push(text, last=True) == SPOKEN[text]


def test_a_sentence_is_given_as_soon_as_it_ends():
    sentences = Sentences()
    assert [sentences.push(piece) for piece in ("One", ".", " Two", "。", "3.", "5")] == [
        [],
        [],
        ["One"],
        ["Two"],
        [],
        [],
    ]


def test_pieces_make_no_difference_and_no_word_is_lost():
    chance = random.Random(0)
    for _ in range(30):
        words = chance.choices(
            ["word ", "字", "7", ". ", ".", '."', ", ", "\n", "x" * 200], [40, 30, 9, 1, 1, 1, 1, 1, 1], k=200
        )
        text, sentences = "".join(words), Sentences()
        whole = Sentences().push(text, last=True)
        assert [*(s for character in text for s in sentences.push(character)), *sentences.push("", last=True)] == whole
        assert list(filter(str.isalnum, "".join(whole))) == list(filter(str.isalnum, text))
        assert max(map(seconds_to_say, whole)) <= 12
