"""The server under trial, and what is measured on it. It needs Linux."""

import http.client
import json
import re
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from support.requests import ask, data_url, eventually, noise
from support.servers import Command

CHAT = "/v1/chat/completions"
PATIENCE = 300


@dataclass
class Measures:
    """Memory is in bytes over what the idle server held at first."""

    peak: int = 0
    left: int = 0
    health_seconds: list[float] = field(default_factory=list)
    small_seconds: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def body_of(*parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields
    return json.dumps(request, ensure_ascii=False).encode()


def part(kind, source, **fields):
    url = data_url(source, "application/octet-stream") if isinstance(source, bytes) else str(source)
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url, **fields}}


class Target:
    def __init__(self, url, pid, folder):
        self.url, self.folder, self.process = url, folder, psutil.Process(pid)
        self._address = urlsplit(url).hostname, urlsplit(url).port
        self._small_requests = 0
        assert self.ask_something_small() == (200, "")
        self.idle = self.process.memory_info().rss

    def send(self, body=None, path=CHAT):
        """The status, and the error's message or else the text of a GET."""
        connection = http.client.HTTPConnection(*self._address, timeout=PATIENCE)
        try:
            connection.request("GET" if body is None else "POST", path, body)
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        if response.status != 200:
            return response.status, json.loads(text)["error"]["message"]
        return 200, text if body is None else ""

    def send_together(self, bodies, path=CHAT):
        with ThreadPoolExecutor(len(bodies)) as clients:
            return list(clients.map(self.send, bodies, [path] * len(bodies)))

    def connect(self, first_bytes=b""):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # or the system reads in the client's stead
        connection.settimeout(PATIENCE)
        connection.connect(self._address)
        connection.sendall(first_bytes)
        return connection

    def begin(self, body, declared=None):
        """Sends a request, and reads nothing."""
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {declared or len(body)}\r\n\r\n"
        connection = self.connect(head.encode())
        connection.sendall(body)
        return connection

    def metric(self, pattern):
        """The sum of those whose name and labels start so."""
        lines = re.findall(rf"^vergence_{re.escape(pattern)}\S* (\S+)$", self.send(path="/metrics")[1], re.MULTILINE)
        return sum(map(float, lines))

    def ask_something_small(self):
        self._small_requests += 1
        picture = data_url(noise(112, 112, self._small_requests))
        return self.send(json.dumps({"messages": ask(picture, "What?"), "max_tokens": 2}).encode())

    def growth(self):
        return self.process.memory_info().rss - self.idle

    def wait_until_idle(self):
        eventually(lambda: not self.metric("requests{") + self.metric('host_memory_bytes{state="used"'), PATIENCE)

    @contextmanager
    def watched(self):
        """Meanwhile other clients keep asking for /health, and about a small picture."""
        measures, done = Measures(), threading.Event()

        def keep_asking(question, seconds, pause):
            while True:
                began = time.perf_counter()
                try:
                    status, message = question()
                except OSError as error:
                    status, message = None, repr(error)
                seconds.append(time.perf_counter() - began)
                measures.failures += [f"A bystander got {status}: {message}"] * (status != 200)
                if done.wait(pause):
                    return

        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")  # the peak starts again from here
        with ThreadPoolExecutor() as bystanders:
            bystanders.submit(keep_asking, lambda: self.send(path="/health"), measures.health_seconds, 0.1)
            bystanders.submit(keep_asking, self.ask_something_small, measures.small_seconds, 0.5)
            try:
                yield measures
            finally:
                done.set()
        self.wait_until_idle()
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        measures.peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) - self.idle
        measures.left = self.growth()


@contextmanager
def started(model, folder, *flags):
    """With 1,024 open files at most, as many systems have it. Clients may name files in `folder`."""
    limited = ("sh", "-c", 'ulimit -n 1024; exec "$@"', "sh", sys.executable, "app.py")
    usual = ("--port", 0, "--no-page", "--device", "cpu", "--allow-media-folder", folder)
    with Command(*limited, model, *usual, *flags, echo=False) as server:
        yield Target(server.url(), server.process.pid, folder)
    assert "Traceback" not in server.output, server.output[server.output.index("Traceback") :][:5000]
