"""What an operator relies on: the log, the metrics, deadlines, and that no client can hold the server."""

import errno
import json
import logging
import select
import signal
import socket
from contextlib import closing

import pytest

from support.requests import ask, data_url, eventually, noise
from support.servers import client_of, hosting, metric, on_a_thread, serving
from vergence import SetupError
from vergence_demo import connections
from vergence_demo.host import Host
from vergence_demo.server import web_server
from vergence_demo.site import Site, labelled_keys

CHAT = "/v1/chat/completions"
QUESTION = {"prompt": "Hello", "max_tokens": 1}
HUGE_REPLY = {"prompt": "Go on.", "ignore_eos": True, "n": 16, "max_tokens": 250, "top_logprobs": 20}


def connect(client, first_bytes):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(30)
    connection.connect((client.base_url.host, client.base_url.port))
    connection.sendall(first_bytes)
    return connection


def head(length):
    return f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n".encode()


def whole(body):
    return head(len(text := json.dumps(body))) + text.encode()


def response_on(connection):
    with connection.makefile("rb") as file:
        return file.read().decode()


def refusals(client, reason):
    name = f'vergence_refusals_total{{reason="{reason}"}}'
    return name in client.get("/metrics").text and metric(client, name)


@pytest.fixture
def logged(caplog):
    """`logged(id)` is the fields of that request's line."""
    caplog.set_level(logging.INFO, "vergence")

    def fields(request_id):
        (line,) = eventually(lambda: [line for line in caplog.messages if f" id={request_id} " in line])
        return dict(word.split("=", 1) for word in line.split(" "))

    return fields


def test_each_request_gets_one_line_without_its_content(qwen, logged, caplog):
    with serving(qwen, api_keys={"ada": "sk-one", "bob": "sk-two"}) as client:
        client.headers["authorization"] = "Bearer sk-two"
        body = {"messages": ask(data_url(noise(56, 56)), "confidential"), "max_tokens": 3, "ignore_eos": True}
        for stream in (True, False):
            response = client.post(CHAT, json=body | {"stream": stream})
            line = logged(response.headers["x-request-id"])
            assert (line["key"], line["path"], line["status"], line["finish"]) == ("bob", CHAT, "200", "length")
            assert (line["image_tokens"], line["completion_tokens"]) == ("4", "3")
            times = [float(line[moment][:-1]) for moment in ("received", "prepared", "first_token", "total")]
            assert times == sorted(times)
        assert int(line["prompt_tokens"]) == response.json()["usage"]["prompt_tokens"]

        client.post(CHAT, json={"prompt": "a", "confidential": 1}, headers={"x-request-id": "mine-1"})
        client.get("/v1/a%0Ab?confidential", headers={"x-request-id": "mine-2", "authorization": "Bearer sk-wrong"})
        assert [logged("mine-1")[name] for name in ("status", "error")] == ["400", "bad_request"]
        assert [logged("mine-2")[name] for name in ("key", "path", "error")] == ["-", "/v1/a%0Ab", "invalid_api_key"]
        assert " " not in client.get("/health", headers={"x-request-id": "a status=200"}).headers["x-request-id"]
        assert (refusals(client, "bad_request"), refusals(client, "invalid_api_key")) == (1, 1)
        assert metric(client, 'vergence_responses_total{status="200"}') == 2
    assert not any(secret in caplog.text for secret in ("confidential", "sk-", "/health"))


