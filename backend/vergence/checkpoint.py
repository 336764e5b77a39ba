"""A checkpoint's files: where they are, what its JSON says, and which tensors it stores."""

import functools
import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar

from safetensors import SafetensorError, safe_open

from .errors import SetupError, one_line
from .hub import HubModel, Progress
from .options import DTYPES, Options, dtype_name

T = TypeVar("T")

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
STORED_DTYPES = {"F64": "float32", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}
SAFETENSORS, PICKLES = r"(?!adapter_|\.)[^/]*\.safetensors", r"pytorch_model[^/]*\.bin"  # names of files of weights
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"

# Remedies, which the engine and `check` give alike.
COPY = "Copy it from the original checkpoint."
CORRECT = "Correct it, or restore the original checkpoint's file."
DOWNLOAD_AGAIN = "Download it again."
DOWNLOAD_WEIGHTS = "Download them, or measure speed without them through --random-weights."
PREPARE = "Run `vergence prepare`."


def _raise(fault: SetupError) -> None:
    raise fault


@dataclass(frozen=True)
class Fields:
    """One JSON object. A value that is missing or of the wrong type is reported with its file and key."""

    values: dict[str, Any]
    file: str
    report: Callable[[SetupError], None] = _raise  # gets the faults after which reading could go on

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values.get(key)
        if value is None:
            if default is None:
                raise SetupError(f"{self.file} has no {key!r}.", CORRECT)
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            return self._instead(f"{key!r} should be of type {kind.__name__}, not {value!r:.80}", default)
        return value

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.get(key, int, default)) < 1:
            return self._instead(f"{key!r} should be at least 1, not {value}", default)
        return value

    def checked(self, key: str, is_valid: Callable[[Any], bool], wanted: str) -> Any:
        """None for a value that is missing, or has been reported."""
        if (value := self.values.get(key)) is not None and not is_valid(value):
            self.report(SetupError(f"{self.file}: {key!r} should be {wanted}, not {value!r:.80}.", CORRECT))
            return None
        return value

    def section(self, key: str) -> "Fields":
        return replace(self, values=self.get(key, dict, {}))

    def overlaid(self, other: "Fields") -> "Fields":
        given = {key: value for key, value in other.values.items() if value is not None}
        return replace(self, values=self.values | given)

    def require(self, **supported: object) -> None:
        """Refuses settings that would change the model's arithmetic in a way that the engine does not implement."""
        for key, value in supported.items():
            if self.values.get(key) not in (None, value):
                self.refuse(key, f"only {value!r} is")

    def refuse(self, key: str, reason: str) -> None:
        self.report(SetupError(f"{self.file}: {key} = {self.values[key]!r:.80} is not supported; {reason}.", CORRECT))

    def _instead(self, fault: str, default: T | None) -> T:
        error = SetupError(f"{self.file}: {fault}.", CORRECT)
        if default is None:
            raise error
        self.report(error)
        return default


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    def read(self) -> Any:
        with safe_open(self.file, "pt") as file:
            return file.get_tensor(self.name)


