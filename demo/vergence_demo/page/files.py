"""Each visitor's files, in a folder that only their cookie leads to.

A file's id is the hash of its content, so attaching a missing file again mends every turn that had it.
Requests therefore share files, and only expiry may change or delete one.
"""

import hashlib
import io
import mimetypes
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Annotated, Any, Literal
from urllib.parse import quote

from PIL import Image
from pydantic import BaseModel, StringConstraints
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response

from vergence import Lease, RequestError, TooLarge, count_pages, limits, media_kind, read_picture

from .visitors import Visitor

KEPT_SECONDS = 24 * 3600
MEDIA_BYTES = max(limits.MEDIA_BYTES.values())
JSON_BYTES = limits.REQUEST_MEDIA_BYTES * 3 // 2  # a request's media, in base64
_SWEEP_SECONDS = 300
_THUMBNAIL_SIDE, _LARGE_SIDE = 720, 2000
Size = tuple[int, int]
FileId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]


class File(BaseModel, frozen=True):
    """As the browser stores it. Without an id, it never reached the server."""

    name: str
    id: FileId | None = None
    kind: Literal["image", "audio", "video"] = "image"
    page_count: int | None = None  # of a document
    pages: str = ""  # those to use, as typed; all if empty


class Files:
    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._renewed: dict[Path, float] = {}  # file: when its day began again
        self._lock = threading.Lock()

    def path(self, visitor: Visitor, file: File) -> Path:
        return self._folder / visitor.id / str(file.id)

    def part(self, visitor: Visitor, file: File) -> dict[str, Any]:
        """For one of the engine's messages."""
        pages = {"pages": file.pages} if file.pages.strip() else {}
        return {"type": file.kind, file.kind: self.path(visitor, file)} | pages

    def records(self, visitor: Visitor, job: str) -> Path:
        """Where a batch job writes."""
        return self._folder / visitor.id / f"{job}.jsonl"

    def thumbnail(self, visitor: Visitor, file: File, page: int = 1, large: bool = False) -> Path:
        return self.path(visitor, file).with_suffix(f".{page}{'.large' * large}.jpg")

    def draw_thumbnail(self, visitor: Visitor, file: File, lease: Lease, page: int = 1, large: bool = False) -> Size:
        """Decodes the picture as the engine would, and returns its upright size."""
        held = lease.kept
        with named(file):
            picture, _ = read_picture(self.path(visitor, file), lease, page)
        size = picture.size
        picture = picture.resize(fitted(size, _LARGE_SIDE if large else _THUMBNAIL_SIDE), reducing_gap=2)
        lease.release(lease.kept - held)
        with closing(_Writer(self._folder / visitor.id)) as writer:  # so that no other request reads half of it
            writer.write(encoded(picture))
            self._keep(writer, self.thumbnail(visitor, file, page, large).name)
        return size

    def has(self, visitor: Visitor, file: File) -> bool:
        return self.path(visitor, file).is_file()

    def url(self, file: File) -> str:
        return f"{self._prefix}/page/files/{file.id}/{quote(file.name, safe='', errors='replace')}"

    def thumbnail_url(self, file: File, page: int = 1, large: bool = False) -> str:
        return f"{self._prefix}/page/thumbnails/{file.id}?page={page}{'&large=1' * large}"

    def add(self, visitor: Visitor, name: str, chunks: Iterable[bytes]) -> File:
        with closing(_Writer(self._folder / visitor.id)) as writer:
            for chunk in chunks:
                writer.write(chunk)
            return File(name=name, id=self._keep(writer))

    async def receive(self, visitor: Visitor, name: str, request: Request, most: int) -> File:
        """The body goes straight to the disk, so a slow upload holds no memory and no turn."""
        with closing(_Writer(self._folder / visitor.id)) as writer:
            async for chunk in request.stream():
                if writer.write(chunk) > most:
                    raise RequestError(f"{name} {too_large(most)}")
            return File(name=name, id=self._keep(writer))

    def renew(self, path: Path) -> None:
        """Keeps it for another day. Not by `touch`: the engine refuses a file that changes while it is read."""
        self._renewed[path] = time.time()

    def _keep(self, writer: "_Writer", name: str = "") -> str:
        """An equal file that is there already stays, since someone may be reading it."""
        path = writer.path.with_name(name or writer.id)
        with self._lock:
            if path.is_file():
                self.renew(path)
            else:
                writer.finish(path)
        return path.name

    def as_media(self, visitor: Visitor, file: File, lease: Lease) -> File:
        """Tells its kind by content. A picture, or a document's first page, must be readable, and gets a thumbnail."""
        path = self.path(visitor, file)
        if (kind := media_kind(path)) != "image":
            return file.model_copy(update={"kind": kind})
        self.draw_thumbnail(visitor, file, lease)
        return file.model_copy(update={"page_count": count_pages(path, lease)})

    @contextmanager
    def expiring(self) -> Iterator[None]:
        """On a thread of its own, so that files also go from a server that nobody visits."""
        done = threading.Event()

        def keep_sweeping() -> None:
            while not done.wait(_SWEEP_SECONDS):
                for path in self._folder.glob("*/*"):
                    with self._lock, suppress(OSError):
                        if time.time() - self._renewed.get(path, path.stat().st_mtime) > KEPT_SECONDS:
                            path.unlink()
                            self._renewed.pop(path, None)

        threading.Thread(target=keep_sweeping, name="vergence-uploads", daemon=True).start()
        try:
            yield
        finally:
            done.set()


