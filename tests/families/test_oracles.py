"""The families that transformers has no class for, against what their own published code computed."""

import json
import os
import random
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import oracles
from support.determinism import differing_requests, results_alone
from support.forks import forked_ranks  # noqa: F401
from support.requests import ask, noise, run
from support.tiny import edit_json
from vergence import Probe
from vergence.inputs.native import NativeProcessor
from vergence.inputs.prompt import Prompt, Span

pytestmark = pytest.mark.slow
TOLERANCE = {"minicpm-v-2": 1e-4, "minicpm-v-2.6": 1e-4, "internvl2-8b": 1e-4, "vita-1.5": 1e-3}
PLAIN = {"max_tokens": 16, "repetition_penalty": 1}


def options(name):
    return {"audio_dither": 0} if name == "vita-1.5" else {}


def assert_reply(name, key, case, reply, logits):
    assert reply.prompt_token_ids == case.prompt
    assert reply.token_ids == case.greedy
    ours = {"logits": logits[0, :2048], "logits_step15": logits[15, :2048], "step_logits": logits[:, :2048]}
    assert_tensors(name, key, ours | {"step_top_logit": logits.max(1)})


def assert_tensors(name, key, ours):
    expected = oracles.expected(name)
    shared = [what for what in ours if f"{key}.{what}" in expected]
    for what in shared:
        assert np.abs(ours[what] - expected[f"{key}.{what}"]).max() <= TOLERANCE[name], (key, what)
    return shared


@contextmanager
def watching(engine):
    """Collects, from the serving code, what goes into the connector and comes out, and the decoder's last states."""
    worker, seen = engine._loop.executor.worker, {"tower": {}, "rows": {}, "hidden": []}
    tower, encode, forward = worker.encoder.tower, worker.encoder._run, worker.decoder.forward
    connect, current = tower.connector, []

    def connector(patches, orders):
        lengths = [order.rows - tower.spec.class_token for order in orders]
        seen["tower"] |= {
            item.key: rows.cpu().numpy() for item, rows in zip(current, patches.split(lengths), strict=True)
        }
        return connect(patches, orders)

    def encoder(items, recording):
        current[:] = items
        rows = yield from encode(items, recording)
        seen["rows"] |= {
            i.key: r.cpu().numpy() for i, r in zip(items, rows.split([i.tokens for i in items]), strict=True)
        }
        return rows

    def decoder(*arguments):
        seen["hidden"].append((hidden := forward(*arguments)).cpu().numpy())
        return hidden

    tower.connector, worker.encoder._run, worker.decoder.forward = connector, encoder, decoder
    yield seen
    tower.connector, worker.encoder._run, worker.decoder.forward = connect, encode, forward


def sampled_stages(engine, prompt, seen):
    """Under the oracles' names, with their strides."""
    spec = engine._model.family.vision.spec
    ours = {"final_hidden": np.concatenate(seen["hidden"])[: len(prompt.token_ids) : 16]}
    views = [span.item for span in prompt.spans if hasattr(span.item, "pixels")]
    for sound in [span.item for span in prompt.spans if hasattr(span.item, "features")]:
        ours["audio_embeds"] = seen["rows"][sound.key]
    if not views:
        return ours
    pixels = [((view.pixels * spec.scale - spec.mean) / spec.std).transpose(2, 0, 1) for view in views]
    rows, tower = np.stack([seen["rows"][view.key] for view in views]), [seen["tower"][view.key] for view in views]
    if not spec.class_token:
        ours |= {f"pixels.{index}": view[:, ::11, ::11] for index, view in enumerate(pixels)}
        return (
            ours
            | {f"tower.{index}": view[::13, ::3] for index, view in enumerate(tower)}
            | {"vision": rows[:, ::3, ::3]}
        )
    features = spec.connector.input_scale * np.stack(tower).reshape(len(views), 256, -1)[:, ::17]
    return ours | {
        "pixel_values": np.stack(pixels)[..., ::13, ::13],
        "vision_embeds": rows[:, ::5],
        "vision_features": features,
    }


def submit(engine, prompt, salt="", **settings):
    probe = Probe(salt=salt)
    stream = engine.submit(prompt, engine.sampling({"temperature": 0, "ignore_eos": True, **PLAIN, **settings}), probe)
    return next(piece.reply for piece in stream if piece.reply), np.stack(probe.logits)


