"""Questions and answers over TCP, one on each connection.

Ray runs an actor's methods on the threads or the event loop that its engine keeps busy, so a cut
cannot come that way. It comes here, to a thread of its own.

Invariant: nothing is decoded before the asker has shown the secret, and nothing is ever unpickled.
An answer that the asker does not confirm is undone, so that giving up on a frozen process is safe.
"""

import hmac
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from rl_checkpoint.format import codec
from rl_checkpoint.runtime.threads import in_thread

_LENGTH = struct.Struct("<Q")
_STILL_WORKING = _LENGTH.pack(0)
_CONFIRMED = b"\1"
_HEARTBEAT = 0.2
_SECRET_BYTES = 32
_GREETING_PATIENCE = 10.0


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes


class Answer(NamedTuple):
    value: Any
    undo: Callable[[], None] = lambda: None


def serve(host: str, respond: Callable[[Any], Answer]) -> Address:
    """Answer questions on a free port of `host`, for as long as the process lives."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    secret = secrets.token_bytes(_SECRET_BYTES)

    def accept() -> None:
        while True:
            try:
                in_thread(_converse, listener.accept()[0], secret, respond)
            except (OSError, RuntimeError):  # Out of descriptors or threads, which may pass.
                time.sleep(_HEARTBEAT)

    threading.Thread(target=accept, name="rl-checkpoint-channel", daemon=True).start()
    return Address(host, listener.getsockname()[1], secret)


def _converse(connection: socket.socket, secret: bytes, respond: Callable[[Any], Answer]) -> None:
    with connection, suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_GREETING_PATIENCE)
        if not hmac.compare_digest(_receive(connection, len(secret)), secret):
            return
        connection.settimeout(None)
        work = in_thread(respond, codec.unpack(_receive_message(connection)))
        confirmed = False
        try:
            while True:
                with suppress(TimeoutError):
                    answer = work.result(_HEARTBEAT)
                    break
                connection.sendall(_STILL_WORKING)
            connection.sendall(_message(answer.value))
            confirmed = _receive(connection, 1) == _CONFIRMED
        finally:
            if not confirmed:
                work.result().undo()


def ask(address: Address, question: Any, silence: float, deadline: float) -> Any:
    """The answer. Raises `OSError` after `silence` seconds without a sign of life, or at `deadline`."""

    def patience() -> float:
        return min(silence, threading.TIMEOUT_MAX, max(deadline - time.monotonic(), 1e-3))

    with socket.create_connection((address.host, address.port), patience()) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(address.secret + _message(question))
        while not (answer := _receive_message(connection)):
            connection.settimeout(patience())  # An answer that is already here counts, however late we look.
        connection.sendall(_CONFIRMED)
    return codec.unpack(answer)


def _message(value: Any) -> bytes:
    packed = codec.pack(value)
    return _LENGTH.pack(len(packed)) + packed


def _receive_message(connection: socket.socket) -> bytearray:
    return _receive(connection, *_LENGTH.unpack(_receive(connection, _LENGTH.size)))


def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return data
