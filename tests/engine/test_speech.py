"""Spoken replies through the engine, on the tiny VITA."""

import io
import shutil
import subprocess
import sys
import threading
import wave

import pytest

from support.forks import forked_ranks  # noqa: F401
from support.voice import speaking_copy
from vergence import EngineError, Overloaded, Probe, RequestError, limits
from vergence.speech.voice import Voice

pytestmark = pytest.mark.slow

SECOND = 2 * 24000  # bytes


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    return speaking_copy(oracle, tmp_path_factory)


@pytest.fixture(scope="module")
def engine(start, folder):
    with start(folder, max_batch_size=2, max_queue=1) as engine:
        yield engine


def saying(engine, text, **settings):
    """A spoken reply that starts with `text`, and ends there unless the settings say otherwise."""
    forced = engine.tokenizer.encode(text)
    sampling = engine.sampling({"temperature": 0, "max_tokens": len(forced), "ignore_eos": True} | settings)
    return engine.submit(engine.prepare("Hi"), sampling, Probe(forced), speak=True)


@pytest.fixture
def held(monkeypatch):
    """The voice waits for `go` before each sentence, and lists them in `sentences`."""

    class Held:
        begun, go, sentences = threading.Event(), threading.Event(), []

    def say(voice, tokens, *arguments, say=Voice.say):
        Held.sentences.append(tokens)
        Held.begun.set()
        assert Held.go.wait(60)
        return say(voice, tokens, *arguments)

    monkeypatch.setattr(Voice, "say", say)
    yield Held
    Held.go.set()


def test_the_pieces_add_up_to_the_reply_and_the_text_is_unchanged(engine):
    *pieces, last = engine.stream("Hi", speak=True, temperature=0, max_tokens=2)
    reply, silent = last.reply, engine.chat("Hi", temperature=0, max_tokens=2)
    assert (reply.text, reply.token_ids, silent.audio) == (silent.text, silent.token_ids, None)
    assert "".join(piece.text for piece in pieces) == reply.text
    assert b"".join(piece.audio.pcm for piece in pieces if piece.audio) == reply.audio.pcm
    with wave.open(io.BytesIO(reply.audio.wav())) as file:
        assert file.getparams()[:3] == (1, 2, 24000)
        assert file.readframes(10**9) == reply.audio.pcm
    assert reply.audio.seconds >= 1 and len(set(reply.audio.pcm)) > 2


def test_neither_the_reader_nor_the_voice_gets_a_state_token(engine, held):
    held.go.set()
    *_, last = saying(engine, "☟Yes")
    assert (last.reply.text, last.reply.token_ids[0]) == ("Yes", 146164)
    assert held.sentences == [engine.tokenizer.encode("Yes")]
    assert "noise" in last.reply.notices[0]


def test_speech_starts_at_the_first_sentence_and_a_cancel_ends_both(engine):
    with saying(engine, "One. Two", max_tokens=5000) as stream:
        first = next(piece for piece in stream if piece.audio)
        assert engine._loop.open_requests == 1  # the text goes on
    *_, last = stream
    assert last.reply.finish_reason == "cancelled"
    assert last.reply.audio.pcm.startswith(first.audio.pcm)
    assert engine._loop.open_requests == 0


def test_a_busy_voice_holds_up_no_text_and_a_cancel_does_not_wait_for_it(engine, held):
    stream = saying(engine, text := "One. Two. Three.")
    assert held.begun.wait(60)
    written = ""
    while written != text:
        written += next(stream).text
    assert len(engine.chat("Hi", max_tokens=4, ignore_eos=True).token_ids) == 4
    stream.close()
    (last,) = stream
    assert (last.reply.text, last.reply.finish_reason, last.reply.audio.pcm) == (text, "cancelled", b"")
    held.go.set()
    list(saying(engine, "Four"))
    assert held.sentences == list(map(engine.tokenizer.encode, ["One", "Four"]))


def test_a_failing_voice_ends_only_its_request(engine, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(EngineError, match="Speech failed: division by zero"):
        patch.setattr(Voice, "say", lambda *_: 1 / 0)
        list(saying(engine, "One. Two", max_tokens=5000))
    assert list(saying(engine, "One"))[-1].reply.audio.pcm
    assert engine._loop.open_requests == 0


def test_the_limits_of_speech(engine, monkeypatch):
    monkeypatch.setattr(limits, "SPEECH_SECONDS", 1)
    monkeypatch.setattr(limits, "SPOKEN_REPLIES", 1)
    crowd = [engine.stream("Hi", ignore_eos=True) for _ in range(3)]
    with pytest.raises(Overloaded, match="queue is full"):  # which must not keep the one place
        saying(engine, "One")
    for stream in crowd:
        stream.close()
        list(stream)
    with saying(engine, "One", max_tokens=5000) as stream, pytest.raises(Overloaded, match="waiting to be spoken"):
        saying(engine, "Two")
    list(stream)
    reply = list(saying(engine, "One. Two."))[-1].reply
    assert (reply.text, len(reply.audio.pcm)) == ("One. Two.", SECOND)
    assert reply.notices == ["Only the first 1 seconds of the reply were spoken."]


def test_two_ranks_say_the_same_and_closing_ends_open_speech(engine, start, folder):
    with start(folder, tp=2) as two:
        replies = [each.chat("Hi", speak=True, temperature=0, max_tokens=1) for each in (engine, two)]
        assert replies[0].audio == replies[1].audio and replies[0].audio.pcm
        stream = saying(two, "One. " * 50)
        next(piece for piece in stream if piece.audio)
    with pytest.raises(EngineError, match="closed"):
        list(stream)
    assert [thread.name for thread in threading.enumerate()].count("vergence-speech") == 1


def test_without_the_speech_files_text_works_and_the_plan_is_smaller(engine, start, oracle, qwen):
    with start(oracle("vita-1.5")) as mute:
        assert mute.info.model.why_mute and engine.info.model.why_mute is None
        with pytest.raises(RequestError, match="has no vita_tts_ckpt/decoder"):
            mute.chat("Hi", speak=True)
        assert mute.chat("Hi", max_tokens=1).token_ids
        decoder = engine._speech._speaker.voice.decoder
        planned = engine._model.decisions.memory.weights - mute._model.decisions.memory.weights
        assert planned > sum(tensor.nbytes for tensor in decoder._weights.values())
    with pytest.raises(RequestError, match="Qwen2-VL does not speak"):
        qwen.chat("Hi", speak=True)


def test_random_weights_speak_with_no_pickles_and_no_media_libraries(folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.pt", "*.safetensors"))
    script = f"""
import sys
sys.modules.update(soundfile=None, av=None)
from vergence import Engine
with Engine({str(bare)!r}, random_weights=True, dtype="float32", gpu_memory="4GiB") as engine:
    print(engine.chat("Hi", speak=True, temperature=0, max_tokens=2).audio.seconds)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) > 0