@pytest.mark.parametrize("name", oracles.NAMES)
def test_every_case_and_every_recorded_stage(start, oracle, name):
    checked = set()
    with start(oracle(name), **options(name)) as engine, watching(engine) as seen:
        for key, case in oracles.cases(name).items():
            prompt = engine.prepare(case.messages)
            seen["hidden"].clear()
            assert_reply(name, key, case, *submit(engine, prompt, salt=key))
            checked |= {f"{key}.{what}" for what in assert_tensors(name, key, sampled_stages(engine, prompt, seen))}
            if penalised := case.recorded.get("greedy_ids_repetition_penalty_1.05"):
                assert submit(engine, prompt, salt=key, repetition_penalty=1.05)[0].token_ids == penalised
    elsewhere = ("logit", "extra.", "fbank", "audio_encoder_out")  # above, and in the tests of audio
    assert checked == {key for key in oracles.expected(name) if not any(word in key for word in elsewhere)}


@pytest.mark.parametrize("name", oracles.NAMES)
def test_every_case_on_two_ranks(start, oracle, name):
    with start(oracle(name), tp=2, **options(name)) as engine:
        for key, case in oracles.cases(name).items():
            assert_reply(name, key, case, *run(engine, case.messages, **PLAIN))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("minicpm-v-2", "small_image"),
        ("minicpm-v-2.6", "small_image"),
        ("internvl2-8b", "one_image"),
        ("vita-1.5", "image"),
    ],
)
def test_from_the_recorded_ids_without_any_file_of_the_publisher(
    start, qwen, oracle_weights, tmp_path, monkeypatch, name, key
):
    oracles.write_own_files(name, tmp_path)
    os.link(oracle_weights(name), tmp_path / "model.safetensors")
    monkeypatch.setattr("vergence.launch.Tokenizer", lambda *_: qwen.tokenizer)  # any will do, as the ids are given
    case = oracles.cases(name)[key]
    with start(tmp_path) as engine:
        vision = engine._model.family.vision
        media, picture = NativeProcessor(vision, None, axes=1), Image.open(case.messages[0]["content"][0]["image"])
        views = media.process_image(picture.convert("RGB"), media.plan_image(picture.size, vision.own_range))
        first = case.prompt.index(max(case.prompt, key=case.prompt.count))
        spans = [Span(first + index * view.tokens, view) for index, view in enumerate(views)]
        prompt = Prompt(case.prompt, np.arange(len(case.prompt), dtype=np.int32)[None], spans)
        assert_reply(name, key, case, *submit(engine, prompt))


def test_vita_after_the_demos_copy_steps(start, oracle, tmp_path):
    folder = shutil.copytree(oracle("vita-1.5"), tmp_path / "copy", ignore=shutil.ignore_patterns("audio-*", "Intern*"))
    (folder / "config.json").rename(folder / "origin_config.json")
    oracles.copy_into(folder, Path(os.environ["VERGENCE_TEST_MODELS"], "vita-1.5/skeleton/demo_overlay"))
    nested, flat = (json.loads((folder / file).read_text()) for file in ("config.json", "origin_config.json"))
    table = oracles.read("vita-1.5", "tensors.json")
    heads, size = table["model.audio_encoder.encoder.enc.1.encoders.0.self_attn.pos_bias_u"]["shape"]
    mlp_width, _ = table["model.audio_encoder.encoder.enc.1.encoders.0.feed_forward.w_1.weight"]["shape"]
    edit_json(
        folder / "config.json",
        text_config=nested["text_config"] | {key: flat[key] for key in nested["text_config"] if key in flat},
        vision_config=nested["vision_config"] | oracles._sizes(48, 96, 3),
        audio_config=nested["audio_config"] | oracles._sizes(heads * size, mlp_width, heads),
    )
    case = oracles.cases("vita-1.5")["image_audio"]
    with start(folder, audio_dither=0) as engine:
        assert_reply("vita-1.5", "image_audio", case, *run(engine, case.messages, **PLAIN))
        assert engine.tokenizer.stop_ids == {151643, 151644, 151645}


@pytest.mark.parametrize(
    ("name", "tp"), [("minicpm-v-2", 1), ("minicpm-v-2.6", 1), ("internvl2-8b", 3), ("vita-1.5", 1)]
)
def test_equal_bits_across_batches_chunks_and_ranks(start, oracle, name, tp):
    recording = [
        {"role": "user", "content": [{"type": "audio", "audio": oracles.ORACLES / "vita-1.5/inputs/question.wav"}]}
    ]
    questions = [
        ask(noise(90, 60), "What?"),
        ask(noise(50, 80, 1), "And this?"),
        recording if name == "vita-1.5" else "Hi",
    ]
    requests = [(messages, {"max_tokens": 2}) for messages in questions]
    fixed = {"deterministic": True, "max_pixels": 448 * 448}
    with start(oracle(name), **fixed) as engine:
        expected = results_alone(engine, requests)
    with start(oracle(name), tp=tp, max_step_tokens=47, block_size=8, **fixed) as engine:
        assert differing_requests(engine, requests, expected, random.Random(0)) == []
