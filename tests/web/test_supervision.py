"""The app as users start it, with ranks that die, stall, or live on another node."""

import json
import signal
import socket
import sys
from contextlib import ExitStack

import pytest

from support.processes import alive, ranks_of
from support.requests import ask, data_url, eventually, noise
from support.servers import Command, app, client_of

pytestmark = pytest.mark.slow

QUESTION = {"messages": ask(data_url(noise(90, 70)), "What?"), "max_tokens": 12, "return_token_ids": True}
FLAGS = ("--tp", 2, "--dtype", "fp32", "--no-page", "--rank-timeout", 6, "--gpu-memory", "4GiB")


def answer(client):
    return client.post("/v1/chat/completions", json=QUESTION).raise_for_status().json()["choices"][0]["token_ids"]


def assert_survives(client, victim, blow, expected):
    endless = {"prompt": "Go on.", "stream": True, "ignore_eos": True, "return_token_ids": True}
    with client.stream("POST", "/v1/chat/completions", json=endless) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        victim.send_signal(blow)
        *_, last, done = lines
    assert done == "data: [DONE]"
    assert json.loads(last.removeprefix("data: "))["error"]["message"].startswith("Rank 1 ")
    health = client.get("/health")
    assert (health.status_code, health.json()["error"]["message"][:7]) == (503, "Rank 1 ")
    assert answer(client) == expected
    assert client.get("/health").status_code == 200
    assert not alive(victim.pid)


@pytest.fixture(scope="module")
def one_rank_answer(qwen):
    return qwen.chat(QUESTION["messages"], max_tokens=12).token_ids


def test_ranks_are_killed_and_stalled_and_then_the_app_is_killed(tiny, one_rank_answer):
    with app("--model", tiny("qwen2_vl"), *FLAGS) as server, client_of(server.url()) as client:
        assert answer(client) == one_rank_answer
        for blow in (signal.SIGKILL, signal.SIGSTOP):
            assert_survives(client, ranks_of(server.process.pid)[1], blow, one_rank_answer)

        ranks_of(server.process.pid)[0].kill()  # while nothing is asked
        eventually(lambda: client.get("/health").status_code == 503)
        assert answer(client) == one_rank_answer

        ranks = ranks_of(server.process.pid)
        assert len(ranks) == 2
        server.process.kill()
        eventually(lambda: not any(alive(rank.pid) for rank in ranks), seconds=10)


def test_two_torchrun_nodes_give_the_one_node_answer(tiny, one_rank_answer):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node", 1)
    meeting = ("--master-addr", "127.0.0.1", "--master-port", port)
    command = ("app.py", "--model", tiny("qwen2_vl"), "--port", 0, *FLAGS)
    with ExitStack() as nodes:
        first, second = (nodes.enter_context(Command(*torchrun, *meeting, "--node-rank", n, *command)) for n in (0, 1))
        client = nodes.enter_context(client_of(first.url()))
        assert answer(client) == one_rank_answer
        assert_survives(client, ranks_of(second.process.pid)[0], signal.SIGSTOP, one_rank_answer)

        ranks = [rank for node in (first, second) for rank in ranks_of(node.process.pid)]
        assert len(ranks) == 2
        ranks[0].parent().kill()
        eventually(lambda: not any(alive(rank.pid) for rank in ranks), seconds=10)
        assert "Ready" not in second.output
