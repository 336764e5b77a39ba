"""Models on the Hugging Face hub. The hub's client does the transfers, but would wait for ever on a silent network."""

import glob
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .errors import SetupError, one_line

log = logging.getLogger("vergence")
Progress = Callable[[str, float], None]  # the activity, and the share of it that is done

WAIT_IF_CACHED, WAIT_OTHERWISE = 5.0, 30.0  # seconds, for the hub's first answer
_RETRY_AFTER = 60.0  # one start-up opens a model several times, and should wait only once
_SMALL_SUFFIXES = (".json", ".jinja", ".txt", ".model")
_TEMPLATE_FOLDER = "additional_chat_templates/"
_retry_at: dict[Path, float] = {}  # by cached folder


class HubModel:
    """One commit of a repository, in the hub's cache. Opening it brings the small files."""

    def __init__(self, name: str, revision: str | None, progress: Progress | None) -> None:
        from huggingface_hub import constants, try_to_load_from_cache

        self.name, self._revision, self._progress = name, revision, progress
        self._sizes: dict[str, int] | None = None  # None while the hub has not answered
        try:
            config = try_to_load_from_cache(name, "config.json", revision=revision)
        except ValueError as error:  # no possible name
            raise self._explained(error) from error
        cached = Path(config).parent if isinstance(config, str) else None
        if cached and (constants.HF_HUB_OFFLINE or time.monotonic() < _retry_at.get(cached, 0)):
            self.folder = cached
        else:
            self.folder = self._refreshed(cached)
        self._revision = self.folder.name

    def sizes(self, wait: float | None = None) -> dict[str, int]:
        """Every file of the repository."""
        from huggingface_hub import RepoFile, list_repo_tree

        def listing() -> dict[str, int]:
            entries = list_repo_tree(self.name, recursive=True, revision=self._revision)
            return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}

        if self._sizes is None:
            try:
                self._sizes = _within(wait or WAIT_OTHERWISE, listing)
            except Exception as error:
                raise self._explained(error) from error
        return self._sizes

    def fetch(self, patterns: list[str], needed: bool) -> None:
        """Where the hub has already failed to answer, it is asked again only for files that are `needed`."""
        if self._sizes is not None or needed:
            files = [file for file in self.sizes() if any(fnmatchcase(file, pattern) for pattern in patterns)]
            if absent := [file for file in files if not (self.folder / file).is_file()]:
                self._download(absent)

    def _refreshed(self, cached: Path | None) -> Path:
        try:
            files = self.sizes(WAIT_IF_CACHED if cached else None)
            top = (file for file in files if "/" not in file.removeprefix(_TEMPLATE_FOLDER))
            return self._download([file for file in top if file.endswith(_SMALL_SUFFIXES)])
        except SetupError as error:
            if cached is None:
                raise
            log.warning("%s Using the copy in the cache.", error.cause)
            self._sizes, _retry_at[cached] = None, time.monotonic() + _RETRY_AFTER
            return cached

    def _download(self, files: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(file) for file in files] or ["config.json"]  # none at all would mean every file
        total = sum(self.sizes()[file] for file in files)
        bars = _reporting_to(self._progress, total) if self._progress else None
        try:
            return Path(snapshot_download(self.name, revision=self._revision, allow_patterns=patterns, tqdm_class=bars))
        except SetupError:  # `progress` may end the download
            raise
        except Exception as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> SetupError:
        """The client raises its own errors, httpx's and the file system's."""
        from huggingface_hub import errors

        reason = (getattr(error, "server_message", None) or one_line(error)).splitlines()[0][:300].rstrip(".")
        if isinstance(error, errors.GatedRepoError):
            remedy = f"Ask for access on the model's page, https://huggingface.co/{self.name}, and run `hf auth login`."
            return SetupError(f"{self.name} is gated ({reason}).", remedy)
        if isinstance(error, errors.RevisionNotFoundError):
            remedy = "Give a branch, a tag or a commit as --revision."
            return SetupError(f"{self.name} has no revision {self._revision!r}.", remedy)
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return SetupError(
                f"{self.name!r} is not a folder, and the hub did not deliver such a model ({reason}).",
                "Check the name; a private model needs `hf auth login`.",
            )
        remedy = "Check the name and the network, or give the model's folder."
        return SetupError(f"The hub did not deliver {self.name} ({reason}).", remedy)


def _within(seconds: float, ask: Callable[[], dict[str, int]]) -> dict[str, int]:
    """On a thread of its own, since no socket's timeout covers the look-up of a host's name."""
    answer: Future[dict[str, int]] = Future()

    def run() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    (thread := threading.Thread(target=run, name="vergence-hub", daemon=True)).start()
    thread.join(seconds)
    if not answer.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return answer.result()


def _reporting_to(progress: Progress, total: int) -> Any:
    """A class of bar for the client that draws nothing. Several bars count the same bytes, so the furthest counts."""
    from huggingface_hub.utils import tqdm

    furthest = 0.0

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            self.counts_bytes = settings.get("unit") == "B"
            super().__init__(*arguments, **settings | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            if self.counts_bytes:
                self.n += n or 0
                furthest = max(furthest, self.n)
                progress("Downloading", min(1.0, furthest / max(1, total)))

    return Bar
