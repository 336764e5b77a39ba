"""Recordings, videos and spoken replies, through the official client and through `vergence chat`."""

import base64
import io

import numpy as np
import openai
import pytest
import soundfile

from support.recordings import film, numbered, recording
from support.requests import CAT, ask, data_url, eventually
from support.servers import serving
from support.voice import ORACLE, speaking_copy

QUESTION = ORACLE / "inputs" / "question.wav"
VIDEO = film(numbered(9), "mp4", "libx264", rate=3, turn=(90, False))
GREEDY = {"model": "vita", "temperature": 0, "max_tokens": 2}
SPOKEN = {"modalities": ["text", "audio"], **GREEDY}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def input_audio(data, format="wav"):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": format}}


def video_url(data):
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}


def official_of(client):
    return openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="unused", max_retries=0)


ASKED = user(input_audio(QUESTION.read_bytes()))


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    return speaking_copy(oracle, tmp_path_factory)


@pytest.fixture(scope="module")
def vita(start, folder):
    with start(folder) as engine:
        yield engine


@pytest.fixture(scope="module")
def completions(vita):
    with serving(vita, served_model_name="vita") as client:
        yield official_of(client).chat.completions


@pytest.fixture(scope="module")
def expected(vita):
    reply = vita.chat(user({"type": "audio", "audio": QUESTION}), speak=True, temperature=0, max_tokens=2)
    assert reply.text and reply.audio.pcm
    return reply


@pytest.mark.slow
@pytest.mark.parametrize("format", ["wav", "pcm16"])
def test_a_spoken_question_gets_the_engines_spoken_answer(completions, expected, format):
    audio = {"voice": "alloy", "format": format}
    reply = completions.create(messages=ASKED, audio=audio, extra_body={"return_token_ids": True}, **SPOKEN)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    message = reply.choices[0].message
    assert (message.content, message.audio.transcript) == (expected.text, expected.text)
    assert reply.prompt_token_ids == expected.prompt_token_ids
    assert base64.b64decode(message.audio.data) == (expected.audio.wav() if format == "wav" else expected.audio.pcm)


@pytest.mark.parametrize("format", ["wav", "pcm16"])
def test_streamed_speech_joins_to_the_whole(completions, expected, format):
    with completions.stream(messages=ASKED, audio={"voice": "alloy", "format": format}, **SPOKEN) as stream:
        chunks = [event.chunk.to_dict()["choices"][0] for event in stream if event.type == "chunk"]
        message = stream.current_completion_snapshot.choices[0].message
    pieces = [base64.b64decode(data) for chunk in chunks if (data := chunk["delta"]["audio"].get("data"))]
    sound = b"".join(pieces)
    if format == "wav":
        samples, rate = soundfile.read(io.BytesIO(sound), dtype="int16")
        sound = samples.tobytes()
        assert rate == 24000
    assert len(pieces) > 1 and sound == expected.audio.pcm
    assert (message.content, message.audio.transcript) == (expected.text, expected.text)
    assert base64.b64decode(message.audio.data) == b"".join(pieces)  # as the client joins them
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_with_nothing_to_say_is_an_empty_wav(completions, expected, stream):
    reply = completions.create(messages=ASKED, stop=[expected.text[0]], stream=stream, **SPOKEN)
    message = list(reply)[-1].choices[0].delta if stream else reply.choices[0].message
    assert soundfile.info(io.BytesIO(base64.b64decode(message.to_dict()["audio"]["data"]))).frames == 0


def test_a_spoken_reply_goes_back_as_it_came_or_as_its_id(completions):
    message = completions.create(messages=ASKED, **SPOKEN).choices[0].message

    def prompt_after(answer):
        messages = [*ASKED, answer, {"role": "user", "content": "Go on"}]
        return completions.create(messages=messages, extra_body={"return_token_ids": True}, **GREEDY).prompt_token_ids

    as_text = prompt_after({"role": "assistant", "content": message.content})
    assert prompt_after(message) == prompt_after({"role": "assistant", "audio": {"id": message.audio.id}}) == as_text
    with pytest.raises(openai.BadRequestError, match="unknown or has expired"):
        prompt_after({"role": "assistant", "audio": {"id": "audio_0"}})


