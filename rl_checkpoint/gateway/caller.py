"""The upstreams, as one client's request uses them: always with that client's headers."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np

from rl_checkpoint.engines import DEFAULT_RETRIES
from rl_checkpoint.gateway.answers import AnswerError, refusal
from rl_checkpoint.gateway.suspects import Suspicion
from rl_checkpoint.gateway.upstreams import MovedError, Needs, Upstreams
from rl_checkpoint.wire import whole_replies
from rl_checkpoint.wire.client import BROKEN, Answer, Client, Headers, Message, encoded, header, json_object
from rl_checkpoint.wire.streams import Json, Stream

T = TypeVar("T")

_WITHOUT_WEIGHTS = ("/detokenize", "/tokenize", "/derender")
_UNSUPPORTED = (400, 404, 405, 422, 501)


def suspicion_of(message: Message) -> Suspicion:
    """For a request that is not recorded. It is known by its route and its body."""
    body = message.body if message.value is None else encoded(message.value)
    name = hashlib.blake2b(message.target.encode() + body, digest_size=16).hexdigest()
    return Suspicion(name, shows_tokens=False)


class Caller:
    """`headers` go upstream. Calls are given only to requests with the same `owner`."""

    def __init__(self, upstreams: Upstreams, headers: Headers, owner: str = "") -> None:
        self.upstreams = upstreams
        self.headers = [(name, value) for name, value in headers if name.lower() != "content-type"]
        self.credential = header(headers, "authorization")
        self.owner = owner

    def header(self, name: str) -> str:
        return header(self.headers, name)

    def message(self, path: str, body: Json | None) -> Message:
        return Message.of(path, body, self.headers)

    async def probe(self, ask: Callable[[Client], Awaitable[T]]) -> T:
        """Runs a probe on any upstream that serves the base model."""
        return await self.upstreams.probe(self.credential, ask)

    def abort(self, root: str, stream: Stream) -> None:
        """Ends a request that we have hung up on, in the background."""
        if stream.abort and not stream.is_over:
            task = asyncio.create_task(Client(self.upstreams.session, root, self.credential).abort(stream))
            self.upstreams.aborting.add(task)
            task.add_done_callback(self.upstreams.aborting.discard)

    async def answer(
        self,
        path: str,
        body: Json | None = None,
        ids: np.ndarray | None = None,
        model: str | None = None,
        *,
        is_the_clients: bool = False,
    ) -> Answer:
        """Sends it again if the reply breaks off, or is aborted. Any status but 200 raises `AnswerError`.

        A body that `is_the_clients`, or a text to tokenize, is suspected of killing servers. Our probes are
        not, since every request needs them.
        """
        message = self.message(path, body)
        suspicion = suspicion_of(message) if is_the_clients or path == "/tokenize" else None
        failures = 0
        while failures < DEFAULT_RETRIES:
            # The tokenizer's routes work during an update too, so they wait only while no server is up.
            waits = not (path.endswith(_WITHOUT_WEIGHTS) and self.upstreams.view.known())
            with suppress(*BROKEN), _unless_none_answers(waits):
                try:
                    async with self.upstreams.request(
                        message, Needs(waits, model, 0, ids), suspicion
                    ) as response:
                        answer = await Answer.read(response)
                except MovedError:
                    continue
                if answer.status != 200:
                    raise AnswerError(answer)
                if path.endswith(_WITHOUT_WEIGHTS) or not whole_replies.was_aborted([answer.body]):
                    return answer
            failures += 1
        raise refusal(502, f"the replies to {path} keep breaking off")

    async def json(
        self,
        path: str,
        body: Json | None = None,
        ids: np.ndarray | None = None,
        model: str | None = None,
        *,
        is_the_clients: bool = False,
    ) -> Json:
        answer = await self.answer(path, body, ids, model, is_the_clients=is_the_clients)
        if (value := json_object(answer.body)) is None:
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
        if has_waited or not error.is_ours or error.answer.status < 500:
            raise
