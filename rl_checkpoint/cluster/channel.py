"""Questions and answers over TCP, one on each connection.

Ray runs an actor's methods on the threads or the event loop that its engine keeps busy, so a cut
cannot come that way. It comes here, to a thread of its own.

Invariant: nothing is decoded before the asker has shown the secret, and nothing is ever unpickled.
Calls that were adopted are released again unless the asker confirms the answer, so that giving up on a
frozen process is safe.
"""

import errno
import hmac
import secrets
import selectors
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from rl_checkpoint.config import GREETING_TIMEOUT, HEARTBEAT_EVERY
from rl_checkpoint.errors import CheckpointError, InvalidValueError
from rl_checkpoint.format import codec
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import spawn, spawn_or_raise

_LENGTH = struct.Struct("<Q")
_STILL_WORKING = _LENGTH.pack(0)
_CONFIRMED = b"\1"
_SECRET_BYTES = 32
_MAX_STRANGERS = 64
_BACKLOG = 2_048


class Address(NamedTuple):
    """Where a channel listens, and what it must be shown."""

    host: str
    port: int
    secret: bytes


class Answer(NamedTuple):
    """A reply, and what takes its effects back if the asker never confirms it."""

    value: Any
    undo: Callable[[], None] = lambda: None


def checked_ports(ports: object) -> range:
    """The ports to try. Port 0 lets the system choose."""
    if ports is None:
        return range(1)
    if not (isinstance(ports, range) and ports and all(0 < port < 2**16 for port in (ports[0], ports[-1]))):
        raise InvalidValueError(
            f"ports must be a range within 1 to 65535, such as range(20000, 20100), not {checks.shown(ports)}"
        )
    return ports


def serve(host: str, respond: Callable[[Any], Answer], ports: range = range(1)) -> Address:
    """Answer questions on the first free one of these ports, for as long as the process lives."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            secret = secrets.token_bytes(_SECRET_BYTES)
            spawn_or_raise(_Greeter(listener, secret, respond).run)
            return Address(host, listener.getsockname()[1], secret)
    raise CheckpointError(f"no port of {ports} is free on {host}: give a CaptureActor a wider range")


class _Greeter:
    """Accepts connections, and reads their secrets in one thread.

    A connection that has not shown the secret gets no thread, and only so many are kept. The oldest makes
    room for the next, so idle connections can neither use up the process's descriptors nor keep others out.
    """

    def __init__(self, listener: socket.socket, secret: bytes, respond: Callable[[Any], Answer]) -> None:
        self._listener, self._secret, self._respond = listener, secret, respond
        self._strangers: dict[socket.socket, tuple[bytearray, Deadline]] = {}
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def run(self) -> None:
        while True:
            ready = [key.fileobj for key, _ in self._selector.select(GREETING_TIMEOUT)]
            for connection, (_, deadline) in list(self._strangers.items()):
                if connection in ready:
                    self._read(connection)
                elif deadline.expired:
                    self._dismiss(connection).close()
            if self._listener in ready:
                self._accept()

    def _accept(self) -> None:
        try:
            connection = self._listener.accept()[0]
        except OSError:  # The process may be out of descriptors, which can pass.
            Clock().sleep(Clock.poll)
            return
        if len(self._strangers) == _MAX_STRANGERS:
            self._dismiss(next(iter(self._strangers))).close()
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ)
        self._strangers[connection] = bytearray(), Deadline(Clock(), GREETING_TIMEOUT)

    def _read(self, connection: socket.socket) -> None:
        shown, more = self._strangers[connection][0], b""
        with suppress(OSError):
            more = connection.recv(_SECRET_BYTES - len(shown))
        shown += more
        if hmac.compare_digest(shown, self._secret):
            if spawn(_converse, self._dismiss(connection), self._respond).failed:
                connection.close()  # There is no thread for it, and the asker must not wait.
        elif not more or len(shown) == _SECRET_BYTES:
            self._dismiss(connection).close()

    def _dismiss(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._strangers[connection]
        return connection


def _converse(connection: socket.socket, respond: Callable[[Any], Answer]) -> None:
    with connection, suppress(OSError):
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        work = spawn(respond, codec.unpack(_receive_message(connection)))
        confirmed = False
        try:
            while not work.wait(Deadline(Clock(), HEARTBEAT_EVERY)):
                connection.sendall(_STILL_WORKING)
            connection.sendall(_message(work.result().value))
            confirmed = _receive(connection, 1) == _CONFIRMED
        finally:
            if not confirmed:
                work.result().undo()


def ask(address: Address, question: Any, silence: float, deadline: Deadline) -> Any:
    """The answer. Raises `OSError` after `silence` seconds without a sign of life, or at the deadline."""

    def timeout() -> float:
        # It is never zero, so that an answer which has already arrived counts, however late we read it.
        return min(silence, threading.TIMEOUT_MAX, max(deadline.remaining, 1e-3))

    with socket.create_connection((address.host, address.port), timeout()) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(address.secret + _message(question))
        while not (answer := _receive_message(connection)):
            connection.settimeout(timeout())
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
