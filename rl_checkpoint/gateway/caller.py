"""Makes the small upstream requests that one client's request needs, with that client's headers.

To serve a generation, the gateway also asks the inference servers to tokenize, to render a chat, to decode
and to describe themselves. It holds no key for those servers, so each such request carries the credential of
the client that it is made for. The route handlers, `ServerTraits` and `AnswerText` send theirs through here.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import numpy as np

from rl_checkpoint.engines import DEFAULT_RETRIES
from rl_checkpoint.gateway.error_replies import HTTPStatusError, refusal, suppress_unsupported
from rl_checkpoint.gateway.suspects import CrashRecord
from rl_checkpoint.gateway.upstreams import MovedError, RoutingNeeds, Upstreams
from rl_checkpoint.wire import whole_replies
from rl_checkpoint.wire.client import (
    BROKEN,
    Headers,
    HttpReply,
    HttpRequest,
    ServerClient,
    header,
    json_object,
)
from rl_checkpoint.wire.streams import Json

T = TypeVar("T")

_TOKENIZER_ROUTES = ("/detokenize", "/tokenize", "/derender")
"""These routes do not run the model, so they work during a weight update too."""


class UpstreamCaller:
    """The upstream servers, as one client's request uses them.

    Attributes:
        upstreams: The replica's connection to the servers.
        headers: The client's headers that go on to the servers.
        credential: The client's Authorization header, or an empty string.
        owner: The client's credential and scope. A stored call goes only to a request with the same owner.
    """

    def __init__(self, upstreams: Upstreams, headers: Headers, owner: str = "") -> None:
        self.upstreams = upstreams
        self.headers = [(name, value) for name, value in headers if name.lower() != "content-type"]
        self.credential = header(headers, "authorization")
        self.owner = owner

    def header(self, name: str) -> str:
        """Returns the client's header of this lower-case name, or an empty string."""
        return header(self.headers, name)

    def message(self, path: str, body: Json | None) -> HttpRequest:
        """Returns a POST of `body` with the client's headers, or a GET if there is no body."""
        return HttpRequest.of(path, body, self.headers)

    async def probe(self, ask: Callable[[ServerClient], Awaitable[T]]) -> T:
        """Runs `ask` with a client of any one server that serves the base model."""
        return await self.upstreams.probe(self.credential, ask)

    async def answer(
        self,
        path: str,
        body: Json | None = None,
        prompt_ids: np.ndarray | None = None,
        model: str | None = None,
        *,
        is_client_input: bool = False,
    ) -> HttpReply:
        """Sends a request that is not streamed, and sends it again if its reply breaks off or is aborted.

        Args:
            path: The route.
            body: The JSON to post. Without one, the request is a GET.
            prompt_ids: The request's prompt, which leads it to the server that has that prompt cached.
            model: The model or LoRA adapter that the server must have.
            is_client_input: Whether the client wrote the body. Such a request, like any text to tokenize, is
                refused once two servers have died under it. The gateway's own probes are never refused,
                since every request needs them.

        Returns:
            The reply, whose status is 200.

        Raises:
            HTTPStatusError: The server answered with another status, or no server gave a complete reply.
        """
        message = self.message(path, body)
        crashes = CrashRecord.of_message(message) if is_client_input or path == "/tokenize" else None
        is_tokenizer_route = path.endswith(_TOKENIZER_ROUTES)
        failures = 0
        while failures < DEFAULT_RETRIES:
            # A request that needs weights waits for a server. A request to the tokenizer waits only while no
            # server is up.
            waits = not (is_tokenizer_route and self.upstreams.view.known())
            needs = RoutingNeeds(weights=waits, model=model, prompt_ids=prompt_ids)
            try:
                async with self.upstreams.request(message, needs, crashes) as response:
                    answer = await HttpReply.read(response)
            except MovedError:
                continue
            except BROKEN:
                pass
            except HTTPStatusError as error:
                # If a request that did not wait has found every server gone, its next try waits for one.
                if waits or not error.from_gateway or error.answer.status < 500:
                    raise
            else:
                if answer.status != 200:
                    raise HTTPStatusError(answer)
                if is_tokenizer_route or not whole_replies.was_aborted([answer.body]):
                    return answer
            failures += 1
        raise refusal(502, f"the replies to {path} keep breaking off")

    async def json(
        self,
        path: str,
        body: Json | None = None,
        prompt_ids: np.ndarray | None = None,
        model: str | None = None,
        *,
        is_client_input: bool = False,
    ) -> Json:
        """Like `answer`, but returns the reply's JSON object. Any other body raises a 502."""
        answer = await self.answer(path, body, prompt_ids, model, is_client_input=is_client_input)
        value = json_object(answer.body)
        if value is None:
            raise refusal(502, f"the upstream's answer to {path} is not a JSON object")
        return value

    async def page(self, path: str) -> Json:
        """Returns a cached page about the servers, such as `/v1/models`. It is empty if they lack it."""

        async def read() -> Json:
            with suppress_unsupported():
                return await self.json(path)
            return {}

        try:
            return await self.upstreams.findings.get(path, read)
        except HTTPStatusError as error:
            # Another client may be allowed to read the page, so this refusal is not cached.
            if error.from_gateway or error.answer.status not in (403, 500):
                raise
            return {}
