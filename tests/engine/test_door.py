"""`Engine` and its public types: all that the command line, the API and the page may use."""

import asyncio
import dataclasses
import subprocess
import sys
from contextlib import nullcontext

import pytest

import vergence
from support.requests import ROOT, ask, assert_no_block_lost, eventually, noise
from vergence import (
    Access,
    Audio,
    Engine,
    EngineError,
    Options,
    OutOfService,
    Piece,
    RequestError,
    SetupError,
    Stream,
    ToolCallDelta,
)
from vergence.replies import Mailbox


def test_every_public_name_exists_and_is_in_the_manual():
    manual = (ROOT / "docs" / "usage.md").read_text()
    members = [name for name in vars(Engine) if not name.startswith(("_", "lending"))]
    assert [name for name in vergence.__all__ if getattr(vergence, name) is None] == []
    assert [name for name in (*vergence.__all__, *members) if name not in manual] == []


@pytest.mark.slow
def test_the_command_line_starts_without_pytorch():
    code = "import sys, vergence_demo.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_prepared_prompt_gives_what_chat_gives_as_often_as_it_is_submitted(qwen):
    messages, settings = ask(noise(90, 60), "What?"), {"max_tokens": 6, "ignore_eos": True}
    expected, prompt = qwen.chat(messages, max_pixels=3136, **settings), qwen.prepare(messages, max_pixels=3136)
    assert (prompt.token_ids, prompt.notices) == (expected.prompt_token_ids, expected.notices)
    assert prompt.image_tokens == qwen.estimate.image((90, 60), max_pixels=3136).tokens
    for stream in [qwen.submit(prompt, qwen.sampling(settings)) for _ in range(2)]:
        assert list(stream)[-1].reply.token_ids == expected.token_ids
    with pytest.raises(RequestError, match="allow-media-folder"):
        qwen.prepare(ask(ROOT / "assets" / "examples" / "cat.png"), access=Access(hosts=(), folders=()))


@pytest.mark.parametrize("last", [EngineError("It failed."), Piece("c", reply=True)])
def test_batches_give_what_has_gathered_and_lose_nothing_before_a_failure(last):
    mailbox, batches = Mailbox(), []
    for item in (Piece("a"), Piece("b"), last, Piece("late")):
        mailbox.put(item)

    async def read():
        async for pieces in Stream(mailbox, lambda: None).batches():
            batches.append("".join(piece.text for piece in pieces))

    with pytest.raises(EngineError) if isinstance(last, EngineError) else nullcontext():
        asyncio.run(read())
    assert batches == ["ab" + getattr(last, "text", "")]


def test_batches_join_consecutive_tokens_but_neither_speech_nor_the_last_piece():
    speech, last = Piece("", audio=Audio(b"00", 1)), Piece("d", [4], reply=True)

    async def read(*mails):
        mailbox = Mailbox()
        for mail in (*mails, last):
            mailbox.put(mail)
        return [pieces async for pieces in Stream(mailbox, lambda: None).batches()]

    assert asyncio.run(read(("a", 1), ("b", 2))) == [[Piece("ab", [1, 2]), last]]
    [mixed] = asyncio.run(read(("a", 1), Piece("b", [2]), speech, speech, ("c", 3)))
    assert [(piece.text, piece.token_ids) for piece in mixed[::3]] == [("ab", [1, 2]), ("c", [3])]
    assert mixed[1:3] + mixed[4:] == [speech, speech, last]


def test_in_a_crowd_of_coroutines_only_the_first_piece_and_the_last_come_at_once(monkeypatch):
    monkeypatch.setattr("vergence.replies._LEAST_REST_SECONDS", 0)
    monkeypatch.setattr("vergence.replies._MOST_REST_SECONDS", 600)
    monkeypatch.setattr("vergence.replies._WAKEUPS_A_SECOND", 0.001)

    async def read(mailbox):
        return ["".join(piece.text for piece in pieces) async for pieces in Stream(mailbox, lambda: None).batches()]

    async def crowd(readers):
        mailboxes = [Mailbox() for _ in range(readers)]
        reading = asyncio.gather(*map(read, mailboxes))
        for piece in (Piece("a"), Piece("b"), Piece("c", reply=True)):
            for _ in range(9):
                await asyncio.sleep(0)
            for mailbox in mailboxes:
                mailbox.put(piece)
        return await asyncio.wait_for(reading, 60)

    assert asyncio.run(crowd(1)) == [["a", "b", "c"]]
    assert asyncio.run(crowd(3)) == [["a", "bc"]] * 3


