"""Servers on loopback: on a thread over an engine that the test can look into, or as the command that users type."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import httpx
import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from support.requests import ROOT, eventually
from vergence_demo.site import Site


@contextmanager
def serving(engine, **site):
    """The API alone. Yields a client of it."""
    from vergence_demo.host import Host

    with hosting(Host(engine), page=False, **site) as client:
        yield client


@contextmanager
def hosting(host, api_key=None, **site):
    """With the page. Gradio keeps its folder in the environment, so a process serves one page at a time."""
    from vergence_demo.server import web_server

    site = Site(**{"port": 0, "api_keys": {"key-1": api_key} if api_key else {}} | site)
    with (
        site.bind() as listener,
        web_server(host, site, listener) as server,
        on_a_thread(server, listener) as url,
        client_of(url) as client,
    ):
        yield client


@contextmanager
def showing(model, flags=None, **site):
    """The page, over an engine that it may replace. Yields the host and a client."""
    from vergence import Engine, Options
    from vergence_demo.host import Host

    options = Options.parse(**{"model": model, "dtype": "float32", "gpu_memory": "4GiB"} | (flags or {}))
    with closing(Host(Engine.from_options(options))) as host, hosting(host, **site) as client:
        yield host, client


@contextmanager
def proxying(upstream, prefix):
    """A reverse proxy that serves `upstream` under `prefix` alone, and strips it. Yields its address and its misses."""
    missed = []

    async def relay(scope, receive, send):
        request = Request(scope, receive)
        if not scope["path"].startswith(f"{prefix}/"):
            missed.append(scope["path"])
            return await Response(status_code=404)(scope, receive, send)
        target = upstream.copy_with(raw_path=scope["raw_path"][len(prefix) :] + b"?" + scope["query_string"])
        headers = {**request.headers, "host": upstream.netloc, "x-forwarded-host": request.headers["host"]}
        async with (
            httpx.AsyncClient(timeout=None, trust_env=False, verify=False) as client,  # no certificates to load
            client.stream(request.method, target, headers=headers, content=await request.body()) as answer,
        ):
            await StreamingResponse(answer.aiter_raw(), answer.status_code, answer.headers)(scope, receive, send)

    config = uvicorn.Config(relay, log_level="critical", lifespan="off", ws="none", timeout_graceful_shutdown=1)
    with socket.create_server(("127.0.0.1", 0)) as listener, on_a_thread(uvicorn.Server(config), listener) as url:
        yield f"{url}{prefix}/", missed


@contextmanager
def documented_proxy(folder, ports):
    """nginx with the manual's configuration, but for its ports and its certificate's place. Yields a client."""
    if not (shutil.which("nginx") and shutil.which("openssl")):
        pytest.skip("there is no nginx, or no openssl, on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    site = re.search(r"```nginx\n(.*?)```", (ROOT / "docs" / "deployment.md").read_text(), re.DOTALL)[1]
    places = {":7860": f":{ports[0]}", ":7861": f":{ports[1]}", "443": address, "/etc/vergence": str(folder)}
    site = re.sub("|".join(places), lambda found: places[found[0]], site)
    own = "".join(f"{use}_temp_path {folder}/{use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    alone = f"daemon off; master_process off; pid {folder}/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{alone} http {{ access_log off; {own} {site} }}")
    keys = ("-newkey", "rsa:2048", "-nodes", "-keyout", "private.pem", "-out", "certificate.pem")
    subprocess.run(["openssl", "req", "-x509", "-subj", "/CN=test", *keys], cwd=folder, check=True, capture_output=True)
    with (
        Command("nginx", "-e", "stderr", "-c", folder / "nginx.conf"),
        httpx.Client(base_url=f"https://{address}", verify=False, timeout=120, trust_env=False) as client,
    ):
        eventually((folder / "pid").exists)
        yield client


@contextmanager
def on_a_thread(server, listener):
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


def client_of(url):
    return httpx.Client(base_url=url, timeout=120, trust_env=False, limits=httpx.Limits(max_connections=None))


def openai_client(client):
    import openai

    return openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="unused", max_retries=0)


def tool_template(tmp_path_factory):
    from support.tools import TOOL_TEMPLATE

    (file := tmp_path_factory.mktemp("template") / "tools.jinja").write_text(TOOL_TEMPLATE)
    return file


def script(monkeypatch, engine, text):
    """Every later reply is `text`, and then ends. Returns a list that will hold their prompts, as text."""
    from vergence import Engine, Probe

    forced, prompts = [*engine.tokenize(text, add_special_tokens=False), min(engine.tokenizer.stop_ids)], []

    def submit(prompt, sampling, **more):
        prompts.append(engine.detokenize(prompt.token_ids))
        return Engine.submit(engine, prompt, sampling, Probe(forced), **more)

    monkeypatch.setattr(engine, "submit", submit)
    return prompts


class Command:
    """A process whose output is collected, and which is ended when the block is left."""

    def __init__(self, *arguments, env=None, cwd=ROOT, echo=True):
        self.process = subprocess.Popen(
            list(map(str, arguments)),
            cwd=cwd,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.output, self._echo = "", echo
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
            if self._echo:
                print(self.output)


def app(*flags, **options):
    port = () if "--port" in flags else ("--port", 0)
    return Command(sys.executable, "app.py", *port, *flags, **options)


def metric(client, name):
    return float(re.search(rf"^{re.escape(name)} (\S+)$", client.get("/metrics").text, re.MULTILINE)[1])
