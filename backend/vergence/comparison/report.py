"""A comparison's result, and the file that it is saved as."""

import dataclasses
import hashlib
import json
import math
import os
import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, get_args, get_origin, get_type_hints

from ..errors import ComparisonError, RequestError
from ..limits import MIB, in_units

FORMAT, VERSION = "vergence-comparison", 1
FILE_BYTES = 768 * MIB  # a request's images, in base64


@dataclass(frozen=True)
class Stage:
    name: str
    error: float | None  # None where the two sides cannot be set against each other, or one is not finite
    noise: float | None


@dataclass(frozen=True)
class Candidate:
    token_id: int | None
    text: str
    engine: float | None  # log-probabilities
    reference: float | None


@dataclass(frozen=True)
class Position:
    """One token of the reply that was forced through both sides."""

    token_id: int
    kl: float | None  # of the engine's distribution from the reference's, in nats
    agree: bool  # on the likeliest token
    margin: float  # between the reference's two best logits
    rounding: float  # how far rounding moved the best logits against one another
    candidates: list[Candidate]


@dataclass(frozen=True)
class Side:
    name: str
    token_ids: list[int]
    pieces: list[str]  # each token's text
    prompt_tokens: int | None
    first_token_seconds: float | None
    seconds: float | None
    memory_bytes: int | None
    memory_measure: str
    settings: dict[str, str]  # as really used, with the hardware and the versions

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True)
class Inputs:
    turns: list[dict[str, str]]  # each one's role and text, with "[image]", "[video]" or "[audio]" where one stood
    max_tokens: int
    repetition_penalty: float
    images: list[str]  # the files, in base64
    recordings: list[str]  # those of video and sound, likewise


@dataclass(frozen=True)
class Comparison:
    USUAL_TOKENS: ClassVar[int] = 64  # of a reply
    MOST_TOKENS: ClassVar[int] = 512
    ATTENTIONS: ClassVar[tuple[str, ...]] = ("auto", "sdpa", "eager", "flash-attn")  # that the reference can use
    BAND: ClassVar[int] = 4  # an error of up to this many times the reference's own is rounding
    KEY_VARIABLE: ClassVar[str] = "VERGENCE_ENDPOINT_KEY"  # holds the API key of a server that is compared

    verdict: str  # "identical", "rounding" or "mismatch"
    first_stage: str | None
    summary: str
    stages: list[Stage]
    parting: int | None  # the index of the first token that differs
    engine: Side
    reference: Side
    positions: list[Position]
    defaults: list[str]  # what differs between the sides unless it is set
    notes: list[str]
    inputs: Inputs
    pixels: list[str] = field(default_factory=list)  # where they differ, each side's view, as base64 PNG
    fingerprints: dict[str, list[list[float]]] = field(default_factory=dict)  # some of the engine's rows, by stage

    @classmethod
    def reply_length(cls, max_tokens: int | None) -> int:
        """The tokens that a comparison writes for this setting. Raises `RequestError` if it is out of range."""
        if max_tokens is not None and (type(max_tokens) is not int or not 1 <= max_tokens <= cls.MOST_TOKENS):
            words = f"A comparison takes 1 to {cls.MOST_TOKENS} new tokens, not {max_tokens!r}."
            raise RequestError(words, "max_tokens")
        return max_tokens or cls.USUAL_TOKENS

    def to_json(self) -> dict[str, Any]:
        """The report without its bulk: the media and the fingerprints."""
        report = dataclasses.asdict(dataclasses.replace(self, pixels=[], fingerprints={}))
        del report["pixels"], report["fingerprints"], report["inputs"]["images"], report["inputs"]["recordings"]
        for name in ("engine", "reference"):
            report[name]["text"] = getattr(self, name).text
        return report

    def to_markdown(self) -> str:
        """For a bug report."""
        from .markdown import to_markdown

        return to_markdown(self)

    def side_by_side(self) -> list[list[str]]:
        """What each side used and how it fared: rows of a name, the engine's value and the reference's."""
        from .markdown import side_by_side

        return side_by_side(self)

    def against(self, other: "Comparison") -> "Comparison":
        """This comparison's engine set against another's, on the same inputs."""
        from .two_files import against

        return against(self, other)

    def to_bytes(self) -> bytes:
        content = dataclasses.asdict(self)
        return json.dumps({"format": FORMAT, "version": VERSION, "sha256": _digest(content), **content}).encode()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Never overwrites a file."""
        content = self.to_bytes()
        try:
            with open(path, "xb") as file:
                file.write(content)
        except OSError as error:
            raise ComparisonError(f"Cannot save to {path}: {error.strerror}.") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Comparison":
        name = Path(path).name
        try:
            if Path(path).stat().st_size > FILE_BYTES:
                raise ComparisonError(f"{name} is larger than any saved comparison ({in_units(FILE_BYTES)}).")
            content = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise ComparisonError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise ComparisonError(f"{name} is damaged, or not a saved comparison: {error}.") from error
        if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
            raise ComparisonError(f"{name} is not a saved comparison.")
        version = content.pop("version", None)
        if isinstance(version, int) and version > VERSION:
            raise ComparisonError(f"{name} has version {version}, and this release reads {VERSION}. Update Vergence.")
        try:
            if version != VERSION or content.pop("sha256", None) != _digest(content):
                raise ValueError("it does not match its checksum")
            return _build(cls, content, "the report")
        except (ValueError, RecursionError) as error:
            raise ComparisonError(f"{name} is damaged: {error}.") from error


def _digest(content: object) -> str:
    """Of the values alone: an editor may re-indent the file, reorder its keys, or write 1.0 as 1."""
    values = json.loads(json.dumps(content), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _build(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotated type, or `ValueError`."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _build(inner[0], value, where)
    if origin is list and isinstance(value, list):
        return [_build(inner[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _build(inner[1], item, where) for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        hints = get_type_hints(kind)
        return kind(**{f.name: _build(hints[f.name], value.get(f.name), f.name) for f in dataclasses.fields(kind)})
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    raise ValueError(f"{where} is missing or of the wrong type")
