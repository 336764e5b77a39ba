"""A server in a process of its own, under a long mixed load and under input past every limit."""

import json
import random
import resource
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.requests import ask, data_url, eventually, noise, png_declaring
from support.servers import app, client_of, metric
from vergence import limits
from vergence.limits import MIB
from vergence_demo.api.intake import BODY_BYTES

CHAT = "/v1/chat/completions"
MALFORMED = [
    *(b"", b"{", b"[]", b"\xff\xfe\x00", b'{"prompt": "\\ud83d"}', b'{"prompt": "a", "temperature": NaN}'),
    *(b'{"messages": [1]}', b'{"messages": [{"role": "user", "content": [null]}]}', b'{"prompt": "a", "\\udc00": 1}'),
    json.dumps({"messages": ask(data_url(noise(50, 50))[:2000])}).encode(),
]


@pytest.fixture(scope="module")
def server(tiny):
    flags = ("--no-page", "--device", "cpu", "--num-blocks", 150, "--max-batch-size", 24)
    with app("--model", tiny("qwen2_vl"), *flags) as server, client_of(server.url()) as client:
        yield client, psutil.Process(server.process.pid)
    assert "Traceback" not in server.output


def send_and_leave(client, body, sent):
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        connection.sendall(head + body[:sent])
        if sent is None and b'"stream": true' in body:
            connection.recv(1)


def one_request(client, index):
    chance = random.Random(index)
    if index % 10 == 0:
        return "malformed", client.post(CHAT, content=chance.choice(MALFORMED)).status_code
    pictures = [data_url(noise(*chance.choices(range(20, 160), k=2), index)) for _ in range(chance.randrange(3))]
    body = {"messages": ask(*pictures, "word " * chance.randrange(1, 20)), "stream": chance.random() < 0.5}
    body |= chance.choice([{}, {"temperature": 1, "top_p": 0.9}, {"n": 2, "logprobs": True}, {"stop": ["a", "bc"]}])
    if index % 10 == 1:
        send_and_leave(client, json.dumps(body | {"ignore_eos": True}).encode(), chance.choice([None, None, 20]))
        return "cut off", None
    response = client.post(CHAT, json=body | {"max_tokens": chance.randrange(1, 16)})
    assert '"finish_reason":"' in response.text
    return "good", response.status_code


def test_a_soak_of_two_thousand_requests(server):
    (client, process), outcomes, resident = server, Counter(), []
    with ThreadPoolExecutor(32) as clients:
        for half in (range(1000), range(1000, 2000)):
            outcomes.update(clients.map(lambda index: one_request(client, index), half))
            eventually(lambda: metric(client, 'vergence_kv_blocks{state="used"}') == 0)
            resident.append(process.memory_info().rss)
    assert outcomes == {("good", 200): 1600, ("malformed", 400): 200, ("cut off", None): 200}
    assert sum(metric(client, f'vergence_kv_blocks{{state="{state}"}}') for state in ("free", "cached")) == 150
    assert metric(client, "vergence_failed_requests_total") == 0
    print(f"resident memory grew by {resident[1] / resident[0] - 1:.1%} over the second half")
    assert resident[1] < 1.05 * resident[0]


def messages(*parts):
    return json.dumps({"messages": ask(*parts)})


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (lambda: messages("data:;base64," + "AAAA" * (limits.IMAGE_BYTES // 3 + 1)), 413, "limit of 128 MiB"),
        (lambda: messages("data:;base64," + "A " * 10**7), 400, "not an image"),
        (lambda: messages("data:;base64," + "%41" * 10**7), 400, "base64 is damaged"),
        (lambda: messages(data_url(png_declaring(40_000, 40_000))), 400, "megapixels"),
        (lambda: messages(*[data_url(png_declaring(15_000, 15_000))] * 100), 400, "image tokens"),
        (lambda: messages(*[data_url(noise(2, 2))] * (limits.IMAGES + 1)), 400, "129 images"),
        (lambda: messages(*["a"] * (limits.PARTS + 1)), 400, "content parts"),
        (lambda: json.dumps({"messages": ask("a") * (limits.MESSAGES + 1)}), 400, "4097 messages"),
        (lambda: messages("word " * 10**7), 400, "characters"),
        (lambda: '{"metadata":' + "[" * 40 + "]" * 40 + "}", 400, "nested"),
        (lambda: "[" * 100_000, 400, "nested"),
        (lambda: '{"stop":[' + "0," * 5 * 10**7 + "0]}", 413, "JSON values"),
        (lambda: json.dumps({"prompt": "a", "n": 10**6}), 400, "n: "),
        (lambda: json.dumps({"prompt": "a", "stop": ["a"] * 10**5}), 400, "stop"),
        (lambda: b" " * (BODY_BYTES + 1), 413, "128 MiB"),
        (lambda: (b" " * MIB for _ in range(BODY_BYTES // MIB + 1)), 413, "128 MiB"),
    ],
)
def test_input_past_a_limit_is_refused_under_a_memory_cap(server, body, status, cause):
    client, process = server
    assert client.post(CHAT, json={"messages": ask(data_url(noise(9, 9))), "max_tokens": 1}).status_code == 200
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 768 * MIB, resource.RLIM_INFINITY))
    response = client.post(CHAT, content=body())
    process.rlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    print(f"{cause}: refused in {response.elapsed.total_seconds():.2f} s")
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_stopping_the_server_ends_open_requests_with_the_reason(tiny):
    with app("--model", tiny("qwen2_vl"), "--no-page") as server, client_of(server.url()) as client:
        with ThreadPoolExecutor() as threads:
            asking = threads.submit(client.post, CHAT, json={"prompt": "Go on.", "ignore_eos": True, "n": 8})
            eventually(lambda: metric(client, 'vergence_requests{state="running"}'))
            server.process.terminate()
        assert (asking.result().status_code, asking.result().json()["error"]["message"]) == (
            503,
            "The engine is closed.",
        )
        assert server.process.wait(30) == 0
    assert "Traceback" not in server.output
