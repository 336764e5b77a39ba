"""Gets an item's bytes from a data URL, a file or a web address, as far as the caller is allowed to."""

import base64
import os
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
from PIL import Image

from ... import limits
from ...errors import RequestError, one_line

ImageSource = str | bytes | os.PathLike[str] | Image.Image


@dataclass(frozen=True)
class Access:
    """What a caller may name besides data URLs. None allows everything: for callers who own the process."""

    hosts: tuple[str, ...] | None = None  # "host", or "host:port"
    folders: tuple[Path, ...] | None = None


def read_source(source: str | bytes | os.PathLike[str], access: Access, kind: str = "image") -> bytes:
    """`kind` is "image", "video" or "audio". Raises `RequestError` with a message that goes on from the item's name."""
    most = limits.MEDIA_BYTES[kind]
    if isinstance(source, bytes):
        _check_size(len(source), most)
        return source
    location = os.fspath(source)
    scheme = location[:8].partition(":")[0].lower() if isinstance(source, str) and ":" in location[:8] else ""
    try:
        if scheme == "data":
            return _from_data_url(location, most)
        if scheme in ("http", "https"):
            return _download(httpx.URL(location), access.hosts, most)
        path = Path(unquote(urlsplit(location).path) if scheme == "file" else location)
        return _from_file(path, access.folders, most)
    except RequestError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise RequestError(f"cannot be read from {location[:200]!r}: {cause:.200}.") from error


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise RequestError(f"is larger than the limit of {limits.in_units(most)}.")


def _from_data_url(url: str, most: int) -> bytes:
    _check_size((len(url) - url.find(",") - 1) * 3 // 4, most)
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError("is a data URL without `;base64`.")
    try:  # encoders differ in line breaks, escapes, alphabet and padding
        packed = payload.encode("ascii")
        for character in b"+/=\r\n" if b"%" in packed else b"":
            packed = packed.replace(b"%%%02X" % character, bytes([character]))
        packed = packed.translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(packed + b"=" * (-len(packed) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise RequestError("is a data URL whose base64 is damaged.") from error


def _from_file(path: Path, folders: tuple[Path, ...] | None, most: int) -> bytes:
    if folders is None:
        path = path.expanduser()
    elif not folders or not any((path := path.resolve()).is_relative_to(folder.resolve()) for folder in folders):
        raise RequestError(
            "is neither a data: URL nor a file in a folder that the operator allowed with --allow-media-folder."
        )
    _check_size(path.stat().st_size, most)
    if not path.is_file():
        raise RequestError(f"is not a file: {path}.")
    return path.read_bytes()


def _download(url: httpx.URL, hosts: tuple[str, ...] | None, most: int) -> bytes:
    deadline = time.monotonic() + limits.DOWNLOAD_SECONDS
    for _ in range(limits.REDIRECTS + 1):
        port = url.port or (443 if url.scheme == "https" else 80)
        if hosts is not None and not {url.host, f"{url.host}:{port}"} & {host.lower() for host in hosts}:
            raise RequestError(
                f"is on the host {url.host!r:.100}, which the operator has not allowed with --allow-media-host. "
                "Send it as a data: URL."
            )
        plain = {"accept-encoding": "identity"}
        with httpx.stream("GET", url, headers=plain, timeout=limits.DOWNLOAD_SECONDS) as response:
            if response.next_request:
                url = response.next_request.url
                continue
            response.raise_for_status()
            _check_size(int(response.headers.get("content-length", 0)), most)
            data = bytearray()
            for chunk in response.iter_raw():
                data += chunk
                _check_size(len(data), most)
                if time.monotonic() > deadline:
                    raise RequestError(f"took more than {limits.DOWNLOAD_SECONDS} seconds to download.")
            return bytes(data)
    raise RequestError(f"is behind more than {limits.REDIRECTS} redirects.")
