"""A server in a process of its own: under a long mixed load, under input past every limit, stopped and killed."""

import json
import random
import resource
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.requests import ask, data_url, eventually, noise, png_declaring
from support.servers import app, client_of, documented_proxy, hosting, metric
from trials import cases
from trials.target import started
from vergence import limits
from vergence.limits import MIB
from vergence_demo.api.bodies import BODY_BYTES
from vergence_demo.host import Host

pytestmark = pytest.mark.slow

HOST_MEMORY = 512 * MIB
CHAT = "/v1/chat/completions"
MALFORMED = [
    *(b"", b"{", b"[]", b"\xff\xfe\x00", b'{"prompt": "\\ud83d"}', b'{"prompt": "a", "temperature": NaN}'),
    *(b'{"messages": [1]}', b'{"messages": [{"role": "user", "content": [null]}]}', b'{"prompt": "a", "\\udc00": 1}'),
    json.dumps({"messages": ask(data_url(noise(50, 50))[:2000])}).encode(),
]


@pytest.fixture(scope="module")
def target(tiny, tmp_path_factory):
    flags = ("--num-blocks", 150, "--max-batch-size", 24, "--host-memory", f"{HOST_MEMORY // MIB}MiB")
    with started(tiny("qwen2_vl"), tmp_path_factory.mktemp("media"), *flags) as target:
        yield target


@pytest.fixture(scope="module")
def server(target):
    with client_of(target.url) as client:
        yield client, target.process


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
        (lambda: '{"metadata":' + "[" * 130 + "]" * 130 + "}", 400, "nested"),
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


@pytest.mark.parametrize("name", [name for name in cases.TRIALS if name not in cases.NEED_AUDIO])
def test_a_small_trial_stays_within_the_host_memory(target, name):
    measures, _ = cases.run(name, target, full_size=False)
    assert not measures.failures
    assert measures.peak < HOST_MEMORY and measures.left < HOST_MEMORY / 2


def stream_on(client, **fields):
    return client.stream("POST", CHAT, json={"prompt": "Go on.", "ignore_eos": True, "stream": True, **fields})


def test_sigterm_lets_replies_finish_and_a_second_one_does_not(tiny):
    flags = ("--no-page", "--drain-timeout", 600, "--log-level", "warning", "--api-key", "a", "--api-key", "b")
    with app(tiny("qwen2_vl"), *flags) as server, client_of(server.url()) as client, ThreadPoolExecutor() as threads:
        client.headers["authorization"] = "Bearer a"
        endless = threads.submit(client.post, CHAT, json={"prompt": "Go on.", "ignore_eos": True, "n": 8})
        eventually(lambda: metric(client, 'vergence_requests{state="running"}') == 8)
        with stream_on(client, max_tokens=300, return_token_ids=True) as response:
            server.process.terminate()
            eventually(lambda: client.get("/health").status_code == 503)
            assert (
                client.post(CHAT, json={"prompt": "Too late"}).json()["error"]["message"] == "The server is stopping."
            )
            assert b'"finish_reason":"length"' in response.read()
        server.process.terminate()
        assert (endless.result().status_code, endless.result().json()["error"]["message"]) == (
            503,
            "The engine is closed.",
        )
        assert server.process.wait(30) == 0
    assert "Traceback" not in server.output and "status=" not in server.output


def test_behind_nginx_a_killed_replica_loses_only_its_open_streams(server, qwen, tmp_path):
    """This ends the module's server, so it comes last."""
    (doomed, process), outcomes, done = server, Counter(), threading.Event()

    def keep_asking(stream):
        while not done.is_set():
            try:
                response = proxy.post(
                    CHAT, json={"prompt": "Hi", "max_tokens": 20, "ignore_eos": True, "stream": stream}
                )
                outcomes[response.status_code, '"finish_reason":"length"' in response.text] += 1
            except httpx.RemoteProtocolError:
                outcomes["cut off", stream] += 1

    def replies_of(replica):
        return metric(replica, 'vergence_responses_total{status="200"}')

    with (
        hosting(Host(qwen)) as survivor,
        documented_proxy(tmp_path, [replica.base_url.port for replica in (doomed, survivor)]) as proxy,
        ThreadPoolExecutor(8) as clients,
    ):
        with stream_on(proxy, return_token_ids=True) as response:
            next(lines := response.iter_lines())  # it comes while the reply goes on
            assert sum(metric(one, 'vergence_requests{state="running"}') for one in (doomed, survivor)) == 1
            assert "x-request-id" in response.headers and lines
        earlier, asking = replies_of(doomed), [clients.submit(keep_asking, index % 2 == 0) for index in range(8)]
        try:
            eventually(
                lambda: replies_of(doomed) > earlier + 10 and metric(doomed, 'vergence_requests{state="running"}')
            )
            process.kill()
            answered = outcomes[200, True]
            eventually(lambda: outcomes[200, True] > answered + 30)
        finally:
            done.set()
        assert [one.result() for one in asking] == [None] * 8
        assert set(outcomes) <= {(200, True), ("cut off", True)} and outcomes["cut off", True] <= 4
        assert [proxy.get(path).status_code for path in ("/health", "/metrics")] == [200, 404]
        assert "Vergence" in proxy.get("/").text
        assert proxy.get("/config").json()["root"] == str(proxy.base_url).rstrip("/")
