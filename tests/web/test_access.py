"""Neither the API nor the page, with any of Gradio's routes, is an open way past the other's secret."""

import base64
import re

import gradio as gr
import openai
import pytest
from starlette.responses import JSONResponse
from starlette.testclient import TestClient

from support.servers import hosting, serving
from vergence_demo.gate import OPERATOR, Gate
from vergence_demo.host import Host
from vergence_demo.site import Site

KEY, LOGIN = "sk-right", "ada:open sesame"
QUESTION = {"prompt": "Hello", "max_tokens": 1}


def basic(login):
    return {"authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def every_route(client):
    described = (
        client.get("/openapi.json").json(),
        gr.routes.App.create_app(gr.Blocks(analytics_enabled=False)).openapi(),
    )
    routes = [(method, path) for one in described for path, item in one["paths"].items() for method in item]
    return [(method, re.sub(r"\{\w+\}", "x", path)) for method, path in routes] + [
        ("get", "/docs"),
        ("get", "//v1/models"),
    ]


@pytest.mark.slow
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
def test_every_route_refuses_a_missing_or_wrong_secret(qwen, client, secrets, for_api, for_page):
    wrong = [
        {},
        bearer("sk-wrong"),
        {"authorization": "Bearer"},
        basic("ada:wrong"),
        basic("eve:open sesame"),
        {"authorization": "Basic !"},
    ]
    routes = every_route(client)
    assert len(routes) > 60
    with hosting(Host(qwen), **secrets) as client:
        for method, path in routes:
            for headers in wrong:
                status = client.request(method, str(client.base_url).rstrip("/") + path, headers=headers).status_code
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


def test_each_of_several_keys_works(qwen):
    with serving(qwen, api_keys={"a": "sk-a", "b": "sk-b"}) as client:
        assert [client.get("/v1/models", headers=bearer(key)).status_code for key in ("sk-a", "sk-b", "a")] == [
            200,
            200,
            401,
        ]


def test_an_allowed_origin_may_call_the_api_and_no_other_may(qwen):
    friend, stranger = ({"origin": f"https://{name}.test", "sec-fetch-site": "cross-site"} for name in ("app", "other"))
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    with serving(qwen, api_key=KEY, origins=(friend["origin"],)) as client:
        for response, status in (
            (client.options("/v1/completions", headers=friend | preflight), 200),
            (client.post("/v1/completions", json=QUESTION, headers=friend | bearer(KEY)), 200),
            (client.post("/v1/completions", json=QUESTION, headers=friend), 401),
        ):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, friend["origin"])
        assert "x-request-id" in response.headers["access-control-expose-headers"]
        for response in (
            client.options("/v1/completions", headers=stranger | preflight),
            client.post("/v1/completions", json=QUESTION, headers=stranger | bearer(KEY)),
            client.post("/gradio_api/queue/join", headers=friend | bearer(KEY)),
        ):
            assert response.status_code in (400, 403) and "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("127.0.0.1", None, False), ("0.0.0.0", None, True), ("0.0.0.0", KEY, False)]
)
def test_an_unguarded_public_address_calls_for_a_warning(host, key, warns):
    site = Site(host, 0, api_keys={"a": key} if key else {})
    with site.bind() as never_listening:
        assert site.is_open_to_strangers(never_listening) == warns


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
