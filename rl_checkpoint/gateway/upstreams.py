"""A replica's requests to the upstreams: which one gets a request, and when another is tried."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import aiohttp
import msgspec
import numpy as np
from yarl import URL

from rl_checkpoint import config
from rl_checkpoint.engines import DEFAULT_RETRIES
from rl_checkpoint.gateway.affinity import Affinity
from rl_checkpoint.gateway.answers import Answer, AnswerError, Headers, Json, Message, json_object, refusal
from rl_checkpoint.gateway.weights import View

T = TypeVar("T")

BROKEN = (aiohttp.ClientError, TimeoutError)
_PATIENT = aiohttp.ClientTimeout(sock_connect=config.SERVER_CONNECT_TIMEOUT)
_STREAMING = aiohttp.ClientTimeout(
    sock_connect=config.SERVER_CONNECT_TIMEOUT, sock_read=config.SERVER_SILENCE_TIMEOUT
)
_SPARE_LOAD = 8
"""A request leaves its prefix cache once that upstream has twice the least load, and this many more."""


def open_session() -> aiohttp.ClientSession:
    """It keeps no cookies, since it serves many clients, and it uses no proxy."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=config.UPSTREAM_KEEPALIVE),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )


async def send(
    session: aiohttp.ClientSession, root: str, message: Message, timeout: aiohttp.ClientTimeout = _PATIENT
) -> aiohttp.ClientResponse:
    """A redirect is not followed, so the gateway talks to its upstreams alone."""
    url, body = URL(root + message.target, encoded=True), message.body or None
    return await session.request(
        message.method, url, data=body, headers=message.headers, timeout=timeout, allow_redirects=False
    )


