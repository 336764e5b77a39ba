"""Messages on a socket: JSON that names one of our own types, then the raw bytes of its arrays. Never a pickle."""

import dataclasses
import json
import socket
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..inputs import prompt
from ..runtime import protocol

_LENGTH = struct.Struct("<I")
_ARRAY_TYPES = ("uint8", "int32", "int64", "bool", "float32", "float64")


@dataclass(frozen=True)
class Hello:
    """A `torchrun` node offers a rank."""

    rank: int
    secret: str


@dataclass(frozen=True)
class Join:
    ranks: int
    first_device: str  # of each machine: "cpu" or "cuda:N"
    store_host: str
    store_port: int


@dataclass(frozen=True)
class Heartbeat:
    activity: str
    share: float  # of the activity that is done
    orders: int  # messages taken up so far
    collectives: int


@dataclass(frozen=True)
class Failure:
    message: str
    kind: str  # "setup" for a user's mistake, "memory", or "fault"


_TYPES = {
    kind.__name__: kind
    for kind in (Hello, Join, Heartbeat, Failure, prompt.View, prompt.Sound, prompt.Processed, *vars(protocol).values())
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
}


def encode(message: object) -> list[bytes | memoryview]:
    arrays: list[bytes | memoryview] = []

    def describe(value: Any) -> dict[str, Any]:
        if isinstance(value, np.ndarray):
            arrays.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return {"$": "array", "dtype": value.dtype.name, "shape": value.shape}
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"$": type(value).__name__, **fields}

    header = json.dumps(message, default=describe).encode()
    parts = [_LENGTH.pack(len(header)), header, *arrays]
    return parts if sum(map(len, parts)) > 2**20 else [b"".join(parts)]


def send(connection: socket.socket, parts: list[bytes | memoryview]) -> None:
    for part in parts:
        connection.sendall(part)


def receive(connection: socket.socket, longest_header: int = 2**30) -> Any:
    """Raises `EOFError` once the other side has gone, and `ValueError` for anything that is not a message."""

    def build(fields: dict[str, Any]) -> Any:
        kind = fields.pop("$", None)
        if kind == "array" and fields["dtype"] in _ARRAY_TYPES:
            array = np.empty(fields["shape"], fields["dtype"])
            _fill(connection, array.reshape(-1).view(np.uint8).data)
            return array
        return fields if kind is None else _TYPES[kind](**fields)

    (length,) = _LENGTH.unpack(_fill(connection, memoryview(bytearray(_LENGTH.size))))
    if length > longest_header:
        raise ValueError("not a message")
    try:
        return json.loads(bytes(_fill(connection, memoryview(bytearray(length)))), object_hook=build)
    except (KeyError, TypeError, MemoryError) as error:
        raise ValueError("not a message") from error


def _fill(connection: socket.socket, buffer: memoryview) -> memoryview:
    rest = buffer
    while rest:
        if not (count := connection.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return buffer
