"""The trials. Each makes its input, yields, sends it, and asserts how it ended. It may return a remark.

`size(full, small)` picks one of the two.
"""

import base64
import json
import time
from contextlib import ExitStack, suppress

from support.requests import eventually
from vergence.limits import MIB

from . import files
from .target import CHAT, PATIENCE, body_of, part

USUAL = {"max_pixels": 200_704}
PREPARING = 'requests{state="preparing"'
TRIALS = {}


def trial(function):
    TRIALS[function.__name__] = function
    return function


def answered(target, bodies, path=CHAT):
    yield
    outcomes = target.send_together(bodies, path)
    assert outcomes == [(200, "")] * len(bodies), outcomes


def refused(target, bodies, cause):
    yield
    outcomes = target.send_together(bodies)
    assert all(400 <= status < 500 and cause in message for status, message in outcomes), outcomes
    return f"{outcomes[0][0]}: {outcomes[0][1]}"


def copies(kind, content, count):
    return [body_of(part(kind, files.unique(content), **USUAL)) for _ in range(count)]


def sound(content):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(content).decode()}}


@trial
def one_8k_clip(target, size):
    return answered(target, copies("video", files.flat_clip(*size((7680, 4320), (1280, 720))), 1))


@trial
def twelve_8k_clips(target, size):
    return answered(target, copies("video", files.flat_clip(*size((7680, 4320), (1280, 720))), size(12, 4)))


@trial
def eight_4k_clips(target, size):
    return answered(target, copies("video", files.flat_clip(*size((3840, 2160), (640, 360))), size(8, 2)))


@trial
def photographs_of_48_megapixels(target, size):
    return answered(target, copies("image", files.flat_picture(size((8000, 6000), (4000, 3000)), "JPEG"), size(24, 8)))


@trial
def bitmaps_of_93_mib(target, size):
    return answered(target, copies("image", files.flat_picture(size((5700, 5700), (2000, 2000)), "BMP"), 8))


@trial
def texts_of_120_mib(target, size):
    return refused(target, [body_of("word " * (size(120, 20) * MIB // 5))] * 6, "characters")


@trial
def texts_of_120_mib_in_escapes(target, size):
    return refused(target, [body_of("a\n" * (size(120, 6) * MIB // 3))] * 6, "characters")


@trial
def a_400_mib_video_in_a_folder(target, size):
    path = files.write_padded_clip(target.folder / "padded.mp4", size(400, 60) * MIB)
    return answered(target, [body_of(part("video", path, **USUAL))] * size(10, 6))


@trial
def chinese_past_the_context(target, size):
    return refused(target, [body_of("猫" * size(524_288, 65_536))] * 16, "context")


@trial
def long_integers(target, size):
    return refused(target, [b'{"stop_token_ids":[' + b",".join([b"7" * 4200] * size(30_000, 5000)) + b"]}"], "numbers")


@trial
def counting_long_texts(target, size):
    body = json.dumps({"prompt": "猫" * size(524_288, 16_384), "return_token_strs": True}).encode()
    return answered(target, [body] * size(8, 2), "/tokenize")


@trial
def scoring_long_prompts(target, size):
    body = {"prompt": "word " * size(1600, 100), "echo": True, "logprobs": 20, "max_tokens": 0, "stream": True}
    return answered(target, [json.dumps(body).encode()] * size(6, 2), "/v1/completions")


@trial
def schemas_near_the_limit(target, size):
    def schema(number):
        fields = {
            f"f{number}_{at}": {"type": "string", "pattern": f"^[a-z]{{1,9}}{at}$"} for at in range(size(2900, 200))
        }
        return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}

    bodies = [body_of("Fill in.", structured_outputs={"json": schema(n)}, max_tokens=8) for n in range(size(32, 4))]
    return answered(target, bodies)


def _abandoned(target, picture, requests, pictures):
    def request(count):
        return body_of(*(part("image", files.unique(picture), max_pixels=3136) for _ in range(count)))

    bodies, one_picture = [request(pictures) for _ in range(requests)], request(1)
    yield
    left, began = target.metric('responses_total{status="499"'), time.perf_counter()
    assert target.send(one_picture) == (200, "")
    one, connections = time.perf_counter() - began, list(map(target.begin, bodies))
    eventually(lambda: target.metric(PREPARING) >= requests)
    time.sleep(1.5 * one)
    for connection in connections:
        connection.close()
    began = time.perf_counter()
    eventually(lambda: target.metric('responses_total{status="499"') == left + requests, PATIENCE)
    return f"work ended {time.perf_counter() - began:.1f} s after leaving; one picture alone takes {one:.1f} s"


@trial
def leaving_128_huge_pictures(target, size):
    return _abandoned(target, files.flat_picture(size((16_000, 16_000), (3000, 3000)), "PNG", "1"), 1, 128)


@trial
def abandoning_96_requests(target, size):
    return _abandoned(target, files.flat_picture(size((16_000, 16_000), (3000, 3000)), "PNG", "1"), 96, size(8, 32))


@trial
def half_sent_headers(target, size):
    yield
    with ExitStack() as sockets:
        half = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-"
        connections = [sockets.enter_context(target.connect(half)) for _ in range(size(1100, 600))]
        assert target.ask_something_small() == (200, "")
        if size(True, False):
            assert connections[-1].recv(100).startswith(b"HTTP/1.1 408")


@trial
def trickling_uploads(target, size):
    start = b" " * size(120, 20) * MIB
    yield
    with ExitStack() as sockets:
        connections = [sockets.enter_context(target.begin(start, declared=128 * MIB)) for _ in range(9)]
        assert target.metric('requests{state="receiving"') >= 9
        assert target.ask_something_small() == (200, "")
        while size(True, False) and target.metric('refusals_total{reason="body_timeout"') < 9:
            time.sleep(1)
            for connection in connections:
                with suppress(OSError):
                    connection.sendall(b" ")


@trial
def streams_never_read(target, size):
    count, fields = size(12, 2), {"stream": True, "ignore_eos": True, "n": 4, "top_logprobs": 20}
    body = body_of("Go on.", **fields, max_tokens=size(None, 100))
    yield
    finished = target.metric('replies_total{reason="length"')
    with ExitStack() as sockets:
        for _ in range(count):
            sockets.enter_context(target.begin(body))
        if size(True, False):
            eventually(lambda: target.metric('refusals_total{reason="unread_reply"') == count, PATIENCE)
        else:
            eventually(lambda: target.metric('replies_total{reason="length"') >= finished + 4 * count)


@trial
def a_large_picture_being_encoded(target, size):
    side = size(2688, 896)
    yield
    assert target.send(body_of(part("image", files.unique(files.flat_picture((side, side), "PNG"))))) == (200, "")


@trial
def recordings_at_384_khz(target, size):
    seconds = size(200, 5)
    return answered(target, [body_of(sound(files.quiet_flac(seconds, 384_000, size(8, 2)))) for _ in range(3)])


@trial
def recordings_past_the_context(target, size):
    return refused(target, [body_of(*[sound(files.quiet_flac(200, 16_000))] * 64)], "audio")


NEED_AUDIO = ("recordings_at_384_khz", "recordings_past_the_context")


def run(name, target, full_size):
    """Returns the measures, and the trial's remark."""
    steps = TRIALS[name](target, lambda full, small: full if full_size else small)
    next(steps)
    with target.watched() as measures:
        try:
            next(steps)
        except StopIteration as end:
            remark = end.value
    return measures, remark or ""
