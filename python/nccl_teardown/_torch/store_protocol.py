"""The requests that a TCPStore's server takes, as bytes. Both of torch's servers speak this."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Read = Callable[[int], bytes]  # Returns exactly so many bytes.

_VALIDATE, _SET, _COMPARE_SET, _ADD, _CHECK, _WAIT = 0, 1, 2, 4, 5, 6
_DELETE, APPEND, _CANCEL_WAIT, _PING, _BARRIER = 8, 9, 12, 13, 18
_MAGIC, _NONCE = struct.pack("=I", 0x3C85F7CE), b"ping"
_LONGEST_VALUE = 1 << 30  # Far above the evidence of 16,384 ranks.
WOKEN, _CANCELLED = b"\0", b"\1"


class Request(NamedTuple):
    data: bytes
    parse: Callable[[Read], Any]
    is_repeatable: bool = True  # Whether making it twice does no harm.


def _texts(*texts: str) -> bytes:
    return b"".join(struct.pack("=Q", len(data)) + data for data in map(str.encode, texts))


def _number(read: Read) -> int:
    return int(struct.unpack("=q", read(8))[0])


def _value(read: Read) -> bytes:
    if not 0 <= (length := _number(read)) <= _LONGEST_VALUE:
        raise ConnectionError("the answer is not a TCPStore's")
    return read(length)


def _echo(read: Read) -> None:
    if read(len(_NONCE)) != _NONCE:
        raise ConnectionError("the answer is not a TCPStore's")


def _cancelled(read: Read) -> None:
    while (answer := read(1)) != _CANCELLED:
        if answer != WOKEN:
            raise ConnectionError("the answer is not a TCPStore's")


PING = Request(bytes([_PING]) + _NONCE, _echo)
HELLO = Request(bytes([_VALIDATE]) + _MAGIC + PING.data, _echo)
CANCEL_WAITS = Request(bytes([_CANCEL_WAIT]), _cancelled)


def put(key: str, value: str) -> Request:
    """The server does not answer this or `append`, so a ping follows."""
    return Request(bytes([_SET]) + _texts(key, value) + PING.data, _echo)


def append(key: str, text: str) -> Request:
    return Request(bytes([APPEND]) + _texts(key, text) + PING.data, _echo, is_repeatable=False)


def compare_set(key: str, expected: str, value: str) -> Request:
    return Request(bytes([_COMPARE_SET]) + _texts(key, expected, value), _value)


def add(key: str, amount: int) -> Request:
    return Request(bytes([_ADD]) + _texts(key) + struct.pack("=q", amount), _number, not amount)


def check(keys: Sequence[str]) -> Request:
    data = struct.pack("=BQ", _CHECK, len(keys)) + _texts(*keys)
    return Request(data, lambda read: read(1) == b"\0")


def delete(key: str) -> Request:
    return Request(bytes([_DELETE]) + _texts(key), _number)


def barrier(key: str, ranks: int) -> bytes:
    """For the benchmark to compare with. The answer is WOKEN."""
    return bytes([_BARRIER]) + _texts(key) + struct.pack("=q", ranks)


def wait(key: str) -> bytes:
    """The answer is WOKEN, once the key exists. After several of these on one connection, the first
    key to exist brings it."""
    return struct.pack("=BQ", _WAIT, 1) + _texts(key)
