"""The exception by which any part of the gateway ends a client's request with an HTTP error.

`GatewayServer` catches `HTTPStatusError`, and sends the client the reply that the error carries. That reply
is either an upstream inference server's, which is passed on unchanged, or the gateway's own, which `refusal`
makes.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from rl_checkpoint.wire.client import HttpReply

ERROR_TYPE = "rl_checkpoint"
"""The `type` in the gateway's own error replies, which tells them from an upstream's."""
_UNSUPPORTED = (400, 404, 405, 422, 501)


class HTTPStatusError(Exception):
    """Ends a client's request with an error reply.

    Attributes:
        answer: The reply's status, headers and body.
        from_gateway: Whether the gateway made the reply. Otherwise an upstream did.
        came_in_stream: Whether the upstream sent the error as an event of a stream, after the status 200.
    """

    def __init__(self, answer: HttpReply, from_gateway: bool = False, came_in_stream: bool = False) -> None:
        # Pickle rebuilds an exception from these arguments, and on Ray this one passes between processes.
        super().__init__(answer, from_gateway, came_in_stream)
        self.answer = answer
        self.from_gateway = from_gateway
        self.came_in_stream = came_in_stream


def error_answer(status: int, message: str) -> HttpReply:
    """Returns an error reply in OpenAI's format, so that OpenAI's clients show the message."""
    return HttpReply.of({"error": {"message": message, "type": ERROR_TYPE, "code": status}}, status)


def refusal(status: int, message: str) -> HTTPStatusError:
    """Returns the error to raise when the gateway itself refuses or fails a request."""
    return HTTPStatusError(error_answer(status, message), from_gateway=True)


@contextmanager
def suppress_unsupported(*other_statuses: int) -> Iterator[None]:
    """Suppresses an upstream's reply that it does not support a route or an option.

    Such a refusal is the same for every client and every try, so the caller can fall back to a default and
    cache that. Any other error, such as a wrong key or an overload, is raised.

    Args:
        other_statuses: Further statuses that mean "not supported" on the caller's route.
    """
    try:
        yield
    except HTTPStatusError as error:
        if error.from_gateway or error.answer.status not in _UNSUPPORTED + other_statuses:
            raise
