"""A stand-in for a plain completions server, to inject faults. It counts upward from the prompt's last id."""

import json
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

END = 99


def event(body):
    return f"data: {json.dumps(body)}\n\n".encode()


def chunk(ids, finish_reason=None, count=None):
    logprobs = {"token_logprobs": [-token / 128 for token in ids]} if ids else None
    choice = {"text": "", "token_ids": ids, "logprobs": logprobs, "finish_reason": finish_reason}
    return event({"choices": [choice], "usage": count and {"completion_tokens": count}})


def events(body):
    """A token an event. The finish comes in one of its own."""
    first = body["prompt"][-1] + 1
    for token in range(first, first + body.get("max_tokens", 16)):
        yield chunk([token])
        if token == END:
            break
    yield chunk([], "stop" if token == END else "length")
    yield event({"choices": [], "usage": {}}) + b"data: [DONE]\n\n"


def after(count, *tail):
    """A fault: that many events, and then `tail`."""
    return lambda body: [*list(events(body))[:count], *tail]


class Server(ThreadingHTTPServer):
    """Each request takes the next of `faults`: `(status, text)`, or what stands in for `events`."""

    request_queue_size = 64

    def __init__(self, route="/v1/completions"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.route = route
        self.faults, self.requests, self.headers, self.aborted = [], [], [], []
        self.context_length = self.listing = None
        self.paths = []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # An engine that closes hangs up on its poll.
            super().handle_error(request, address)

    def stall(self, count):
        def fault(body):
            yield from after(count)(body)
            self.closing.wait()

        return fault

    @property
    def prompts(self):
        return [body["prompt"] for body in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.listing:
            self.answer(*self.server.listing)
        elif self.server.context_length is None:
            self.send_error(501)
        else:
            self.answer(200, json.dumps({"data": [{"id": "m", "max_model_len": self.server.context_length}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        self.server.paths.append(self.path)
        if self.path.endswith("/abort_request"):
            self.server.aborted.append(body["rid"])
            return self.answer(200, "")
        self.server.requests.append(body)
        self.server.headers.append(self.headers)
        try:
            fault = self.server.faults.pop(0)
        except IndexError:
            fault = events
        if self.path != self.server.route:
            fault = (404, "")
        if isinstance(fault, tuple):
            return self.answer(*fault)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with suppress(ConnectionError):
            for data in fault(body):
                self.wfile.write(data)

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass
