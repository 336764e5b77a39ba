"""A checkpoint's files: where they are, what its JSON says, and which tensors it stores."""

import functools
import io
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open

from .errors import SetupError, one_line
from .options import DTYPES, dtype_name

T = TypeVar("T")

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
STORED_DTYPES = {"F64": "float32", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}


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
                raise SetupError(f"{self.file} has no {key!r}. Restore the file from the original checkpoint.")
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

    def section(self, key: str) -> "Fields":
        return replace(self, values=self.get(key, dict, {}))

    def overlaid(self, other: "Fields") -> "Fields":
        given = {key: value for key, value in other.values.items() if value is not None}
        return replace(self, values=self.values | given)

    def require(self, **supported: object) -> None:
        """Refuses settings that would change the model's arithmetic in a way that the engine does not implement."""
        for key, value in supported.items():
            if self.values.get(key) not in (None, value):
                self.report(
                    SetupError(f"{self.file}: {key} = {self.values[key]!r} is not supported; only {value!r} is.")
                )

    def _instead(self, fault: str, default: T | None) -> T:
        error = SetupError(f"{self.file}: {fault}.")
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


class Checkpoint:
    def __init__(self, name: str) -> None:
        """`name` is a folder or a hub id. Of a hub model only the small files are fetched, until `tensors` is read."""
        self.name = name
        path = Path(name).expanduser()
        self.from_hub = not path.is_dir()
        if path.is_file():
            raise SetupError(f"{name} is a file. Give the folder that holds config.json.")
        if self.from_hub and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise SetupError(f"There is no folder {name}. Give a checkpoint's folder or a hub id.")
        self.folder = self._download(_SMALL_FILES, ignore="*/*") if self.from_hub else path.resolve()

    @functools.cached_property
    def config(self) -> Fields:
        return self.fields("config.json")

    def fetch(self, patterns: list[str]) -> None:
        """Brings further files of a hub model into `folder`. A `*` also matches slashes, so it reaches subfolders."""
        if self.from_hub:
            self._download(patterns, revision=self.folder.name)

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
        if not self.has(file):
            if optional:
                return Fields({}, file)
            raise SetupError(f"{self.name} has no {file}. Copy it from the original checkpoint.")
        return Fields(json_object(self.path(file), lambda: self.read(file)), file)

    @contextmanager
    def plain_copy(self, files: list[str]) -> Iterator[Path]:
        """A folder with those of `files` that exist, in the plain UTF-8 that transformers insists on."""
        with TemporaryDirectory(prefix="vergence-") as folder:
            for file in filter(self.has, files):
                text = json.dumps(self.fields(file).values) if file.endswith(".json") else self.text(file)
                Path(folder, file).write_text(text, encoding="utf-8")
            yield Path(folder)

    def text(self, file: str) -> str:
        try:
            return io.TextIOWrapper(io.BytesIO(self.read(file)), encoding="utf-8-sig").read()
        except (OSError, ValueError) as error:
            raise SetupError(f"{self.path(file)} cannot be read as UTF-8 text: {error}.") from error

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Every stored tensor, from the files' headers."""
        files = self._weight_files()
        self.fetch(files)
        if missing := [file for file in files if not self.has(file)]:
            raise SetupError(
                f"{self.name} lacks {', '.join(missing)}. Download its weights in safetensors form, "
                "or measure speed without them through --random-weights."
            )
        return {tensor.name: tensor for file in files for tensor in read_header(self.path(file))}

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
        return sorted(set(weight_map(self.fields(INDEX)).values()))

    def _download(self, patterns: list[str], revision: str | None = None, ignore: str | None = None) -> Path:
        from huggingface_hub import snapshot_download

        try:
            return Path(
                snapshot_download(self.name, revision=revision, allow_patterns=patterns, ignore_patterns=ignore)
            )
        except Exception as error:  # the hub's client raises its own, httpx's and the file system's
            raise SetupError(
                f"{self.name!r} is not a folder, and the hub did not deliver such a model ({one_line(error)[:160]}). "
                "Check the name and the network; a private model needs `hf auth login`."
            ) from error


def json_object(path: Path, read: Callable[[], bytes]) -> dict[str, Any]:
    try:
        values = json.loads(read())
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"{path} cannot be read as JSON: {error}.") from error
    if not isinstance(values, dict):
        raise SetupError(f"{path} should hold a JSON object.")
    return values


def weight_map(index: Fields) -> dict[str, str]:
    """The file that holds each tensor."""
    files = {name: str(file) for name, file in index.get("weight_map", dict).items()}
    for file in sorted(set(files.values())):
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise SetupError(
                f"{index.file} names {file}, which is outside the checkpoint's folder. Restore the original index."
            )
    return files


def read_header(file: Path) -> list[StoredTensor]:
    try:
        with safe_open(file, "np") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (not a mapping)
            return [StoredTensor(file, name, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()]
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{file} is not a whole safetensors file ({one_line(error)}). Download it again.") from error
