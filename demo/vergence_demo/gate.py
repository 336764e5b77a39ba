"""Stands before every route. It checks credentials, and only then picks the API or the page.

Since it stands in front of Gradio, it guards every route that Gradio has or will add.
"""

import base64
import ipaddress
import secrets
from contextlib import suppress
from html import escape
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse, RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from .api.errors import ErrorResponse
from .request_log import entry_of
from .site import Site

_MODEL_PATHS, _MONITORING_PATHS = ("/v1", "/chat", "/tokenize", "/detokenize"), ("/metrics", "/health")
_DOCS_PATHS = ("/docs", "/openapi.json")
_PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")
OPERATOR = "vergence.operator"  # the key under which a request's scope says whether it is the operator's
OPERATOR_LOGIN = "/operator"
_NOT_LOGGED_IN = (
    '<!doctype html><meta name=viewport content="width=device-width"><meta name=color-scheme content="light dark">'
    '<title>Vergence</title><body style="font-family:system-ui;margin:3rem"><h1>Not logged in</h1>'
    '<p>Log in with {login}.</p><p><a href="">Try again</a> · <a href="{prefix}/">Back to the page</a></p>'
)


class Gate:
    def __init__(self, site: Site, api: ASGIApp, page: ASGIApp | None) -> None:
        self._site, self._api, self._page = site, api, page or api
        # Outside the checks: a browser's preflight has no key, and a page should be able to read why it was refused.
        self._across_origins = CORSMiddleware(
            self._guard, site.origins, ("GET", "POST"), ("*",), expose_headers=("x-request-id", "retry-after")
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._page(scope, receive, send)
        if (prefix := self._site.prefix) and _is_under(
            scope["path"], prefix
        ):  # proxies differ on whether they strip it
            path, raw_path = scope["path"].removeprefix(prefix), scope["raw_path"].removeprefix(prefix.encode())
            scope = {**scope, "path": path or "/", "raw_path": raw_path or b"/"}
        entry_of(scope).is_api = _is_under(scope["path"], *_MODEL_PATHS)
        is_shared = self._site.origins and _is_under(scope["path"], *_MODEL_PATHS, *_MONITORING_PATHS)
        await (self._across_origins if is_shared else self._guard)(scope, receive, send)

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        site, path, headers = self._site, scope["path"], Headers(scope=scope)
        is_api = _is_under(path, *_MODEL_PATHS, *_MONITORING_PATHS)
        offered, password = _credentials(headers.get("authorization", ""))
        label = next((label for label, key in site.api_keys.items() if _matches(password, key)), None)
        entry_of(scope).key = label or ("login" if _matches(offered, site.auth) else "-")
        scope = {**scope, OPERATOR: self._is_operator(scope, headers, offered)}
        is_allowed_origin = is_api and {"*", headers.get("origin")} & set(site.origins)

        target: ASGIApp = self._api if is_api or path in _DOCS_PATHS else self._page
        if target is not self._api and site.prefix and path.startswith(f"{site.prefix}/"):
            target = ErrorResponse(404, "Not found.")  # Gradio would strip it again, behind the file guard's back
        elif scope["method"] not in ("GET", "HEAD") and _from_another_site(headers) and not is_allowed_origin:
            remedy = " The operator can allow it with --allow-origin." if is_api else ""
            target = ErrorResponse(403, f"Another site's page may not send requests here.{remedy}")
        elif path != "/health" and not self._admits(offered, label is not None, is_api, path in _DOCS_PATHS):
            target = self._challenge(is_api)
        elif path == OPERATOR_LOGIN and site.operator:
            target = (
                RedirectResponse(f"{site.prefix}/") if scope[OPERATOR] else self._ask_for("the server's --operator")
            )
        await target(scope, receive, send)

    def _is_operator(self, scope: Scope, headers: Headers, offered: bytes) -> bool:
        """The named login, if there is one. Otherwise a browser on this machine, with no sign of a proxy between."""
        site = self._site
        if site.operator:
            return _matches(offered, site.operator)
        # nginx adds no header by default, but speaks HTTP/1.0.
        proxied = site.prefix or scope["http_version"] == "1.0" or any(n.startswith(_PROXY_HEADERS) for n in headers)
        # The Host header counts too, since another site's name can be made to resolve to this machine.
        places = (site.host, (scope.get("client") or [""])[0], headers.get("host", ""))
        return not proxied and all(map(_is_loopback, places))

    def _admits(self, offered: bytes, has_key: bool, is_api: bool, is_docs: bool) -> bool:
        """Where only one secret is set, it guards both ways in."""
        keys, login = self._site.api_keys, self._site.auth
        if not (keys or login):
            return True
        has_login = _matches(offered, login) or (not is_api and _matches(offered, self._site.operator))
        if is_docs or not (keys and login):
            return has_key or has_login
        return has_key if is_api else has_login

    def _challenge(self, is_api: bool) -> ASGIApp:
        if not is_api:
            return self._ask_for(
                "the server's --auth" if self._site.auth else "any user name, and the API key as the password"
            )
        wanted = "the server's --api-key" if self._site.api_keys else "the server's --auth USER:PASSWORD"
        response = ErrorResponse(401, f"Send {wanted} as `Authorization: Bearer ...`.", code="invalid_api_key")
        response.headers["www-authenticate"] = "Bearer"
        return response

    def _ask_for(self, login: str) -> ASGIApp:
        """There is one realm, so that a browser sends the operator's login in place of the one that it had."""
        page = _NOT_LOGGED_IN.format(login=escape(login), prefix=self._site.prefix)
        return HTMLResponse(page, 401, {"www-authenticate": 'Basic realm="Vergence", charset="UTF-8"'})


def _is_under(path: str, *folders: str) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def _credentials(authorization: str) -> tuple[bytes, bytes]:
    """All that is offered, and the part of it that is the password."""
    scheme, _, value = authorization.partition(" ")
    offered = password = value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    if scheme.lower() == "basic":
        with suppress(ValueError):
            offered = base64.b64decode(value)
            password = offered.partition(b":")[2]
    return offered, password


def _matches(offered: bytes, secret: str | None) -> bool:
    return secret is not None and secrets.compare_digest(offered, secret.encode())


def _is_loopback(place: str) -> bool:
    """`place` is a name or an address, with or without a port."""
    with suppress(ValueError):
        name = place if place == "::1" else urlsplit(f"//{place}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    return False


def _from_another_site(headers: Headers) -> bool:
    if relation := headers.get("sec-fetch-site"):
        return relation in ("cross-site", "same-site")
    # Over plain HTTP to anything but localhost, browsers send only the origin.
    ours = (headers.get("host"), headers.get("x-forwarded-host"))
    return "origin" in headers and headers["origin"].partition("://")[2] not in ours