class _Writer:
    """A file that gets its name once it is whole, and is deleted if it never is."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._file: IO[bytes] = NamedTemporaryFile(dir=folder, delete=False)  # noqa: SIM115 (see `close`)
        self.path, self._hash = Path(self._file.name), hashlib.sha256()

    def write(self, chunk: bytes) -> int:
        """Returns the size so far."""
        self._file.write(chunk)
        self._hash.update(chunk)
        return self._file.tell()

    @property
    def id(self) -> str:
        return self._hash.hexdigest()[:32]

    def finish(self, path: Path) -> None:
        self._file.close()
        self.path.replace(path)

    def close(self) -> None:
        with suppress(OSError):  # on a full disk, closing fails as the writing did
            self._file.close()
        self.path.unlink(missing_ok=True)


def response_with(path: Path, name: str) -> Response:
    """Whatever a file holds, a browser does not run it."""
    if not path.is_file():
        return PlainTextResponse("There is no such file of yours.", 404)
    form = mimetypes.guess_type(name)[0] or ""
    shown = form in ("image/jpeg", "image/png") or form.startswith(("audio/", "video/"))
    headers = {"content-security-policy": "sandbox", "x-content-type-options": "nosniff"}
    headers["cache-control"] = f"private, max-age={KEPT_SECONDS}"
    return FileResponse(path, headers=headers, media_type=form if shown else "application/octet-stream")


@contextmanager
def named(file: File) -> Iterator[None]:
    """Puts the file's name before the phrase that an error holds."""
    try:
        yield
    except TooLarge:
        raise
    except RequestError as error:
        raise RequestError(f"{file.name} {error}") from error


def too_large(most: int) -> str:
    return f"is larger than the limit of {limits.in_units(most)}."


def fitted(size: Size, side: int = _THUMBNAIL_SIDE) -> Size:
    scale = min(1, side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def encoded(picture: Image.Image, form: str = "JPEG") -> bytes:
    """In a format that every browser shows."""
    picture.save(file := io.BytesIO(), form, quality=85, compress_level=1)
    return file.getvalue()


def name_for(words: str, suffix: str) -> str:
    """For a download, so that it can be told from the others."""
    stem = "-".join(re.findall(r"[^\W_]+", words))[:70].rstrip("-")
    return f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}{suffix}".lstrip("-")