def test_a_client_that_leaves_ends_the_speech(completions, vita):
    with completions.create(
        messages=ASKED, stream=True, extra_body={"ignore_eos": True}, **SPOKEN | {"max_tokens": 5000}
    ) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.to_dict()["audio"].get("data"))
    eventually(lambda: not vita.stats().running and not vita._speech._speaker.open)


def test_a_video_is_the_engines_streamed_or_not(completions, vita):
    expected = vita.chat(user({"type": "video", "video": VIDEO}, "What?"), temperature=0, max_tokens=2)
    messages = user(video_url(VIDEO), {"type": "text", "text": "What?"})
    reply, chunks = (completions.create(messages=messages, stream=stream, **GREEDY) for stream in (False, True))
    assert reply.choices[0].message.content == "".join(c.choices[0].delta.content for c in chunks) == expected.text
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids) > 4 * 256
    assert reply.notices == expected.notices and "Video 1 was turned upright" in reply.notices[0]
    assert reply.choices[0].message.audio is None


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"audio": {"voice": "alloy", "format": "mp3"}}, "audio.format", "wav, pcm16"),
        ({"audio": {"voice": "nova", "format": "wav"}}, "audio.voice", "alloy"),
        ({"audio": {"voice": "alloy", "format": "wav"}, "modalities": ["text"]}, "audio", "needs modalities"),
        ({"modalities": ["video"]}, "modalities", "'text' or 'audio'"),
        ({"n": 2}, "n", "must be 1"),
        ({"messages": user(input_audio(CAT.read_bytes()))}, "messages", "Audio 1 is not audio"),
        ({"messages": user(input_audio(recording(np.zeros(201_000), 1000)))}, "messages", "limit of 200 seconds"),
        ({"messages": user(video_url(QUESTION.read_bytes()))}, "messages", "Video 1 has no moving pictures"),
        ({"messages": user({"type": "video_url", "video_url": {"url": str(CAT)}})}, "messages", "allow-media-folder"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(completions, fields, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        completions.create(**{"messages": ASKED, **SPOKEN, **fields})
    assert refusal.value.param == param


def test_a_model_without_ears_or_voice_says_so(client):
    completions = official_of(client).chat.completions
    with pytest.raises(openai.BadRequestError, match="takes text, images and video, not audio"):
        completions.create(model="tiny", messages=ASKED)
    with pytest.raises(openai.BadRequestError, match="Qwen2-VL does not speak"):
        completions.create(model="tiny", messages=ask("Hi"), modalities=["text", "audio"])


@pytest.mark.slow
def test_chat_takes_a_video_and_a_recording_and_writes_a_wav_file(vergence, folder, vita, tmp_path):
    (video := tmp_path / "my clip.mp4").write_bytes(VIDEO)
    flags = ("--model", folder, "--dtype", "float32", "--gpu-memory", "4GiB", "--max-new-tokens", 2, "--temperature", 0)
    status, out, err = vergence(
        "chat", "--video", video, "--audio", QUESTION, "--audio-out", tmp_path / "a.wav", *flags
    )
    messages = user({"type": "video", "video": VIDEO}, {"type": "audio", "audio": QUESTION})
    reply = vita.chat(messages, speak=True, temperature=0, max_tokens=2)
    assert (status, out) == (0, reply.text + "\n")
    assert soundfile.read(tmp_path / "a.wav", dtype="int16")[0].tobytes() == reply.audio.pcm != b""
    assert "Video 1 was turned upright" in err and "s of speech to" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "There is no question"),
        (["--audio", QUESTION], "not audio"),
        (["--audio", "nowhere.wav"], "The audio nowhere.wav cannot be read"),
        (["--audio", QUESTION, "--audio-out", QUESTION], "would overwrite"),
        (["--prompt", "?", "--video", "README.md"], "README.md is not a video"),
        (["--prompt", "?", "--audio-out", "a.wav"], "does not speak"),
        (["--prompt", "?", "--audio-out", "a.mp3"], "writes WAV"),
        (["--prompt", "?", "--audio-out", "nowhere/a.wav"], "cannot be written"),
    ],
)
def test_chat_names_a_slip_before_the_model_loads(vergence, tiny, arguments, cause):
    status, out, err = vergence("chat", "--model", tiny("qwen2_vl"), *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
