"""A stand-in for the Hugging Face hub on the loopback interface, with one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

NAME = "maker/model"
GATE = f"Access to model {NAME} is restricted. You must have access to it and be authenticated to access it."


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.refs, self.commits, self.requests = {}, {}, []
        self.gated = self.silent = False
        self.closing = threading.Event()

    def publish(self, ref, folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = self.refs[ref] = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.silent:
            hub.closing.wait()
            return None
        if NAME not in path:
            return self._send(404, **{"X-Error-Code": "RepoNotFound"})
        kind, ref, file = [*path.partition(NAME)[2].split("/", 3)[1:], "", "", ""][:3]
        commit = hub.refs.get(ref or "main", ref)
        if (files := hub.commits.get(commit)) is None:
            return self._send(404, **{"X-Error-Code": "RevisionNotFound"})
        if kind == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()
            ]
            return self._send(200, json.dumps(listing).encode())
        if kind != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return self._send(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        if hub.gated:
            return self._send(401, **{"X-Error-Code": "GatedRepo", "X-Error-Message": GATE})
        data = files[file]
        if span := self.headers.get("Range"):
            first, last = span.removeprefix("bytes=").split("-")
            return self._send(206, data[int(first) : int(last or len(data)) + 1])
        return self._send(200, data, ETag=_oid(data), **{"X-Repo-Commit": commit})

    def do_HEAD(self):
        self.do_GET()

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def local_hub(cache, monkeypatch):
    """Points the hub's client at a new `Hub`, with an empty cache."""
    with Hub() as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "DOWNLOAD_CHUNK_SIZE": 100_000,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