class Checkpoint:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        chat_template: str | None = None,
        progress: Progress | None = None,
        model_impl: str = "auto",
    ) -> None:
        """`name` is a folder or a hub id. Of a hub model only the small files are fetched, until `tensors` is read.

        `chat_template` is a file that takes the place of the checkpoint's template. `progress` follows downloads.
        """
        self.model_impl = model_impl
        self.name, path = name, Path(name).expanduser()
        self.chat_template = Path(chat_template).expanduser().absolute() if chat_template else None
        if path.is_file():
            raise SetupError(f"{name} is a file.", "Give the folder that holds config.json.")
        if path.is_dir() and revision:
            raise SetupError(f"--revision does not apply: {name} is a folder.", "Give a hub id, or drop the flag.")
        if not path.is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise SetupError(f"There is no folder {name}.", "Give a checkpoint's folder or a hub id.")
        if self.chat_template and not self.chat_template.is_file():
            raise SetupError(f"--chat-template {chat_template!s:.200} is not a file.", "Give a Jinja template's path.")
        self.hub = None if path.is_dir() else HubModel(name, revision, progress)
        self.folder = self.hub.folder if self.hub else path.resolve()
        self.revision = self.folder.name if self.hub else None  # the commit

    @classmethod
    def of(cls, options: Options, default_model: str = "", progress: Progress | None = None) -> Self:
        return cls(
            options.model or default_model, options.revision, options.chat_template, progress, options.model_impl
        )

    @functools.cached_property
    def config(self) -> Fields:
        return self.fields("config.json")

    @property
    def generation_config(self) -> Fields:
        """Without that file, transformers takes the same keys from config.json."""
        if self.has("generation_config.json") or not self.has("config.json"):
            return self.fields("generation_config.json", optional=True)
        return self.config.section("text_config").overlaid(self.config)

    def declared_ids(self, key: str) -> list[int]:
        """The ids under a key such as `eos_token_id`, from the generation config or else from config.json."""

        def listed(value: Any) -> list[Any]:
            return value if isinstance(value, list) else [value]

        for config in (self.generation_config, self.config, self.config.section("text_config")):
            ids = config.checked(key, lambda value: all(type(token) is int for token in listed(value)), "token ids")
            if ids is not None:
                return listed(ids)
        return []

    def fetch(self, patterns: list[str], needed: bool = False) -> None:
        """Brings further files of a hub model into `folder`. A `*` also matches slashes, so it reaches subfolders."""
        if self.hub:
            self.hub.fetch(patterns, needed)

    def has(self, file: str) -> bool:
        """`file`, here and below, is relative to `folder` and may lie in a subfolder."""
        return self.path(file).is_file()

    def glob(self, pattern: str) -> list[str]:
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.glob(pattern))

    def path(self, file: str) -> Path:
        return self.folder / file

    def read(self, file: str) -> bytes:
        return self.path(file).read_bytes()

    def fields(self, file: str, optional: bool = False) -> Fields:
        if optional and not self.has(file):
            return Fields({}, file)
        self.require(file)
        return Fields(json_object(self.path(file), lambda: self.read(file)), file)

    def text(self, file: str) -> str:
        self.require(file)
        try:
            return io.TextIOWrapper(io.BytesIO(self.read(file)), encoding="utf-8-sig").read()
        except (OSError, ValueError) as error:
            raise SetupError(f"{self.path(file)} cannot be read as UTF-8 text: {error}.", CORRECT) from error

    def require(self, file: str, remedy: str = COPY) -> None:
        """Raises unless the file is there, with its content."""
        if fault := self.stub_fault(file):
            raise fault
        if self.has(file):
            return
        if file == "config.json" and self.has("adapter_config.json"):
            remedy = "Merge it into its base model: `vergence prepare BASE OUT --lora THIS_FOLDER`."
            raise SetupError(f"{self.name} has no config.json: it holds an adapter, not a model.", remedy)
        raise SetupError(f"{self.name} has no {file}.", remedy)

    def stub_fault(self, file: str) -> SetupError | None:
        return stub_fault(file, self.path(file))

    @contextmanager
    def plain_copy(self, files: Iterable[str]) -> Iterator[Path]:
        """A folder with those of `files` that exist. Text is in the plain UTF-8 that transformers insists on."""
        with TemporaryDirectory(prefix="vergence-") as folder:
            for file in filter(self.has, files):
                (copy := Path(folder, file)).parent.mkdir(exist_ok=True)
                if file.endswith(".json"):
                    copy.write_bytes(json.dumps(self.fields(file).values).encode())
                else:
                    copy.write_bytes(self.read(file) if file.endswith(".model") else self.text(file).encode())
            yield Path(folder)

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Every stored tensor, from the files' headers."""
        files = self._weight_files()
        self.fetch(files, needed=not all(map(self.has, files)))
        for fault in filter(None, map(self.stub_fault, files)):
            raise fault
        if missing := [file for file in files if not self.has(file)]:
            listed = self.hub.sizes() if self.hub else self.glob("*")
            others = [file for file in listed if file not in files and re.fullmatch(f"{SAFETENSORS}|{PICKLES}", file)]
            lacks = f"{self.name} lacks {', '.join(missing)}"
            if others:  # pickles, or shards that no index names
                raise SetupError(f"{lacks}, but has weights in {others[0]}.", PREPARE)
            raise SetupError(f"{lacks}.", DOWNLOAD_WEIGHTS if missing == files else DOWNLOAD_AGAIN)
        return {tensor.name: tensor for file in files for tensor in read_header(self.path(file))}

    def auto_dtype(self, with_weights: bool = True) -> str:
        """What `--dtype auto` means, before the hardware has its say."""
        return self.declared_dtype() or (self.stored_dtype() if with_weights else "float32")

    def declared_dtype(self) -> str | None:
        for section in (self.config, self.config.section("text_config")):
            for key in ("dtype", "torch_dtype"):
                if (name := dtype_name(section.values.get(key))) in DTYPES:
                    return name
        return None

    def stored_dtype(self) -> str:
        """The type that most of the numbers are stored in."""
        sizes: Counter[str] = Counter(float32=0)
        for tensor in self.tensors.values():
            if tensor.dtype in STORED_DTYPES:
                sizes[STORED_DTYPES[tensor.dtype]] += math.prod(tensor.shape)
        return sizes.most_common(1)[0][0]

    def widest_dtype(self) -> str:
        """A type that holds every stored number."""
        names = {STORED_DTYPES.get(tensor.dtype) for tensor in self.tensors.values()} - {None}
        return str(names.pop()) if len(names) == 1 else "float32"

    def _weight_files(self) -> list[str]:
        if self.has(SINGLE_FILE) or not self.has(INDEX):
            return [SINGLE_FILE]
        try:
            return sorted(set(weight_map(self.fields(INDEX)).values()))
        except UnreadableJson as error:  # the headers tell all that it did
            raise SetupError(error.cause, PREPARE) from error


