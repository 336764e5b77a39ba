"""Finds an item's bytes in a data URL, a file or a web address, as far as the caller is allowed to.

Errors are phrases that go on from the item's name.
"""

import binascii
import functools
import hashlib
import io
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote, urlsplit

import httpx
from PIL import Image

from ... import limits
from ...errors import RequestError, one_line
from ..host_memory import Lease, unlimited

ImageSource = str | bytes | os.PathLike[str] | Image.Image

_SLICE = limits.MIB  # long jobs go in slices, which hold the GIL briefly and can be cancelled
_LARGE = 8 * limits.MIB  # too large to be written twice within one tick of the file system's clock
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class Access:
    """What a caller may name besides data URLs. None allows everything: for callers who own the process."""

    hosts: tuple[str, ...] | None = None  # "host", or "host:port"
    folders: tuple[Path, ...] | None = None


class MediaFile:
    """An item's bytes. Those of a file stay on disk, and are read as they are needed."""

    def __init__(self, content: bytes | Path) -> None:
        self._content, self._digest = content, b""
        self._version = () if isinstance(content, bytes) else _version(content.stat())
        self.size = len(content) if isinstance(content, bytes) else content.stat().st_size
        self.path = None if isinstance(content, bytes) else content
        self.bytes_in_memory = 0 if self.path else self.size

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        if not self.size:
            raise RequestError("is empty.")
        if isinstance(self._content, bytes):
            yield io.BytesIO(self._content)
            return
        # By its descriptor, so that no library sees a name from which to guess the format.
        with _reading(str(self._content)):
            descriptor = os.open(self._content, _READ_BYTES)
        try:
            self._check_unchanged(descriptor)
            with open(descriptor, "rb", closefd=False) as file:
                yield file
            self._check_unchanged(descriptor)
        finally:
            os.close(descriptor)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def head(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def digest(self, lease: Lease) -> bytes:
        """SHA-256. That of a large file on disk is remembered, since a batch asks once for each of its pages."""
        if not self._digest:
            known = _known_digest(self._version) if self.path and self.size > _LARGE else []
            if not known:
                known.append(self._hashed(lease))
            self._digest = known[0]
        return self._digest

    def _hashed(self, lease: Lease) -> bytes:
        if isinstance(self._content, bytes):
            return hashlib.sha256(self._content).digest()
        digest = hashlib.sha256()
        with self.open() as file:
            while piece := file.read(_SLICE):
                lease.check()
                digest.update(piece)
        return digest.digest()

    def _check_unchanged(self, descriptor: int) -> None:
        if _version(os.fstat(descriptor))[:-1] != self._version[:-1]:  # a new link or owner changes nothing
            raise RequestError("changed while it was being read.")


def open_source(source: str | bytes | os.PathLike[str], access: Access, kind: str, lease: Lease) -> MediaFile:
    """`kind` is "image", "video" or "audio". The bytes of a data URL or a download stay reserved on `lease`."""
    most = limits.MEDIA_BYTES[kind]
    if isinstance(source, bytes):
        _check_size(len(source), most)
        return MediaFile(source)
    location = os.fspath(source)
    scheme = location[:8].partition(":")[0].lower() if isinstance(source, str) and ":" in location[:8] else ""
    with _reading(location):
        if scheme == "data":
            return MediaFile(_from_data_url(location, most, lease))
        if scheme in ("http", "https"):
            return MediaFile(_download(httpx.URL(location), access.hosts, most, lease))
        path = Path(unquote(urlsplit(location).path) if scheme == "file" else location)
        return MediaFile(_allowed_file(path, access.folders, most))


def read_source(source: str | bytes | os.PathLike[str], access: Access, kind: str = "image") -> bytes:
    """All the bytes at once, outside any budget."""
    return open_source(source, access, kind, unlimited()).read()


@contextmanager
def _reading(location: str) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise RequestError(f"cannot be read from {location[:200]!r}: {cause:.200}.") from error


def _version(status: os.stat_result) -> tuple[int, ...]:
    """The last also moves when a copy over the file restores its time of writing."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(64)
def _known_digest(version: tuple[int, ...]) -> list[bytes]:
    """Empty until a caller has put it there."""
    return []


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise RequestError(f"is larger than the limit of {limits.in_units(most)}.")


def _from_data_url(url: str, most: int, lease: Lease) -> bytes:
    start = url.find(",") + 1
    _check_size(size := (len(url) - start) * 3 // 4, most)
    if url[max(0, start - 8) : start].lower() != ";base64,":
        raise RequestError("is a data URL without `;base64`.")
    data, rest = io.BytesIO(), b""
    with lease.scratch(4 * min(size, _SLICE), keep=size):
        try:
            for at in range(start, len(url), _SLICE):
                lease.check()
                packed = _plain_base64(rest + url[at : at + _SLICE].encode("ascii"))
                whole = len(packed[:-2].rstrip(b"=")) // 4 * 4  # the last two may be the start of an escape
                data.write(binascii.a2b_base64(packed[:whole], strict_mode=True))
                rest = packed[whole:][-_SLICE:]
            rest = rest.rstrip(b"=")
            data.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
        except ValueError as error:
            raise RequestError("is a data URL whose base64 is damaged.") from error
    return data.getvalue()


def _plain_base64(packed: bytes) -> bytes:
    """Encoders differ in escapes, alphabet and line breaks."""
    for character in b"+/=\r\n" if b"%" in packed else b"":
        packed = packed.replace(b"%%%02X" % character, bytes([character]))
    return packed.translate(_STANDARD_ALPHABET, b" \t\r\n")


def _allowed_file(path: Path, folders: tuple[Path, ...] | None, most: int) -> Path:
    if folders is None:
        path = path.expanduser()
    elif not folders or not any((path := path.resolve()).is_relative_to(folder.resolve()) for folder in folders):
        raise RequestError(
            "is neither a data: URL nor a file in a folder that the operator allowed with --allow-media-folder."
        )
    _check_size(path.stat().st_size, most)
    if not path.is_file():
        raise RequestError(f"is not a file: {path}.")
    return path


def _download(url: httpx.URL, hosts: tuple[str, ...] | None, most: int, lease: Lease) -> bytes:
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
            data = io.BytesIO()
            for chunk in response.iter_raw():
                _check_size(data.tell() + len(chunk), most)
                if (arrived := time.monotonic()) > deadline:
                    raise RequestError(f"took more than {limits.DOWNLOAD_SECONDS} seconds to download.")
                lease.reserve(len(chunk))
                deadline += time.monotonic() - arrived  # waiting for memory is not the host's fault
                data.write(chunk)
            return data.getvalue()
    raise RequestError(f"is behind more than {limits.REDIRECTS} redirects.")
