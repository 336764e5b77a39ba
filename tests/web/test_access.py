"""Neither the API nor the page, with any of Gradio's routes, is an open way past the other's secret."""

import base64
import os
import re
from contextlib import contextmanager
from pathlib import Path

import gradio as gr
import openai
import pytest
from starlette.responses import JSONResponse
from starlette.testclient import TestClient

from support.requests import eventually, noise, saved
from support.servers import serving
from vergence_demo.api.routes import build_api
from vergence_demo.gate import OPERATOR, Gate
from vergence_demo.host import Host
from vergence_demo.page.app import page_app
from vergence_demo.site import Site

KEY, LOGIN = "sk-right", "ada:open sesame"
QUESTION = {"prompt": "Hello", "max_tokens": 1}


def basic(login):
    return {"authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@contextmanager
def whole_site(engine, **options):
    site = Site(**options)
    with (
        page_app(Host(engine), site) as page,
        TestClient(Gate(site, build_api(engine, site), page)) as client,
    ):
        yield client


def every_route(engine):
    apps = (build_api(engine, Site()), gr.routes.App.create_app(gr.Blocks(analytics_enabled=False)))
    routes = [(method, path) for app in apps for path, item in app.openapi()["paths"].items() for method in item]
    return [(method, re.sub(r"\{\w+\}", "x", path)) for method, path in routes] + [
        ("get", "/docs"),
        ("get", "//v1/models"),
    ]


@pytest.mark.filterwarnings("ignore:Duplicate Operation ID")
@pytest.mark.parametrize(
    ("secrets", "for_api", "for_page"),
    [
        ({"api_key": KEY}, bearer(KEY), basic(f"anyone:{KEY}")),
        ({"auth": LOGIN}, bearer(LOGIN), basic(LOGIN)),
        ({"api_key": KEY, "auth": LOGIN}, bearer(KEY), basic(LOGIN)),
    ],
    ids=["key", "login", "both"],
)
def test_every_route_refuses_a_missing_or_wrong_secret(qwen, secrets, for_api, for_page):
    wrong = [
        {},
        bearer("sk-wrong"),
        bearer(""),
        basic("ada:wrong"),
        basic("eve:open sesame"),
        {"authorization": "Basic !"},
    ]
    routes = every_route(qwen)
    assert len(routes) > 60
    with whole_site(qwen, **secrets) as client:
        for method, path in routes:
            for headers in wrong:
                status = client.request(method, f"http://testserver{path}", headers=headers).status_code
                assert status == (200 if path == "/health" else 401), (method, path, headers)
        assert client.post("/v1/chat/completions", json=QUESTION, headers=for_api).status_code == 200
        assert client.get("/config", headers=for_page).status_code == 200
        if len(secrets) == 2:
            assert client.get("/v1/models", headers=for_page).status_code == 401
            assert client.get("/config", headers=for_api).status_code == 401


def test_the_official_client_raises_its_own_error(qwen):
    with serving(qwen, api_key=KEY) as client:
        assert openai.OpenAI(base_url=f"{client.base_url}/v1", api_key=KEY).models.list().data
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="sk-wrong").models.list()


def test_another_sites_page_cannot_post(client):
    assert client.post("/v1/completions", json=QUESTION, headers={"sec-fetch-site": "cross-site"}).status_code == 403
    for origin, status in (("http://other.test", 403), ("null", 403), (str(client.base_url).rstrip("/"), 200)):
        assert client.post("/v1/completions", json=QUESTION, headers={"origin": origin}).status_code == status


def test_a_doubled_root_path_is_no_way_round(qwen):
    with whole_site(qwen, root_path="/vg", api_key=KEY, auth=LOGIN) as client:
        client.headers.update(basic(LOGIN))
        (path,) = client.post("/vg/gradio_api/upload", files={"files": ("a.png", b"mine")}).json()
        client.cookies.clear()
        statuses = [client.get(f"{prefix}/gradio_api/file={path}").status_code for prefix in ("", "/vg", "/vg/vg")]
        assert statuses == [403, 403, 404]
        assert [client.get(f"{prefix}/v1/models").status_code for prefix in ("", "/vg", "/vg/vg")] == [401, 401, 404]


def test_only_ones_own_uploads_can_be_downloaded_or_used(qwen, tmp_path):
    (tmp_path / "private.png").write_bytes(saved(noise(9, 9)))
    with whole_site(qwen) as client:
        (path,) = client.post("/gradio_api/upload", files={"files": ("a.png", saved(noise(9, 9)))}).json()
        assert client.get(f"/gradio_api/file={path}").content == saved(noise(9, 9))
        client.cookies.clear()
        for named in (path, str(tmp_path / "private.png"), "http://testserver/a.png"):
            for route in (f"file={named}", f"file/{named}", f"proxy={named}"):
                assert client.get(f"/gradio_api/{route}", follow_redirects=False).status_code == 403
            message = {"text": "Hi", "files": [{"path": named, "meta": {"_type": "gradio.FileData"}}]}
            assert client.post("/gradio_api/queue/join", json={"data": [message], "fn_index": 2}).status_code == 403


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("127.0.0.1", None, False), ("0.0.0.0", None, True), ("0.0.0.0", KEY, False)]
)
def test_an_unguarded_public_address_calls_for_a_warning(host, key, warns):
    site = Site(host, 0, api_key=key)
    with site.bind() as never_listening:
        assert site.is_open_to_strangers(never_listening) == warns


def test_an_upload_is_deleted_when_its_time_is_up_or_the_server_stops(qwen, monkeypatch):
    monkeypatch.setattr("vergence_demo.page.files._SWEEP_SECONDS", 0.01)
    with whole_site(qwen) as client:
        files = [("files", (name, name.encode())) for name in ("old.png", "new.png")]
        old, new = map(Path, client.post("/gradio_api/upload", files=files).json())
        os.utime(old, (0, old.stat().st_mtime - 24 * 3600 - 1))
        os.utime(new, (0, new.stat().st_mtime - 23 * 3600))
        eventually(lambda: not old.exists())
        assert client.get(f"/gradio_api/file={new}").content == b"new.png"
    assert not new.exists()


@pytest.mark.parametrize(
    ("site", "peer", "headers", "operates"),
    [
        ({}, "127.0.0.1", {}, True),
        ({}, "::1", {"host": "[::1]:7860"}, True),
        ({}, "192.0.2.7", {}, False),
        ({}, "127.0.0.1", {"host": "rebound.test"}, False),
        ({}, "127.0.0.1", {"x-forwarded-for": "127.0.0.1"}, False),
        ({}, "127.0.0.1", {"via": "1.1 proxy"}, False),
        ({"root_path": "/vg"}, "127.0.0.1", {}, False),
        ({"host": "0.0.0.0"}, "127.0.0.1", {}, False),
        ({"operator": LOGIN}, "127.0.0.1", {}, False),
        ({"operator": LOGIN}, "127.0.0.1", basic("ada:wrong"), False),
        ({"operator": LOGIN, "host": "0.0.0.0"}, "192.0.2.7", basic(LOGIN) | {"via": "1.1 proxy"}, True),
    ],
)
def test_who_is_the_operator(site, peer, headers, operates):
    async def page(scope, receive, send):
        await JSONResponse(scope[OPERATOR])(scope, receive, send)

    in_process = TestClient(Gate(Site(**site), None, page), "http://localhost:7860", client=(peer, 1))
    assert in_process.get("/", headers=headers).json() is operates