class UnreadableJson(SetupError):
    """A file that should hold a JSON object does not."""


def stub_fault(file: str, path: Path) -> SetupError | None:
    """The fault of a file that only stands in for its content. One that is not there at all has none."""
    if path.is_symlink() and not path.exists():
        remedy = f"{DOWNLOAD_AGAIN} To move a folder out of the hub's cache, use `cp -L`."
        return SetupError(f"{file} is a link to {path.readlink()}, which is not there.", remedy)
    if not path.is_file():
        return None
    try:
        with path.open("rb") as opened:
            start = opened.read(len(_LFS_POINTER))
    except OSError as error:
        return SetupError(f"{file} cannot be opened: {error.strerror}.", "Check its permissions.")
    if start == _LFS_POINTER:
        return SetupError(f"{file} is a Git LFS pointer, not the file itself.", "Run `git lfs pull`.")
    return None if start else SetupError(f"{file} is empty.", DOWNLOAD_AGAIN)


def json_object(path: Path, read: Callable[[], bytes]) -> dict[str, Any]:
    try:
        values = json.loads(read())
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableJson(f"{path} cannot be read as JSON: {error}.", CORRECT) from error
    if not isinstance(values, dict):
        raise UnreadableJson(f"{path} should hold a JSON object.", CORRECT)
    return values


def weight_map(index: Fields) -> dict[str, str]:
    """The file that holds each tensor."""
    files = {name: str(file) for name, file in index.get("weight_map", dict).items()}
    for file in sorted(set(files.values())):
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise SetupError(
                f"{index.file} names {file}, which is outside the checkpoint's folder.", "Restore the original index."
            )
    return files


def read_header(file: Path) -> list[StoredTensor]:
    try:
        with safe_open(file, "np") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (not a mapping)
            return [StoredTensor(file, name, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()]
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{file} is not a whole safetensors file ({one_line(error)}).", DOWNLOAD_AGAIN) from error
