"""The one door to the server. It checks credentials, and only then picks the API or the page.

Since it stands in front of Gradio, it guards every route that Gradio has or will add.
"""

import base64
import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from .api.errors import error_response
from .site import Site

_API_PATHS = ("/v1", "/chat", "/metrics", "/health")
_DOCS_PATHS = ("/docs", "/openapi.json")
_PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")
OPERATOR = "vergence.operator"  # the key under which a request's scope says whether it is the operator's
OPERATOR_LOGIN = "/operator"


class Gate:
    def __init__(self, site: Site, api: ASGIApp, page: ASGIApp | None) -> None:
        self._site, self._api, self._page = site, api, page or api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._page(scope, receive, send)
        path, prefix = scope["path"], self._site.prefix
        if prefix and f"{path}/".startswith(f"{prefix}/"):  # proxies differ on whether they strip it
            path = path.removeprefix(prefix) or "/"
            scope = {**scope, "path": path, "raw_path": scope["raw_path"].removeprefix(prefix.encode()) or b"/"}
        headers, is_api = Headers(scope=scope), any(f"{path}/".startswith(f"{start}/") for start in _API_PATHS)
        offered, password = _credentials(headers.get("authorization", ""))
        scope = {**scope, OPERATOR: self._is_operator(scope, headers, offered)}

        target: ASGIApp = self._api if is_api or path in _DOCS_PATHS else self._page
        if target is not self._api and prefix and path.startswith(f"{prefix}/"):
            target = error_response(404, "Not found.")  # Gradio would strip it again, behind the file guard's back
        elif scope["method"] not in ("GET", "HEAD") and _from_another_site(headers):
            target = error_response(403, "Another site's page may not send requests here.")
        elif path != "/health" and not self._admits(offered, password, is_api, path in _DOCS_PATHS):
            target = self._challenge(is_api)
        elif path == OPERATOR_LOGIN and self._site.operator:
            target = RedirectResponse(f"{prefix}/") if scope[OPERATOR] else _ask_for("the server's --operator")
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

    def _admits(self, offered: bytes, password: bytes, is_api: bool, is_docs: bool) -> bool:
        """Where only one secret is set, it guards both ways in."""
        key, login = self._site.api_key, self._site.auth
        if not (key or login):
            return True
        has_key = _matches(password, key)
        has_login = _matches(offered, login) or (not is_api and _matches(offered, self._site.operator))
        if is_docs or not (key and login):
            return has_key or has_login
        return has_key if is_api else has_login

    def _challenge(self, is_api: bool) -> ASGIApp:
        if not is_api:
            return _ask_for(
                "the server's --auth" if self._site.auth else "any user name, and the API key as the password"
            )
        wanted = "the server's --api-key" if self._site.api_key else "the server's --auth USER:PASSWORD"
        response = error_response(401, f"Send {wanted} as `Authorization: Bearer ...`.", code="invalid_api_key")
        response.headers["www-authenticate"] = "Bearer"
        return response


def _ask_for(login: str) -> ASGIApp:
    """There is one realm, so that a browser sends the operator's login in place of the one that it had."""
    response = error_response(401, f"Log in with {login}.")
    response.headers["www-authenticate"] = 'Basic realm="Vergence", charset="UTF-8"'
    return response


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
