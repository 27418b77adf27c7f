"""Whole HTTP messages as plain values, so that they can pass between processes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import aiohttp
import msgspec

from rl_checkpoint.gateway.settings import KEY_HEADER

Headers = list[tuple[str, str]]
Json = dict[str, Any]

JSON_TYPE = [("Content-Type", "application/json")]
# These describe one connection, or a body's encoding, which aiohttp has undone.
_NOT_PASSED_ON = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host"),
    *("proxy-authenticate", "proxy-authorization", "content-length", "content-encoding", "accept-encoding"),
    KEY_HEADER.lower(),
}


class Message(NamedTuple):
    """A request. `target` is its path and query, as they were sent."""

    method: str
    target: str
    headers: Headers
    body: bytes


class Answer(NamedTuple):
    """A reply."""

    status: int
    headers: Headers
    body: bytes

    @classmethod
    async def read(cls, response: aiohttp.ClientResponse) -> "Answer":
        async with response:
            return cls(response.status, passed_on(response.headers.items()), await response.read())

    @classmethod
    def of(cls, value: Any, status: int = 200) -> "Answer":
        return cls(status, JSON_TYPE, msgspec.json.encode(value))

    @classmethod
    def error(cls, status: int, message: str) -> "Answer":
        """An error of the gateway's own, in the form that OpenAI's clients show."""
        return cls.of({"error": {"message": message, "type": "rl_checkpoint", "code": status}}, status)


class AnswerError(Exception):
    """Ends a request with this answer, which is an upstream's or our own."""

    def __init__(self, answer: Answer, is_ours: bool = False) -> None:
        super().__init__(answer, is_ours)
        self.answer, self.is_ours = answer, is_ours


def refusal(status: int, message: str) -> AnswerError:
    return AnswerError(Answer.error(status, message), is_ours=True)


def passed_on(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(str(name), value) for name, value in headers if name.lower() not in _NOT_PASSED_ON]


def json_object(data: bytes) -> Json | None:
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
