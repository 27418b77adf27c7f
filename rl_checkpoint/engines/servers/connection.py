"""The HTTP client of the server drivers: the API key, server-sent events, and which errors are retried."""

import asyncio
import json
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp

from rl_checkpoint import config
from rl_checkpoint.engines.driver import TransientError
from rl_checkpoint.errors import EngineError, InvalidValueError
from rl_checkpoint.runtime import checks, versions

versions.check("aiohttp")

T = TypeVar("T")

KEY_VARIABLE = "OPENAI_API_KEY"
_MAX_EVENT_BYTES = 2**26
_SHOWN_CHARACTERS = 400


class RefusedError(EngineError):
    """The server answered with an error that a retry would not fix."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class EventLines:
    """Splits a stream into its server-sent events, which are a line each. A truncated last one is dropped."""

    def __init__(self) -> None:
        self._rest = b""
        self.is_done = False

    def feed(self, data: bytes) -> list[bytes]:
        """The payloads of the events that `data` completes, up to the one that ends the stream."""
        if len(self._rest) > _MAX_EVENT_BYTES:
            raise EngineError("the server sent an event without an end")
        *lines, self._rest = (self._rest + data).split(b"\n")
        payloads = [] if self.is_done else [line[5:].strip() for line in lines if line.startswith(b"data:")]
        if b"[DONE]" in payloads:
            self.is_done = True
            del payloads[payloads.index(b"[DONE]") :]
        return payloads


def is_error(event: Mapping[str, Any]) -> bool:
    return bool(event.get("error")) or event.get("object") == "error"


class Connection:
    """Sends requests between `open` and `close`. One that gets no data for `timeout` seconds fails.

    Without `key`, it takes the one in the environment.
    """

    def __init__(self, timeout: float, key: str | None = None) -> None:
        if not 0 < checks.seconds("timeout", timeout) < 2**32:
            raise InvalidValueError(f"timeout must be above 0 and finite, not {timeout}")
        self._timeout = timeout
        self._key = os.environ.get(KEY_VARIABLE, "").strip() if key is None else key
        if not (self._key.isascii() and self._key.isprintable()):
            raise InvalidValueError(f"{KEY_VARIABLE} holds characters that no key has")
        self._open: aiohttp.ClientSession | None = None
        self._evidence: dict[str, tuple[float, Any]] = {}
        self._probing: dict[str, asyncio.Lock] = {}
        self._pages: dict[str, Any] = {}
        self._hang_ups_noticed_at = 0.0

    def open(self) -> None:
        self._evidence.clear()
        self._probing.clear()
        self._open = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # The engine's `concurrency` limits the connections.
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=aiohttp.ClientTimeout(
                sock_connect=config.SERVER_CONNECT_TIMEOUT, sock_read=self._timeout
            ),
        )

    async def close(self) -> None:
        await self._session.close()

    @property
    def is_open(self) -> bool:
        return self._open is not None and not self._open.closed

    @property
    def _session(self) -> aiohttp.ClientSession:
        if self._open is None or not self.is_open:
            raise InvalidValueError("use an engine on a server inside `async with`")
        return self._open

    async def evidence(self, probe: Callable[[], Awaitable[T]]) -> T:
        """What `probe` finds out about the server. Calls that need it at about the same time share one probe.

        The server may be replaced at any time, so the answer is kept only briefly, and not past a failure.
        """
        name = probe.__name__
        async with self._probing.setdefault(name, asyncio.Lock()):
            if name not in self._evidence or time.monotonic() > self._evidence[name][0]:
                found = await probe()
                self._evidence[name] = time.monotonic() + config.SERVER_EVIDENCE_LIFETIME, found
            answer: T = self._evidence[name][1]
            return answer

    def forget_evidence(self) -> None:
        self._evidence.clear()

    async def info(self, url: str) -> Any:
        """The JSON of a page that describes the server, or None if it has no such page.

        If the server fails or is too busy to answer, its previous answer stands.
        """
        timeout = aiohttp.ClientTimeout(total=min(config.SERVER_CONNECT_TIMEOUT, self._timeout))
        try:
            async with self._session.get(url, timeout=timeout, allow_redirects=False) as response:
                text = await response.text(errors="replace")
        except aiohttp.ClientConnectorError as error:
            raise self._broken(url, error) from None
        except (aiohttp.ClientError, TimeoutError):
            return self._pages.get(url)
        if response.status in (429, 502, 503, 504):
            raise self.failure(url, response.status, text)
        if response.status < 500:
            self._pages[url] = _parsed(text) if response.status == 200 else None
        return self._pages.get(url)

    async def post(self, url: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Any:
        """The JSON of the reply, or None if it is not JSON."""
        async with self._posting(url, body, headers) as response:
            return _parsed(await response.text(errors="replace"))

    async def events(
        self,
        url: str,
        body: Any,
        headers: Mapping[str, str] | None = None,
        abort: Callable[[], Awaitable[None]] | None = None,
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Yields the server-sent events.

        If the caller stops early, we hang up. With `abort`, we first call that, and give the server some time
        to end the stream itself.
        """
        async with AsyncExitStack() as stack:
            response = None
            try:
                response = await stack.enter_async_context(self._posting(url, body, headers))
                async for event in await stack.enter_async_context(aclosing(self._read(url, response))):
                    yield event
            except (GeneratorExit, asyncio.CancelledError):
                if abort is not None and self.is_open:
                    await self._end_early(abort, response)
                raise

    async def _end_early(
        self, abort: Callable[[], Awaitable[None]], response: aiohttp.ClientResponse | None
    ) -> None:
        try:
            async with asyncio.timeout(config.SERVER_CONNECT_TIMEOUT):
                await abort()
                while response is not None and await response.content.readany():
                    pass
        except (EngineError, aiohttp.ClientError, TimeoutError):
            self._hang_ups_noticed_at = time.monotonic() + config.SERVER_HANG_UP_DELAY

    async def wait_for_hang_ups(self) -> None:
        """Gives the server time to notice the end of the requests that we could not abort."""
        await asyncio.sleep(max(0.0, self._hang_ups_noticed_at - time.monotonic()))

    async def _read(self, url: str, response: aiohttp.ClientResponse) -> AsyncGenerator[dict[str, Any], None]:
        if response.content_type in ("application/json", "text/html"):
            raise EngineError(f"the server answered with {response.content_type}, not with a stream")
        lines = EventLines()
        async for data in response.content.iter_any():
            for payload in lines.feed(data):
                if not isinstance(event := _parsed(payload), dict):
                    raise TransientError("the server sent an event that is not a JSON object")
                if is_error(event):
                    raise self.failure(url, None, json.dumps(event))
                yield event
            if lines.is_done:
                return

    @asynccontextmanager
    async def _posting(
        self, url: str, body: Any, headers: Mapping[str, str] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.post(url, json=body, headers=headers, allow_redirects=False) as response:
                if response.status != 200:
                    raise self.failure(url, response.status, await response.text(errors="replace"))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._broken(url, error) from None

    def failure(self, url: str, status: int | None, text: str) -> EngineError:
        """The exception for an error reply. Inside a stream, its `code` stands in for the HTTP status."""
        with suppress(ValueError, AttributeError):
            body = json.loads(text)
            error = body.get("error") or body
            text = str(error if isinstance(error, str) else error.get("message") or text)
            status = status or int(str(error.get("code")))
        message = f"{url} answered {status or 'with an error'}: {self._shown(text)}"
        if status is None or status >= 500 or status in (408, 429):
            return TransientError(message)
        return RefusedError(message + (f" (check {KEY_VARIABLE})" if status in (401, 403) else ""), status)

    def _broken(self, url: str, error: Exception) -> TransientError:
        return TransientError(f"{url}: {self._shown(str(error) or type(error).__name__)}")

    def _shown(self, text: str) -> str:
        """Shortens text for an error message, and masks the API key, which a server may echo."""
        return " ".join((text.replace(self._key, "***") if self._key else text).split())[:_SHOWN_CHARACTERS]


def checked_url(url: str, example: str = "http://localhost:8000/v1", key: str = KEY_VARIABLE) -> str:
    try:
        parts = urlsplit(checks.name("the server's URL", url))
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username is not None or parts.query or parts.fragment:
        raise InvalidValueError(f"the server's URL must be like {example}; a key goes in {key}")
    return url.rstrip("/")


def _parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
