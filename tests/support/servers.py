"""Servers on loopback: on a thread over an engine that the test can look into, or as the command that users type."""

import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx

from support.requests import ROOT, eventually
from vergence_demo.site import Site


@contextmanager
def serving(engine, **site):
    """The API alone. Yields a client of it."""
    from vergence_demo.host import Host

    with hosting(Host(engine._core), page=False, **site) as client:
        yield client


@contextmanager
def hosting(host, **site):
    """With the page. Gradio keeps its folder in the environment, so a process serves one page at a time."""
    from vergence_demo.server import web_server

    site = Site(port=0, **site)
    with site.bind() as listener, web_server(host, site, listener) as server:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client_of(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def client_of(url):
    return httpx.Client(base_url=url, timeout=120, trust_env=False, limits=httpx.Limits(max_connections=None))


class Command:
    """A process whose output is collected, and which is ended when the block is left."""

    def __init__(self, *arguments, env=None, cwd=ROOT):
        self.process = subprocess.Popen(
            list(map(str, arguments)),
            cwd=cwd,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.output = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self.output += line

    def url(self):
        eventually(lambda: "Ready:" in self.output or self.process.poll() is not None, seconds=400)
        assert "Ready:" in self.output, self.output
        return re.search(r"the API at (\S+)/v1", self.output)[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._reader.join(5)
            print(self.output)


def app(*flags, **options):
    port = () if "--port" in flags else ("--port", 0)
    return Command(sys.executable, "app.py", *port, *flags, **options)


def metric(client, name):
    return float(re.search(rf"^{re.escape(name)} (\S+)$", client.get("/metrics").text, re.MULTILINE)[1])
