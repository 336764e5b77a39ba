"""Where the server listens and whom it lets in. All of it is checked before the model loads."""

import ipaddress
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from vergence import SetupError


@dataclass(frozen=True)
class Site:
    host: str = "127.0.0.1"
    port: int = 7860
    served_model_name: str | None = None
    api_key: str | None = None
    auth: str | None = None
    root_path: str = ""
    media_hosts: tuple[str, ...] = ()
    media_folders: tuple[Path, ...] = ()
    page: bool = True
    reference: str | None = None  # for the Compare tab
    reference_python: str | None = None
    operator: str | None = None  # the login that may change the engine and use Checkpoints

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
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
        return not (self.api_key or self.auth or ipaddress.ip_address(listener.getsockname()[0]).is_loopback)
