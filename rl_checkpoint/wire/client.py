"""The HTTP client for inference servers: whole replies, streams, and which errors a retry may fix.

The functions send a request exactly as it is given, which the gateway needs to forward its clients' requests.
`ServerClient` builds on them for requests of our own.
"""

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
"""What aiohttp raises when a connection fails or goes silent."""
JSON_TYPE = [("Content-Type", "application/json")]
# These headers describe one connection, or a body's encoding, which aiohttp has already undone.
_NOT_PASSED_ON = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host"),
    *("proxy-authenticate", "proxy-authorization", "content-length", "content-encoding", "accept-encoding"),
}
_MAX_EVENT_BYTES = 2**26
_LARGE_BODY_BYTES = 2**14
_SHOWN_CHARACTERS = 400
_MAX_URL_CHARACTERS = 1_024


class HttpRequest(NamedTuple):
    """An HTTP request. `target` is its path and query, as they were sent."""

    method: str
    target: str
    headers: Headers
    body: bytes
    value: Json | None = None
    """A JSON value to send in place of `body`.

    It may hold NumPy arrays. It is encoded anew for each try, so that a running request keeps no second copy
    of its prompt.
    """

    @classmethod
    def of(cls, path: str, body: Json | None, headers: Headers) -> Self:
        """Makes a POST of `body` as JSON, or a GET if there is no body."""
        if body is None:
            return cls("GET", path, headers, b"")
        return cls("POST", path, [*headers, *JSON_TYPE], b"", body)


class HttpReply(NamedTuple):
    """A whole HTTP reply. It is a plain value, so that it can pass between processes."""

    status: int
    headers: Headers
    body: bytes

    @classmethod
    async def read(cls, response: aiohttp.ClientResponse) -> Self:
        """Reads a response to its end, and drops the headers that belong to its connection."""
        async with response:
            return cls(response.status, passed_on(response.headers.items()), await response.read())

    @classmethod
    def of(cls, value: Any, status: int = 200) -> Self:
        """Makes a reply whose body is `value` as JSON."""
        return cls(status, JSON_TYPE, encoded(value))


class RefusedError(EngineError):
    """The server has answered with an error that a retry would not fix."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def open_session(keepalive: float = config.UPSTREAM_KEEPALIVE) -> aiohttp.ClientSession:
    """Opens a session with no limit on connections and no proxy.

    The session keeps no cookies, because the gateway uses one session for all its clients.
    """
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=keepalive),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )


async def send(
    session: aiohttp.ClientSession, root: str, message: HttpRequest, silence: float | None = None
) -> aiohttp.ClientResponse:
    """Sends a request to the server at `root`, and returns the response once its headers have come.

    Reading fails after `silence` seconds without data. Redirects are not followed, so no other host is
    contacted.
    """
    data: bytes | AsyncIterator[bytes] = message.body if message.value is None else encoded(message.value)
    headers = message.headers
    # aiohttp keeps a plain body until the response ends. A generator lets a large one be freed once sent.
    if isinstance(data, bytes) and len(data) > _LARGE_BODY_BYTES:
        headers = [*headers, ("Content-Length", str(len(data)))]
        data = _given_once([data])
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
    """Parses a response of server-sent events, and yields its tokens.

    All events of one socket read become one piece, so a reader that falls behind spends less on each token.
    The last piece waits for the end of the stream, which has the final token count and frees the connection.
    So does a piece that reaches the token limit, because a later event may say that its last token is an end
    token.

    Raises `EngineError` for a malformed stream or an error event, and one of `BROKEN` if the stream breaks
    off.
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
                piece = joined(pieces)
                pieces = []
                yield piece
        if not stream.is_over:
            raise aiohttp.ClientPayloadError("the stream ended before the call did")
    except (EngineError, *BROKEN) as error:
        # A connection that breaks after the answer has ended is no failure.
        has_ended = any(piece.ends for piece in pieces)
        if isinstance(error, EngineError) or not has_ended:
            if pieces and not has_ended:  # The tokens that came before the fault are valid.
                yield joined(pieces)
            raise
    yield joined(pieces)


def _event(payload: bytes) -> Json:
    """Parses the data of one event, and raises if it reports an error."""
    if (event := json_object(payload)) is None:
        # Python's `json` writes NaN and Infinity, which msgspec refuses.
        with suppress(ValueError, RecursionError):
            event = json.loads(payload)
    if not isinstance(event, dict):
        raise TransientError("the server sent an event that is not a JSON object")
    if is_error(event):
        raise ErrorEventError(event)
    return event


def is_error(event: Json) -> bool:
    """Whether an event or a body reports an error, in vLLM's or SGLang's form."""
    return bool(event.get("error")) or event.get("object") == "error"