def test_joined_pieces_keep_each_calls_name_and_arguments():
    pieces = [
        Piece("a", [1], reasoning="r", tool_calls=[ToolCallDelta(0, "id0", "f", '{"x"')]),
        Piece("b", [2], tool_calls=[ToolCallDelta(0, arguments=":1}"), ToolCallDelta(1, "id1", "g", "{")]),
    ]
    calls = [ToolCallDelta(0, "id0", "f", '{"x":1}'), ToolCallDelta(1, "id1", "g", "{")]
    assert Piece.join(pieces) == Piece("ab", [1, 2], reasoning="r", tool_calls=calls)


def test_text_goes_to_tokens_and_back(qwen):
    text, end = "Größe <|im_end|>", min(qwen.tokenizer.stop_ids)
    assert qwen.detokenize(ids := qwen.tokenize(text)) == text and qwen.tokenizer.stop_ids.isdisjoint(ids)
    assert qwen.detokenize([end]) == qwen.tokenizer.spelling(end)
    for call, wrong in (
        (qwen.tokenize, 5),
        (qwen.tokenize, "a" * 10**6),
        (qwen.detokenize, [10**9]),
        (qwen.detokenize, "a"),
    ):
        with pytest.raises(RequestError):
            call(wrong)
    assert qwen.host_memory.used == 0


def test_a_stream_holds_the_host_memory_until_it_ends_whether_or_not_it_is_read(qwen):
    with qwen.stream(ask(noise(280, 280)), ignore_eos=True):
        assert qwen.host_memory.used >= 280 * 280 * 3
    unread = qwen.stream(ask(noise(280, 280)), max_tokens=1)
    with pytest.raises(RequestError):
        qwen.stream(ask(noise(280, 280), b"no picture"))
    eventually(lambda: qwen.host_memory.used == 0)
    assert next(unread).reply


def test_info_stats_and_health_follow_an_engine_from_start_to_end(tiny):
    options = Options.parse(model=tiny("qwen2_vl"), dtype="fp32", gpu_memory="4GiB", max_batch_size=1, max_queue=2)
    heard, replies = [], []
    with Engine.from_options(options, progress=lambda *report: heard.append(report)) as engine:
        info = engine.info
        assert heard and info.model == Engine.inspect(options)
        assert (info.model.takes, info.dtype, info.max_length, info.max_requests) == (
            ("image", "video"),
            "float32",
            4096,
            3,
        )
        with pytest.raises(dataclasses.FrozenInstanceError):
            info.max_length = 1
        assert engine.estimate.why_not(deterministic=True) is None
        assert "4096 positions" in engine.estimate.why_not(max_model_len=5000)

        engine.observe(replies.append)
        with engine.stream("One", ignore_eos=True), engine.stream("Two", ignore_eos=True):
            busy = eventually(lambda: (stats := engine.stats()).kv_blocks["used"] and stats.running and stats)
        assert_no_block_lost(engine)
        assert (busy.running, busy.waiting, engine.health().ok) == (1, 1, True)
        assert [reply.finish_reason for reply in eventually(lambda: replies[1:] and replies)] == ["cancelled"] * 2
    assert engine.health().trouble == "The engine is closed."
    with pytest.raises(OutOfService):
        engine.chat("Three")


def test_options_for_the_device_and_the_host():
    options = Options.parse(device="CUDA:3", host_memory="1.5 GiB")
    assert (options.device_type, options.first_gpu, options.host_memory_bytes) == ("cuda", 3, 3 * 2**29)
    for wrong in (
        {"device": "cuda:x"},
        {"device": "cuda:N"},
        {"device": "cpu:0"},
        {"host_memory": "2"},
        {"revision": ""},
    ):
        with pytest.raises(SetupError, match=next(iter(wrong)).replace("_", "-")):
            Options.parse(**wrong)
