"""The one door to the server. It checks credentials, and only then picks the API or the page.

Since it stands in front of Gradio, it guards every route that Gradio has or will add.
"""

import base64
import secrets
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .api.errors import error_response
from .site import Site

_API_PATHS = ("/v1", "/chat", "/metrics", "/health")
_DOCS_PATHS = ("/docs", "/openapi.json")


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

        target: ASGIApp = self._api if is_api or path in _DOCS_PATHS else self._page
        if target is not self._api and prefix and path.startswith(f"{prefix}/"):
            target = error_response(404, "Not found.")  # Gradio would strip it again, behind the file guard's back
        elif scope["method"] not in ("GET", "HEAD") and _from_another_site(headers):
            target = error_response(403, "Another site's page may not send requests here.")
        elif path != "/health" and not self._admits(headers.get("authorization", ""), is_api, path in _DOCS_PATHS):
            target = self._challenge(is_api)
        await target(scope, receive, send)

    def _admits(self, authorization: str, is_api: bool, is_docs: bool) -> bool:
        """Where only one secret is set, it guards both ways in."""
        key, login = self._site.api_key, self._site.auth
        if not (key or login):
            return True
        scheme, _, value = authorization.partition(" ")
        offered = password = value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if scheme.lower() == "basic":
            with suppress(ValueError):
                offered = base64.b64decode(value)
                password = offered.partition(b":")[2]
        has_key = key is not None and secrets.compare_digest(password, key.encode())
        has_login = login is not None and secrets.compare_digest(offered, login.encode())
        if is_docs or not (key and login):
            return has_key or has_login
        return has_key if is_api else has_login

    def _challenge(self, is_api: bool) -> ASGIApp:
        if is_api:
            wanted = "the server's --api-key" if self._site.api_key else "the server's --auth USER:PASSWORD"
            response = error_response(401, f"Send {wanted} as `Authorization: Bearer ...`.", code="invalid_api_key")
        else:
            wanted = "the server's --auth" if self._site.auth else "any user name, and the API key as the password"
            response = error_response(401, f"Log in with {wanted}.")
        response.headers["www-authenticate"] = "Bearer" if is_api else 'Basic realm="Vergence", charset="UTF-8"'
        return response


def _from_another_site(headers: Headers) -> bool:
    if relation := headers.get("sec-fetch-site"):
        return relation in ("cross-site", "same-site")
    # Over plain HTTP to anything but localhost, browsers send only the origin.
    ours = (headers.get("host"), headers.get("x-forwarded-host"))
    return "origin" in headers and headers["origin"].partition("://")[2] not in ours