class ServerClient:
    """Sends requests of our own to the server at `root`.

    `credential` is the value of their Authorization header. A request fails after `silence` seconds without
    data. Except for `send`, the methods raise `TransientError` where a retry may help, and otherwise another
    `EngineError`.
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
        """The loop time by which the server will have noticed the requests that we hung up on without
        aborting.
        """

    async def send(self, path: str, body: Json | None, headers: Headers = ()) -> aiohttp.ClientResponse:
        """Sends a POST, or a GET if `body` is None. Call it inside `failing`, for our own errors."""
        headers = [*headers, ("Authorization", self._credential)] if self._credential else headers
        return await send(self.session, self.root, HttpRequest.of(path, body, headers), self._silence)

    async def answer(self, path: str, body: Json | None = None, headers: Headers = ()) -> HttpReply:
        """Returns the whole reply to a request, whatever its status."""
        with self.failing(path):
            return await HttpReply.read(await self.send(path, body, headers))

    async def json(self, path: str, body: Json, headers: Headers = ()) -> Json:
        """Sends a POST, and returns its reply, or {} if that is no JSON object. Raises unless it is a 200."""
        if (answer := await self.answer(path, body, headers)).status != 200:
            raise self.failure(path, answer)
        return json_object(answer.body) or {}

    async def page(self, path: str) -> Json:
        """Gets a JSON page that describes the server, or {} if the server has no such page."""
        return self.page_of(path, await self.answer(path))

    def page_of(self, path: str, answer: HttpReply) -> Json:
        """Reads a reply as `page` does. Raises only if the server, or a proxy before it, is busy or down."""
        if answer.status in (429, 502, 503, 504):
            raise self.failure(path, answer)
        return (answer.status == 200 and json_object(answer.body)) or {}

    async def pieces(self, stream: Stream, headers: Headers = ()) -> AsyncGenerator[Piece, None]:
        """Sends a streamed request, and yields its tokens. Closing the generator aborts the request."""
        response = None
        with self.failing(stream.path):
            try:
                response = await self.send(stream.path, stream.body, headers)
                if response.status != 200:
                    raise self.failure(stream.path, await HttpReply.read(response))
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
        """Returns the whole answer to a streamed probe. Raises `TransientError` if the server aborts it."""
        async with aclosing(self.pieces(stream)) as pieces:
            whole = joined([piece async for piece in pieces])
        if stream.ending(whole.fields)[0] not in ("stop", "length"):
            raise TransientError("the server has aborted a probe")
        return whole

    async def abort(self, stream: Stream, response: aiohttp.ClientResponse | None = None) -> None:
        """Asks SGLang to abort the request, and waits for the end of its response.

        vLLM needs none of this, since it ends a request as soon as we hang up. SGLang would go on for
        seconds.
        """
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
            raise self.failure(path, HttpReply.of(error.event, error.status)) from None
        except BROKEN as error:
            cause = self._shown(str(error) or type(error).__name__)
            raise TransientError(f"{self.root}{path}: {cause}") from None

    def failure(self, path: str, answer: HttpReply) -> EngineError:
        """Makes the error for a failed reply: a `TransientError` if a retry may help, or a `RefusedError`."""
        body = json_object(answer.body) or {}
        error = body.get("error") or body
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
    """Returns the headers that a proxy forwards. It drops those of one connection, and any they name."""
    pairs = [(str(name), value) for name, value in headers]
    named = ",".join(value for name, value in pairs if name.lower() == "connection")
    dropped = _NOT_PASSED_ON | {name.strip() for name in named.lower().split(",")}
    return [pair for pair in pairs if pair[0].lower() not in dropped]


def header(headers: Headers, name: str) -> str:
    """Returns the value of the header whose lower-case name is `name`, or "" if there is none."""
    return next((value for given, value in headers if given.lower() == name), "")


def for_any_client(headers: Headers) -> Headers:
    """Drops the cookies and CORS headers of a reply, so that it can be replayed to another client."""
    return [pair for pair in headers if not pair[0].lower().startswith(("set-cookie", "access-control-"))]


def encoded(value: Any, order: Literal["sorted"] | None = None) -> bytes:
    """Encodes a value as JSON. The value may hold NumPy arrays."""
    return msgspec.json.encode(value, enc_hook=lambda array: array.tolist(), order=order)


def json_object(data: bytes) -> Json | None:
    """Decodes JSON, or returns None if the data is not a valid JSON object."""
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def checked_url(
    url: str, example: str = "http://localhost:8000/v1", key: str = "OPENAI_API_KEY", *, is_root: bool = False
) -> str:
    """Returns a plain HTTP or HTTPS URL without its final slash. Any other raises `InvalidValueError`.

    A URL with a user or a query is refused, since it may hold a secret that would reach the logs. The message
    shows `example`, and says that an API key goes in the variable `key`. With `is_root`, a URL that ends in
    /v1 is refused too.
    """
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
