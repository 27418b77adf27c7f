"""A replica's requests to the upstreams: which one gets a request, and when another is tried."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp
import numpy as np

from rl_checkpoint import config
from rl_checkpoint.engines import DEFAULT_RETRIES
from rl_checkpoint.errors import WeightsError
from rl_checkpoint.gateway.answers import AnswerError, refusal
from rl_checkpoint.gateway.settings import CONTROL
from rl_checkpoint.weights.leases import Evidence, Leases
from rl_checkpoint.weights.view import View
from rl_checkpoint.wire import whole_replies
from rl_checkpoint.wire.client import (
    BROKEN,
    Answer,
    Client,
    Headers,
    Message,
    RefusedError,
    json_object,
    open_session,
    send,
)
from rl_checkpoint.wire.streams import Json, Stream

_WITHOUT_WEIGHTS = ("/detokenize", "/tokenize", "/derender")
_UNSUPPORTED = (400, 404, 405, 422, 501)
_SLOTS = 2**18
_TEMPLATE_TAIL, _SHORT = 4, 64
"""A chat template may write the last few tokens of a turn otherwise once it is history."""
_SPARE_LOAD = 8
"""A request leaves its prefix cache once that upstream has twice the least load, and this many more."""


class Affinity:
    """Finds the upstream that served an earlier turn of a prompt, and so has that turn in its prefix cache.

    It is a table of fixed size from a sequence's hash to an upstream. A wrong or lost entry costs a prefill.
    """

    def __init__(self) -> None:
        self._hashes = np.zeros(_SLOTS, np.uint64)
        self._homes = np.zeros(_SLOTS, np.int32)
        self._factors = np.zeros(0, np.uint64)

    def _prefix_hashes(self, ids: np.ndarray) -> np.ndarray:
        """The hash of every prefix at once: a running sum of the ids, each times a factor of its position."""
        if len(ids) > len(self._factors):
            self._factors = np.random.PCG64(0).random_raw(2 * len(ids))
        return np.cumsum((ids.astype(np.uint64) + np.uint64(1)) * self._factors[: len(ids)])

    def find(self, ids: np.ndarray) -> int | None:
        """The upstream of the longest known sequence that `ids` begin with."""
        hashes = self._prefix_hashes(ids)
        slots = hashes % np.uint64(_SLOTS)
        known = slots[self._hashes[slots] == hashes]
        return int(self._homes[known[-1]]) if len(known) else None

    def note(self, ids: np.ndarray, upstream: int) -> None:
        hashes = self._prefix_hashes(ids)[[-1, -1 - _TEMPLATE_TAIL * (len(ids) > _SHORT)]]
        slots = hashes % np.uint64(_SLOTS)
        self._hashes[slots], self._homes[slots] = hashes, upstream


def _without_weights(cause: object) -> AnswerError:
    advice = f"Send a weight update, or POST to {CONTROL}confirm if you know that the weights are right"
    return refusal(503, f"no upstream is known to hold the right weights ({cause}). {advice}")


class Upstreams:
    """The servers at `roots`, which are started alike."""

    def __init__(self, roots: tuple[str, ...], evidence: Evidence) -> None:
        self._roots = roots
        self.session = open_session()
        self.leases = Leases(evidence)
        self.load: Counter[str] = Counter()
        self.findings = self.leases.findings
        self.aborting: set[asyncio.Task[None]] = set()
        self._affinity = Affinity()
        self._turns = itertools.count()
        self._was_serving = False
        self._unhealthy_until = 0.0

    @property
    def view(self) -> View:
        return self.leases.view

    def show(self, view: View) -> None:
        if not self.leases.show(view):
            return
        if view.refusal() and self._was_serving:
            self._unhealthy_until = time.monotonic() + config.UNHEALTHY_SECONDS
        self._was_serving = bool(view.known()) or (self._was_serving and not view.refusal())

    def check_health(self) -> None:
        """Raises while requests are being refused for unknown weights.

        It does not raise for good, since a trainer that starts waits for `/health` before it sends weights.
        """
        if (cause := self.view.refusal()) and time.monotonic() < self._unhealthy_until:
            raise _without_weights(cause)

    async def close(self) -> None:
        await self.leases.close()
        await self.session.close()

    def note(self, ids: np.ndarray, root: str) -> None:
        """The next turn of these ids should go to `root`."""
        if len(self._roots) > 1:
            self._affinity.note(ids, self._roots.index(root))

    async def serving(self, model: str | None, credential: str, since: int = 0) -> list[str]:
        """Waits for upstreams on which a call of this model may go on from tokens of version `since`."""
        try:
            async with asyncio.timeout(config.UPSTREAM_WAIT):
                return await self.leases.serving(model, credential, since)
        except WeightsError as error:
            self._unhealthy_until = time.monotonic() + config.UNHEALTHY_SECONDS
            raise _without_weights(error) from None
        except RefusedError as error:
            raise refusal(error.status, str(error)) from None
        except TimeoutError:
            why = "none has the weights that this call needs" if self.view.known() else "all are down"
            why = "a weight update has not ended" if self.view.is_updating else why
            raise refusal(503, f"no upstream has served for {config.UPSTREAM_WAIT:.0f} s: {why}") from None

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
        model: str | None = None,
        since: int = 0,
        ids: np.ndarray | None = None,
        on_send: Callable[[str], None] | None = None,
        silence: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields the response of the first upstream that takes the request.

        An error that another upstream might not give is raised as it came, once every healthy one has given
        it. A request that `needs_weights` waits for an upstream that serves, and any other goes to the first
        that is reachable. `on_send` is told each upstream that is tried, and `silence` limits each read.
        """
        refused: dict[str, Answer] = {}
        credential = header(message.headers, "authorization")
        for _ in range(DEFAULT_RETRIES + len(self._roots)):
            roots = await self.serving(model, credential, since) if needs_weights else self._reachable()
            if not (untried := [root for root in roots if root not in refused]):
                break
            root = self._balance(untried, ids) if needs_weights else untried[0]
            self.load[root] += 1
            try:
                if on_send:
                    on_send(root)
                response = await self._try(root, message, silence, refused)
                if response is not None:
                    async with response:
                        yield response
                    return
            finally:
                self.load[root] -= 1
            if not (needs_weights or any(server.is_up for server in self.view.servers.values())):
                break
        raise AnswerError(refused.popitem()[1]) if refused else refusal(502, "no upstream answers")

    def _reachable(self) -> list[str]:
        up = [root for root, server in self.view.servers.items() if server.is_up]
        return self.view.known() or up or list(self._roots)

    async def _try(
        self, root: str, message: Message, silence: float | None, refused: dict[str, Answer]
    ) -> aiohttp.ClientResponse | None:
        try:
            response = await send(self.session, root, message, silence)
            if response.status < 500 and response.status not in (404, 429):
                return response
            answer = await Answer.read(response)
        except BROKEN:
            await self.leases.check(root, after_a_fault=True)
            return None
        if (
            answer.status < 500
            or await self.leases.check(root, after_a_fault=True)
            or message.method == "GET"
        ):
            refused[root] = answer
        return None


