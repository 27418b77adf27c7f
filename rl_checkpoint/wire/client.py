"""The one HTTP client for inference servers: whole messages, streams, and which errors a retry may fix."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec
from yarl import URL

from rl_checkpoint import config
from rl_checkpoint.errors import EngineError, InvalidValueError, TransientError
from rl_checkpoint.runtime import checks, versions
from rl_checkpoint.wire.streams import ErrorEventError, Json, Piece, Stream, joined, parsing

versions.check("aiohttp")

Headers = Sequence[tuple[str, str]]

BROKEN = (aiohttp.ClientError, TimeoutError)
JSON_TYPE = [("Content-Type", "application/json")]
# These describe one connection, or a body's encoding, which aiohttp has undone.
_NOT_PASSED_ON = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host"),
    *("proxy-authenticate", "proxy-authorization", "content-length", "content-encoding", "accept-encoding"),
}
_MAX_EVENT_BYTES = 2**26
_LARGE_BODY_BYTES = 2**14
_SHOWN_CHARACTERS = 400
_MAX_URL_CHARACTERS = 1_024


class Message(NamedTuple):
    """A request. `target` is its path and query, as they were sent."""

    method: str
    target: str
    headers: Headers
    body: bytes
    value: Json | None = None
    """It is sent in the place of `body`. It may hold arrays, and is encoded anew for each try, so that a
    running request keeps no second copy of its prompt."""

    @classmethod
    def of(cls, path: str, body: Json | None, headers: Headers) -> Self:
        """A POST of the body as JSON, or a GET if there is none."""
        if body is None:
            return cls("GET", path, headers, b"")
        return cls("POST", path, [*headers, *JSON_TYPE], b"", body)


class Answer(NamedTuple):
    """A whole reply. It is a plain value, so that it can pass between processes."""

    status: int
    headers: Headers
    body: bytes

    @classmethod
    async def read(cls, response: aiohttp.ClientResponse) -> Self:
        async with response:
            return cls(response.status, passed_on(response.headers.items()), await response.read())

    @classmethod
    def of(cls, value: Any, status: int = 200) -> Self:
        return cls(status, JSON_TYPE, encoded(value))


class RefusedError(EngineError):
    """The server has answered with an error that a retry would not fix."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def open_session(keepalive: float = config.UPSTREAM_KEEPALIVE) -> aiohttp.ClientSession:
    """It keeps no cookies, since it may serve many clients. It uses no proxy, and limits no connections."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=keepalive),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )


async def send(
    session: aiohttp.ClientSession, root: str, message: Message, silence: float | None = None
) -> aiohttp.ClientResponse:
    """It fails after `silence` seconds without data. No redirect is followed, so it talks to `root` alone."""
    data: bytes | AsyncIterator[bytes] = message.body if message.value is None else encoded(message.value)
    headers = message.headers
    if isinstance(data, bytes) and len(data) > _LARGE_BODY_BYTES:  # aiohttp would keep it until the response.
        headers, data = [*headers, ("Content-Length", str(len(data)))], _given_once([data])
    return await session.request(
        message.method,
        URL(root + message.target, encoded=True),
        data=data or None,
        headers=headers,
        timeout=aiohttp.ClientTimeout(sock_connect=config.SERVER_CONNECT_TIMEOUT, sock_read=silence),
        allow_redirects=False,
    )


async def _given_once(bodies: list[bytes]) -> AsyncIterator[bytes]:
    yield bodies.pop()


async def read_pieces(response: aiohttp.ClientResponse, stream: Stream) -> AsyncGenerator[Piece, None]:
    """Yields a piece for all events of one read, so a busy reader spends less on each token.

    The last piece waits for the end of the stream, which has the final count and frees the connection. So
    does one that reaches the limit, since a later event may say that its last token is an end token.
    """
    if response.content_type in ("application/json", "text/html"):
        raise EngineError(f"the server answered with {response.content_type}, not with a stream")
    unread = b""
    pieces: list[Piece] = []
    try:
        async for data in response.content.iter_any():
            *lines, unread = (unread + data).split(b"\n")
            if len(unread) > _MAX_EVENT_BYTES:
                raise EngineError("the server sent an event without an end")
            for line in lines:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    with parsing():
                        pieces.append(stream.read(_event(line[5:])))
            if pieces and not (stream.is_over or stream.count == stream.limit):
                piece, pieces = joined(pieces), []
                yield piece
        if not stream.is_over:
            raise aiohttp.ClientPayloadError("the stream ended before the call did")
    except (EngineError, *BROKEN) as error:
        has_ended = any(piece.ends for piece in pieces)
        if isinstance(error, EngineError) or not has_ended:
            if pieces and not has_ended:  # The tokens before the fault stand.
                yield joined(pieces)
            raise
    yield joined(pieces)


def _event(payload: bytes) -> Json:
    if (event := json_object(payload)) is None:
        with suppress(ValueError, RecursionError):  # Python's own writer puts NaN and Infinity into JSON.
            event = json.loads(payload)
    if not isinstance(event, dict):
        raise TransientError("the server sent an event that is not a JSON object")
    if is_error(event):
        raise ErrorEventError(event)
    return event


def is_error(event: Json) -> bool:
    return bool(event.get("error")) or event.get("object") == "error"


class Client:
    """Our own requests to the server at `root`. `credential` is the value of their Authorization header.

    Its methods raise `TransientError` where a retry may help, and otherwise another `EngineError`.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        root: str,
        credential: str = "",
        silence: float = config.SERVER_SILENCE_TIMEOUT,
    ) -> None:
        self.session = session
        self.root = root
        self._credential = credential
        self._silence = silence
        self.hang_ups_noticed_at = 0.0
        """When the server will have noticed the end of the requests that we could not abort, in loop time."""

    async def send(self, path: str, body: Json | None, headers: Headers = ()) -> aiohttp.ClientResponse:
        headers = [*headers, ("Authorization", self._credential)] if self._credential else headers
        return await send(self.session, self.root, Message.of(path, body, headers), self._silence)

    async def answer(self, path: str, body: Json | None = None, headers: Headers = ()) -> Answer:
        with self.failing(path):
            return await Answer.read(await self.send(path, body, headers))

    async def json(self, path: str, body: Json, headers: Headers = ()) -> Json:
        """The reply to a POST. It is empty if it is no JSON object."""
        if (answer := await self.answer(path, body, headers)).status != 200:
            raise self.failure(path, answer)
        return json_object(answer.body) or {}

    async def page(self, path: str) -> Json:
        """A page that describes the server. It is empty if the server has no such page."""
        return self.page_of(path, await self.answer(path))

    def page_of(self, path: str, answer: Answer) -> Json:
        if answer.status in (429, 502, 503, 504):
            raise self.failure(path, answer)
        return (answer.status == 200 and json_object(answer.body)) or {}

    async def pieces(self, stream: Stream, headers: Headers = ()) -> AsyncGenerator[Piece, None]:
        """Sends a streamed request. If the caller stops early, the request ends on the server too."""
        response = None
        with self.failing(stream.path):
            try:
                response = await self.send(stream.path, stream.body, headers)
                if response.status != 200:
                    raise self.failure(stream.path, await Answer.read(response))
                async with aclosing(read_pieces(response, stream)) as pieces:
                    async for piece in pieces:
                        yield piece
            except (GeneratorExit, asyncio.CancelledError):
                await self.abort(stream, response)
                raise
            finally:
                if response is not None:
                    response.release()

    async def whole(self, stream: Stream) -> Piece:
        """The whole answer to a streamed request."""
        async with aclosing(self.pieces(stream)) as pieces:
            whole = joined([piece async for piece in pieces])
        if stream.ending(whole.fields)[0] not in ("stop", "length"):
            raise TransientError("the server has aborted a probe")
        return whole

    async def abort(self, stream: Stream, response: aiohttp.ClientResponse | None = None) -> None:
        """Hanging up ends a request on vLLM at once. SGLang would go on for seconds, so it is told."""
        if stream.abort and not stream.is_over and not self.session.closed:
            try:
                async with asyncio.timeout(config.SERVER_CONNECT_TIMEOUT):
                    await self.json(*stream.abort)
                    while response is not None and await response.content.readany():
                        pass
            except (EngineError, *BROKEN):
                self.hang_ups_noticed_at = asyncio.get_running_loop().time() + config.SERVER_HANG_UP_DELAY

    @contextmanager
    def failing(self, path: str) -> Iterator[None]:
        """Turns a broken connection, and an error inside a stream, into our own errors."""
        try:
            yield
        except ErrorEventError as error:
            raise self.failure(path, Answer.of(error.event, error.status)) from None
        except BROKEN as error:
            cause = self._shown(str(error) or type(error).__name__)
            raise TransientError(f"{self.root}{path}: {cause}") from None

    def failure(self, path: str, answer: Answer) -> EngineError:
        error = (body := json_object(answer.body) or {}).get("error") or body
        text = error.get("message") if isinstance(error, dict) else error
        cause = self._shown(str(text or answer.body.decode(errors="replace")))
        message = f"{self.root}{path} answered {answer.status}: {cause}"
        if answer.status >= 500 or answer.status in (408, 429):
            return TransientError(message)
        return RefusedError(message, answer.status)

    def _shown(self, text: str) -> str:
        """Shortens text for an error message, and masks the API key, which a server may echo."""
        key = self._credential.removeprefix("Bearer ")
        return " ".join((text.replace(key, "***") if key else text).split())[:_SHOWN_CHARACTERS]


