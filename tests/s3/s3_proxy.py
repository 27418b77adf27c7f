"""An HTTP proxy on loopback that records S3 requests, injects faults, and counts round trips."""

import re
import socket
import struct
import threading
from collections import Counter
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from waiting import outcome, until

from rl_checkpoint import config
from rl_checkpoint.runtime.threads import spawn


@dataclass
class Fault:
    """`action` is a reply's status, "drop reply", "reset", "cut body", "hang" or "ignore condition".

    A float delays the request by that many seconds. A "late cut" stalls in the body first.
    """

    action: int | float | str
    method: str
    path: str
    times: float
    fired: int = 0


def kind_of(method, path):
    """Such as "PUT state" or "LIST manifests". The store must lie directly under its bucket."""
    if listed := re.search(r"prefix=[^/&]+/([^/&]*)", path := unquote(path)):
        return f"LIST {listed[1]}"
    return " ".join([method, *path.split("/")[3:4]])


class Proxy(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults = [], []
        self.lock, self.stopped = threading.Lock(), threading.Event()
        self._held, self._gate = [], None

    def inject(self, action, method="", path="", times=float("inf")):
        """For requests of that method, with `path` in their target."""
        self.faults.append(Fault(action, method, path, times))
        return self.faults[-1]

    def in_rounds(self, rounds, operation):
        """The operation's result, if it needs no round trips but these. Each counts its requests by kind.

        No request is answered until all of its round have come, and none after the last round. So an
        operation that needs one more round trip is stuck, however fast or slow the machine is.
        """
        self._gate = threading.Event()
        try:
            task = spawn(operation)
            for expected in map(Counter, rounds):
                with suppress(AssertionError):  # The comparison below says more.
                    until(lambda wanted=expected: len(self._held) >= wanted.total() or task.done)
                assert self._let_through(threading.Event()) == expected
            return outcome(task)
        finally:
            self._let_through(None)

    def _let_through(self, next_gate):
        with self.lock:
            held, self._held = self._held, []
            self._gate.set()
            self._gate = next_gate
        return Counter(held)

    def wait_for_its_round(self, method, path):
        with self.lock:
            if gate := self._gate:
                self._held.append(kind_of(method, path))
        if gate:
            gate.wait()

    def action_for(self, method, path):
        with self.lock:
            self.requests.append((method, path))
            for fault in self.faults:
                if fault.method in ("", method) and fault.path in path and fault.fired < fault.times:
                    fault.fired += 1
                    return fault.action
        return None


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.wait_for_its_round(self.command, self.path)
        action = self.server.action_for(self.command, self.path)
        if isinstance(action, int):
            code = b"NotImplemented" if action == 501 else b"Injected"
            error = b"<Error><Code>%b</Code><Message>a fault</Message><Echo>token</Echo></Error>" % code
            self.answer(action, [("Content-Length", len(error))], error)
        elif action == "late cut":
            status, headers, reply = self.forward(body)
            self.answer(status, headers, reply[: len(reply) // 2])
            self.server.stopped.wait(2 * config.CLOUD_RETRY_TIMEOUT)
        elif action == "hang":
            self.server.stopped.wait()
        elif action == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        else:
            if isinstance(action, float):
                self.server.stopped.wait(action)
            if action == "ignore condition":
                # The header is signed, so it cannot be taken out. An overwrite's reply is made up instead.
                status, headers, reply = self.forward(body)
                if status == 412:
                    status, headers, reply = 200, [("ETag", '"0"'), ("Content-Length", 0)], b""
            else:
                status, headers, reply = self.forward(body)
            if action != "drop reply":
                self.answer(status, headers, reply[: len(reply) // 2] if action == "cut body" else reply)

    def forward(self, body):
        with closing(HTTPConnection("127.0.0.1", self.server.upstream, timeout=30)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            headers = [header for header in reply.getheaders() if header[0] != "Transfer-Encoding"]
            return reply.status, headers, reply.read()

    def answer(self, status, headers, body):
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def proxy_to(port):
    with Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.stopped.set()
            proxy.shutdown()
