"""Where the server listens and whom it lets in. All of it is checked before the model loads."""

import ipaddress
import math
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vergence import SetupError


@dataclass(frozen=True)
class Site:
    host: str = "127.0.0.1"
    port: int = 7860
    served_model_name: str | None = None
    api_keys: Mapping[str, str] = field(default_factory=dict)  # by label
    auth: str | None = None
    root_path: str = ""
    media_hosts: tuple[str, ...] = ()
    media_folders: tuple[Path, ...] = ()
    page: bool = True
    reference: str | None = None  # for the Compare tab
    reference_python: str | None = None
    operator: str | None = None  # the login that may change the engine and use Checkpoints
    origins: tuple[str, ...] = ()  # sites whose pages may call the API
    drain_seconds: float = 30

    def __post_init__(self) -> None:
        if not all(key.strip() for key in self.api_keys.values()):
            raise SetupError("--api-key is empty. Give a key, or leave the flag out.")
        for flag, login in (("--auth", self.auth), ("--operator", self.operator)):
            if login is not None and not all(login.partition(":")):
                raise SetupError(f"{flag} must be USER:PASSWORD, with neither empty.")
        if self.operator and not self.page:
            raise SetupError("--operator is a login for the page, which --no-page leaves out.")
        if not re.fullmatch(r"(/[\w.~@-]+)*/?", self.root_path):
            raise SetupError(f"--root-path must be a path such as /vergence, not {self.root_path!r}.")
        if (self.reference or self.reference_python) and not self.page:
            raise SetupError("--reference and --reference-python are for the Compare tab, which --no-page leaves out.")
        for folder in self.media_folders:
            if not folder.is_dir():
                raise SetupError(f"--allow-media-folder {folder} is not a folder.")
        for host in self.media_hosts:
            if "/" in host or "*" in host:
                raise SetupError(f"--allow-media-host takes one host, or host:port, not {host!r}.")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s?#@]+", origin):
                raise SetupError(f"--allow-origin takes an origin such as https://app.example, or *, not {origin!r}.")
        if not 0 <= self.drain_seconds < math.inf:
            raise SetupError(f"--drain-timeout must be a number of seconds, not {self.drain_seconds}.")

    @property
    def prefix(self) -> str:
        return self.root_path.rstrip("/")

    def bind(self) -> socket.socket:
        """The port is ours from now on, but refuses connections until the server listens."""
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            listener = socket.socket(family, kind, protocol)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise self.cannot_listen(error) from error
        return listener

    def cannot_listen(self, error: Exception) -> SetupError:
        cause = getattr(error, "strerror", None) or error
        return SetupError(f"Cannot listen on {self.host}:{self.port}: {cause}. Choose another --host or --port.")

    def is_open_to_strangers(self, listener: socket.socket) -> bool:
        return not (self.api_keys or self.auth or ipaddress.ip_address(listener.getsockname()[0]).is_loopback)


def labelled_keys(keys: Sequence[str], file: Path | None) -> dict[str, str]:
    """Those of --api-key are called key-1, key-2 and so on. The file has a label and a key on each line."""
    labelled = {f"key-{number}": key for number, key in enumerate(keys, 1)}
    if file is None:
        return labelled
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--api-key-file {file} cannot be read: {getattr(error, 'strerror', 'not UTF-8')}.") from error
    for number, words in enumerate(map(str.split, lines), 1):
        if words and not words[0].startswith("#"):
            if len(words) != 2 or not re.fullmatch(r"[\w.@-]+", words[0]) or words[0] in labelled:
                raise SetupError(f"Line {number} of --api-key-file {file} must be a new label, a space and a key.")
            labelled[words[0]] = words[1]
    if len(labelled) == len(keys):
        raise SetupError(f"--api-key-file {file} holds no key.")
    return labelled