class Caller:
    """The upstreams, as one client's request uses them: always with that client's headers."""

    def __init__(self, upstreams: Upstreams, headers: Headers) -> None:
        self.upstreams = upstreams
        self.headers = [(name, value) for name, value in headers if name.lower() != "content-type"]
        self.credential = header(headers, "authorization")
        self.owner = self.credential or header(headers, "x-api-key")
        """Calls are given only to requests with the same."""

    def header(self, name: str) -> str:
        return header(self.headers, name)

    def message(self, path: str, body: Json | None) -> Message:
        return Message.of(path, body, self.headers)

    async def client(self, model: str | None) -> Client:
        """A client for probes, on any upstream that serves the model."""
        roots = await self.upstreams.serving(model, self.credential)
        return Client(self.upstreams.session, roots[0], self.credential)

    def abort(self, root: str, stream: Stream) -> None:
        """Ends a request that we have hung up on, in the background."""
        if stream.abort and not stream.is_over:
            task = asyncio.create_task(Client(self.upstreams.session, root, self.credential).abort(stream))
            self.upstreams.aborting.add(task)
            task.add_done_callback(self.upstreams.aborting.discard)

    async def answer(
        self, path: str, body: Json | None = None, ids: np.ndarray | None = None, model: str | None = None
    ) -> Answer:
        """Sends it again if the reply breaks off, or is aborted. Any status but 200 raises `AnswerError`."""
        for _ in range(DEFAULT_RETRIES):
            # The tokenizer's routes work during an update too, so they wait only while no server is up.
            waits = not (path.endswith(_WITHOUT_WEIGHTS) and self.upstreams.view.known())
            with suppress(*BROKEN), _unless_none_answers(waits):
                message = self.message(path, body)
                async with self.upstreams.request(
                    message, needs_weights=waits, model=model, ids=ids
                ) as response:
                    answer = await Answer.read(response)
                if answer.status != 200:
                    raise AnswerError(answer)
                if path.endswith(_WITHOUT_WEIGHTS) or not whole_replies.was_aborted([answer.body]):
                    return answer
        raise refusal(502, f"the replies to {path} keep breaking off")

    async def json(
        self, path: str, body: Json | None = None, ids: np.ndarray | None = None, model: str | None = None
    ) -> Json:
        if (value := json_object((await self.answer(path, body, ids, model)).body)) is None:
            raise refusal(502, f"the upstream's answer to {path} is not a JSON object")
        return value

    async def page(self, path: str) -> Json:
        """A page that describes the upstreams. It is empty if they have no such page."""

        async def read() -> Json:
            with unless_unsupported():
                return await self.json(path)
            return {}

        try:
            return await self.upstreams.findings.get(path, read)
        except AnswerError as error:  # Another client may be allowed to read it, so that is not remembered.
            if error.is_ours or error.answer.status not in (403, 500):
                raise
            return {}


@contextmanager
def unless_unsupported(*statuses: int) -> Iterator[None]:
    """Suppresses an upstream's refusal that will last, whoever asks. `statuses` are further such ones."""
    try:
        yield
    except AnswerError as error:
        if error.is_ours or error.answer.status not in _UNSUPPORTED + statuses:
            raise


@contextmanager
def _unless_none_answers(has_waited: bool) -> Iterator[None]:
    """Suppresses the error of a request that found every server gone. Its next try waits for one."""
    try:
        yield
    except AnswerError as error:
        if has_waited or not error.is_ours:
            raise


def header(headers: Headers, name: str) -> str:
    return next((value for given, value in headers if given.lower() == name), "")