def passed_on(headers: Iterable[tuple[str, str]]) -> Headers:
    """The headers without those of one connection, which include any that `Connection` names."""
    pairs = [(str(name), value) for name, value in headers]
    named = ",".join(value for name, value in pairs if name.lower() == "connection")
    dropped = _NOT_PASSED_ON | {name.strip() for name in named.lower().split(",")}
    return [pair for pair in pairs if pair[0].lower() not in dropped]


def header(headers: Headers, name: str) -> str:
    """The value of the header whose lower-case name is `name`. It is empty if there is none."""
    return next((value for given, value in headers if given.lower() == name), "")


def for_any_client(headers: Headers) -> Headers:
    """A reply's headers, without those that are meant only for the client that got it."""
    return [pair for pair in headers if not pair[0].lower().startswith(("set-cookie", "access-control-"))]


def encoded(value: Any, order: Literal["sorted"] | None = None) -> bytes:
    """As JSON. The value may hold NumPy arrays."""
    return msgspec.json.encode(value, enc_hook=lambda array: array.tolist(), order=order)


def json_object(data: bytes) -> Json | None:
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def checked_url(
    url: str, example: str = "http://localhost:8000/v1", key: str = "OPENAI_API_KEY", *, is_root: bool = False
) -> str:
    try:
        parts = urlsplit(checks.name("the server's URL", url))
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        usable = usable and url.isprintable() and " " not in url and len(url) <= _MAX_URL_CHARACTERS
    except ValueError:
        usable = False
    if not usable or parts.username is not None or parts.query or parts.fragment:
        raise InvalidValueError(f"the server's URL must be like {example}; a key goes in {key}")
    if is_root and url.rstrip("/").endswith("/v1"):
        raise InvalidValueError(f"an upstream is a server's root: leave /v1 off {url}")
    return url.rstrip("/")