class Upstreams:
    """`check(root, broke)` asks the control if an upstream is healthy, and tells it of a broken reply."""

    def __init__(self, roots: tuple[str, ...], check: Callable[[str, bool], Awaitable[bool]]) -> None:
        self._roots, self.check = roots, check
        self.session = open_session()
        self.view: View
        self.load: Counter[str] = Counter()
        self._changed = asyncio.Event()
        self._affinity, self._turns = Affinity(), itertools.count()
        self._facts: dict[Hashable, asyncio.Future[Any]] = {}

    def show(self, view: View) -> None:
        if hasattr(self, "view") and view.reachable != self.view.reachable:
            self._facts.clear()
        self.view = view
        self._changed.set()
        self._changed = asyncio.Event()

    async def fact(self, name: Hashable, find: Callable[[], Awaitable[T]]) -> T:
        """What `find` says of the upstreams, which are started alike. It stands until one comes or goes."""
        while (finding := self._facts.get(name)) is not None:
            if finding.done():
                found: T = finding.result()
                return found
            await asyncio.wait([finding])
        finding = self._facts[name] = asyncio.get_running_loop().create_future()
        try:
            finding.set_result(found := await find())
        except BaseException:  # It may be this client's fault, so the next one tries for itself.
            self._facts.pop(name, None)
            finding.cancel()
            raise
        return found

    def note(self, ids: np.ndarray, root: str) -> None:
        """The next turn of these ids should go to `root`."""
        if len(self._roots) > 1:
            self._affinity.note(ids, self._roots.index(root))

    async def serving(self) -> tuple[str, ...]:
        if self.view.is_updating or not self.view.serving:
            with suppress(TimeoutError):
                async with asyncio.timeout(config.UPSTREAM_WAIT):
                    while self.view.is_updating or not self.view.serving:
                        await self._changed.wait()
            if self.view.is_updating or not self.view.serving:
                why = "none is known to hold the newest weights" if self.view.reachable else "all are down"
                why = "a weight update has not ended" if self.view.is_updating else why
                raise refusal(503, f"no upstream has served for {config.UPSTREAM_WAIT:.0f} s: {why}")
        return self.view.serving

    def _balance(self, roots: list[str], ids: np.ndarray | None) -> str:
        if len(self._roots) == 1:
            return roots[0]
        home = None if ids is None else self._affinity.find(ids)
        least = min(self.load[root] for root in roots)
        if (
            home is None
            or (root := self._roots[home]) not in roots
            or self.load[root] >= 2 * least + _SPARE_LOAD
        ):
            idlest = [root for root in roots if self.load[root] == least]
            root = idlest[next(self._turns) % len(idlest) if ids is not None else 0]
        if ids is not None:
            self.note(ids, root)
        return root

    @asynccontextmanager
    async def request(
        self,
        message: Message,
        *,
        needs_weights: bool = True,
        ids: np.ndarray | None = None,
        on_send: Callable[[str], None] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields the response of the first upstream that takes the request.

        An error that another upstream might not give is raised as it came, once every healthy one has given
        it. A request that `needs_weights` waits for an upstream that serves, and any other goes to the first
        that is reachable. `on_send` is for a stream of tokens, and is told each upstream that is tried.
        """
        refused: dict[str, Answer] = {}
        for _ in range(DEFAULT_RETRIES + len(self._roots)):
            roots = await self.serving() if needs_weights else self.view.reachable or self._roots
            if not (untried := [root for root in roots if root not in refused]):
                break
            root = self._balance(untried, ids) if needs_weights else untried[0]
            self.load[root] += 1
            try:
                if on_send:
                    on_send(root)
                response = await self._try(root, message, _STREAMING if on_send else _PATIENT, refused)
                if response is not None:
                    async with response:
                        yield response
                    return
            finally:
                self.load[root] -= 1
            if not (needs_weights or self.view.reachable):
                break
        raise AnswerError(refused.popitem()[1]) if refused else refusal(502, "no upstream answers")

    async def _try(
        self, root: str, message: Message, timeout: aiohttp.ClientTimeout, refused: dict[str, Answer]
    ) -> aiohttp.ClientResponse | None:
        try:
            response = await send(self.session, root, message, timeout)
            if response.status < 500 and response.status not in (404, 429):
                return response
            answer = await Answer.read(response)
        except BROKEN:
            await self.check(root, False)
            return None
        if answer.status < 500 or await self.check(root, False) or message.method == "GET":
            refused[root] = answer
        return None

    async def whole(self, message: Message, ids: np.ndarray | None = None) -> Answer:
        """The answer to a request that may be sent again if its reply breaks off."""
        for _ in range(DEFAULT_RETRIES):
            with suppress(*BROKEN):
                async with self.request(message, needs_weights=True, ids=ids) as response:
                    return await Answer.read(response)
        raise refusal(502, f"the replies to {message.target} keep breaking off")


class Caller:
    """The upstreams, as one client's request uses them: always with that client's headers."""

    def __init__(self, upstreams: Upstreams, headers: Headers) -> None:
        self.upstreams = upstreams
        self.headers = [(name, value) for name, value in headers if name.lower() != "content-type"]
        self.headers.append(("Content-Type", "application/json"))

    def header(self, name: str) -> str:
        return next((value for given, value in self.headers if given.lower() == name), "")

    def message(self, path: str, body: Json | None) -> Message:
        method, data = ("GET", b"") if body is None else ("POST", msgspec.json.encode(body))
        return Message(method, path, self.headers, data)

    async def json(self, path: str, body: Json | None = None, ids: np.ndarray | None = None) -> Json:
        """Raises `AnswerError` with any answer but a JSON object and status 200."""
        answer = await self.upstreams.whole(self.message(path, body), ids)
        if answer.status != 200:
            raise AnswerError(answer)
        if (value := json_object(answer.body)) is None:
            raise refusal(502, f"the upstream's answer to {path} is not a JSON object")
        return value

    async def page(self, path: str) -> Json:
        """A page that describes the upstreams. It is empty if they have no such page."""

        async def read() -> Json:
            try:
                return await self.json(path)
            except AnswerError as error:
                if error.is_ours or error.answer.status in (401, 429):
                    raise
                return {}

        return await self.upstreams.fact(path, read)
