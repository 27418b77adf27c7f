"""A small request-and-reply protocol over TCP, by which the driver reaches a capture in a Ray actor.

Ray runs an actor's methods on the threads or the event loop that its engine keeps busy, so a request to save
could wait there for minutes. Here each request gets a connection and a thread of its own:

1. The client sends the server's secret, and then its question.
2. The server sends an empty message as a heartbeat while it works, and then the answer.
3. The client confirms that it has the answer.

Each message is msgpack, preceded by its length.

Invariants:

1. Nothing is decoded before the client has shown the secret, and nothing is ever unpickled.
2. The server undoes a request whose answer is not confirmed. So the driver can safely give up on a frozen
   worker: when that wakes, it releases the calls that it had adopted.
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
from rl_checkpoint.runtime.threads import spawn, spawn_or_raise

_LENGTH = struct.Struct("<Q")
_HEARTBEAT = _LENGTH.pack(0)
_CONFIRMED = b"\1"
_SECRET_BYTES = 32
_MAX_UNAUTHENTICATED = 64
_BACKLOG = 2_048


class ChannelAddress(NamedTuple):
    """Where a server listens, and the secret that a client must show."""

    host: str
    port: int
    secret: bytes


class ChannelReply(NamedTuple):
    """An answer, and the function that undoes the request if the client never confirms the answer."""

    value: Any
    undo: Callable[[], None] = lambda: None


def checked_ports(ports: object) -> range:
    """Checks a user's `ports` argument, and returns the ports to try. Port 0 lets the system choose."""
    if ports is None:
        return range(1)
    if not (isinstance(ports, range) and ports and all(0 < port < 2**16 for port in (ports[0], ports[-1]))):
        raise InvalidValueError(
            f"ports must be a range within 1 to 65535, such as range(20000, 20100), not {checks.shown(ports)}"
        )
    return ports


def serve(host: str, respond: Callable[[Any], ChannelReply], ports: range = range(1)) -> ChannelAddress:
    """Starts a server on the first free one of these ports. It runs for as long as the process lives.

    `respond` is called with each question, in a thread of its own. If no port is free, this raises
    `CheckpointError`.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            secret = secrets.token_bytes(_SECRET_BYTES)
            spawn_or_raise(_Acceptor(listener, secret, respond).run)
            return ChannelAddress(host, listener.getsockname()[1], secret)
    raise CheckpointError(f"no port of {ports} is free on {host}: give a CaptureActor a wider range")


class _Acceptor:
    """Accepts connections, and reads their secrets, all in one thread.

    A connection that has not shown the secret gets no thread, and only a limited number of them are kept. The
    oldest is closed to make room for a new one. So idle connections can neither use up the process's file
    descriptors nor keep the driver out.
    """

    def __init__(
        self, listener: socket.socket, secret: bytes, respond: Callable[[Any], ChannelReply]
    ) -> None:
        self._listener = listener
        self._secret = secret
        self._respond = respond
        self._unauthenticated: dict[socket.socket, tuple[bytearray, Deadline]] = {}
        """For each such connection, the bytes of the secret that it has sent, and when it will be closed."""
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def run(self) -> None:
        while True:
            ready = [key.fileobj for key, _ in self._selector.select(GREETING_TIMEOUT)]
            for connection, (_, deadline) in list(self._unauthenticated.items()):
                if connection in ready:
                    self._read_secret(connection)
                elif deadline.expired:
                    self._unregister(connection).close()
            if self._listener in ready:
                self._accept()

    def _accept(self) -> None:
        try:
            connection = self._listener.accept()[0]
        # The process may be out of file descriptors for a moment.
        except OSError:
            Clock().sleep(Clock.poll)
            return
        if len(self._unauthenticated) == _MAX_UNAUTHENTICATED:
            self._unregister(next(iter(self._unauthenticated))).close()
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ)
        self._unauthenticated[connection] = bytearray(), Deadline(Clock(), GREETING_TIMEOUT)

    def _read_secret(self, connection: socket.socket) -> None:
        shown = self._unauthenticated[connection][0]
        more = b""
        with suppress(OSError):
            more = connection.recv(_SECRET_BYTES - len(shown))
        shown += more
        if hmac.compare_digest(shown, self._secret):
            if spawn(_serve_request, self._unregister(connection), self._respond).failed:
                # No thread could be started for the request, so the client must not be left waiting.
                connection.close()
        elif not more or len(shown) == _SECRET_BYTES:
            self._unregister(connection).close()

    def _unregister(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._unauthenticated[connection]
        return connection


def _serve_request(connection: socket.socket, respond: Callable[[Any], ChannelReply]) -> None:
    """Answers the question of a client that has shown the secret."""
    with connection, suppress(OSError):
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        work = spawn(respond, codec.unpack(_receive_message(connection)))
        confirmed = False
        try:
            while not work.wait(Deadline(Clock(), HEARTBEAT_EVERY)):
                connection.sendall(_HEARTBEAT)
            connection.sendall(_message(work.result().value))
            confirmed = _receive(connection, 1) == _CONFIRMED
        finally:
            if not confirmed:
                work.result().undo()


def ask(address: ChannelAddress, question: Any, silence: float, deadline: Deadline) -> Any:
    """Sends a question, and returns the answer.

    It raises `OSError` if the connection fails, after `silence` seconds without a heartbeat, or at the
    deadline.
    """

    def timeout() -> float:
        # The timeout is never zero, so that an answer which has already arrived counts, however late it is
        # read.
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