def test_keys_are_labelled_by_their_order_or_their_file(tmp_path):
    (file := tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# the team\r\nada  sk-a=\r\n\r\nbob\tsk-b\r\n")
    assert labelled_keys(["x y", "z"], file) == {"key-1": "x y", "key-2": "z", "ada": "sk-a=", "bob": "sk-b"}
    for content, cause in (("sk-secret", "Line 1"), ("a b\na c", "Line 2"), ("# none", "no key")):
        file.write_text(content)
        with pytest.raises(SetupError, match=cause) as refusal:
            labelled_keys([], file)
        assert "sk-secret" not in str(refusal.value)


def test_a_request_being_prepared_is_counted_and_ends_with_its_client(client, qwen, logged):
    with qwen.host_memory.lease() as hog:
        hog.charge(qwen.host_memory.size)
        with connect(client, whole(QUESTION).replace(b"Host:", b"x-request-id: leaver\r\nHost:")):
            eventually(lambda: metric(client, "vergence_host_memory_waiting") == 1)
            assert metric(client, 'vergence_requests{state="preparing"}') == 1
        assert logged("leaver")["status"] == "499"
        assert metric(client, 'vergence_requests{state="preparing"}') == 0
    assert qwen.host_memory.used == 0


def test_a_reply_that_cannot_fit_the_host_memory_is_refused_by_that_name(start, tiny):
    with start(tiny("qwen2_vl"), host_memory="32MiB") as engine, serving(engine) as client:
        error = client.post(CHAT, json=HUGE_REPLY).json()["error"]
        assert error["code"] == "host_memory_exceeded" and "--host-memory" in error["message"]
        assert client.post(CHAT, json=QUESTION).status_code == 200
        eventually(lambda: engine.host_memory.used == 0)


def test_a_full_disk_is_named(client, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", full)
    response = client.post(CHAT, json={"prompt": "a" * 50_000})
    assert (response.status_code, "No space left" in response.text) == (429, True)


def test_headers_have_a_deadline(client, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)
    with connect(client, b"POST / HTTP/1.1\r\nX: ") as slow, connect(client, b"") as silent:
        assert response_on(slow).startswith("HTTP/1.1 408")
        assert response_on(silent) == ""
    monkeypatch.undo()
    assert refusals(client, "header_timeout") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("pace", "whole_seconds", "status"), [(1, 600, 200), (10**6, 600, 408), (1, 0.5, 408)])
def test_a_body_must_keep_a_pace_and_end_in_time(client, monkeypatch, pace, whole_seconds, status):
    for name, value in (("STALL_SECONDS", 1), ("SLOWEST_UPLOAD", pace), ("BODY_SECONDS", whole_seconds)):
        monkeypatch.setattr(connections, name, value)
    body = json.dumps(QUESTION).encode()
    with connect(client, head(len(body))) as connection:
        for byte in body:  # for 2 s
            if select.select([connection], [], [], 2 / len(body))[0]:
                break
            connection.send(bytes([byte]))
        assert connection.recv(12) == b"HTTP/1.1 %d" % status


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_reply_is_counted_and_then_dropped(qwen, monkeypatch, stream):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)
    with serving(qwen) as client, connect(client, whole(HUGE_REPLY | {"stream": stream})):
        eventually(lambda: qwen.host_memory.used > 16 * 250 * 20 * 8)  # an id and a float each
        eventually(lambda: refusals(client, "unread_reply"), 120)
        eventually(lambda: qwen.host_memory.used == 0)


@pytest.mark.slow
def test_what_is_open_after_the_drain_timeout_ends_with_the_reason(start, tiny):
    site = Site(port=0, page=False, drain_seconds=0.2)
    with (
        closing(Host(start(tiny("qwen2_vl")))) as host,
        site.bind() as listener,
        web_server(host, site, listener) as server,
        on_a_thread(server, listener) as url,
        client_of(url) as client,
        client.stream("POST", CHAT, json={"prompt": "Go on.", "ignore_eos": True, "stream": True, "n": 16}) as response,
    ):
        server.handle_exit(signal.SIGTERM, None)
        *_, last, done = filter(None, response.iter_lines())
    assert (json.loads(last.removeprefix("data: "))["error"]["message"], done) == (
        "The engine is closed.",
        "data: [DONE]",
    )


@pytest.mark.slow
def test_a_reload_waits_neither_for_an_upload_nor_for_a_reader(start, tiny):
    with closing(Host(start(tiny("qwen2_vl")))) as host, hosting(host, page=False) as client:
        asked = whole(QUESTION)
        with connect(client, asked[:-5]) as uploading, connect(client, whole(HUGE_REPLY | {"stream": True})) as unread:
            eventually(lambda: metric(client, 'vergence_requests{state="running"}'))
            assert metric(client, 'vergence_requests{state="receiving"}') == 1
            reload = host.reload(deterministic=True)
            assert reload.ended.wait(50) and not reload.failure
            uploading.sendall(asked[-5:])
            assert response_on(uploading).startswith("HTTP/1.1 200")
            assert response_on(unread).count('"finish_reason":"length"') == 16
        assert metric(client, 'vergence_replies_total{reason="length"}') == 17
