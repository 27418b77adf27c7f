"""The samples of one request, while they are generated."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager

from rl_checkpoint.errors import EngineError
from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.gateway.entries import WHOLE
from rl_checkpoint.gateway.index import Ending
from rl_checkpoint.gateway.kept_calls import Claimed, KeptCalls
from rl_checkpoint.gateway.outputs import Output
from rl_checkpoint.gateway.routes.exchange import without_token_ids
from rl_checkpoint.gateway.settings import REPLY_FIELD
from rl_checkpoint.gateway.upstreams import Upstreams
from rl_checkpoint.wire.streams import Json, NoTokenIdsError


class Generation:
    """The replica fills it, and a `Reply` reads its `news`."""

    def __init__(self, upstreams: Upstreams, calls: KeptCalls) -> None:
        self._upstreams = upstreams
        self._calls = calls
        self.claimed: list[Claimed] = []
        self.tasks: dict[Output, asyncio.Task[None]] = {}
        self.ending = Ending()
        self.held: set[Output] = set()
        """The outputs whose stored tokens are being held back, for their step or their turn."""
        self.on_break: Callable[[], None] = lambda: None
        """It is called when an upstream request has ended before its call."""
        self.on_retry: Callable[[], None] = lambda: None
        """It is called when a retry of the request waits for its calls."""
        self._grown: dict[Output, None] = {}
        self._news = asyncio.Event()

    def tell(self, output: Output) -> None:
        self._grown[output] = None
        self._news.set()

    async def news(self) -> AsyncGenerator[list[tuple[Output, Json | None]], None]:
        """Yields the outputs that have grown, each with the gateway's own fields once it is over."""
        left = len(self.tasks)
        while left:
            await self._news.wait()
            self._news.clear()
            grown, self._grown = self._grown, {}
            news = [(output, self._note(output) if output.is_over else None) for output in grown]
            left -= sum(note is not None for _, note in news)
            yield news

    @asynccontextmanager
    async def delivering(self) -> AsyncGenerator[None, None]:
        """Write the reply's last bytes inside it."""
        entries = [claimed.entry for claimed in self.claimed]
        if unmarked := [entry.call_id for entry in entries if entry.asked_seed is None and not entry.ticket]:
            await self._calls.delivering(unmarked)
        yield
        self.ending = Ending(delivered=True)

    def _note(self, output: Output) -> Json:
        try:
            self.tasks[output].result()
        except NoTokenIdsError:
            raise without_token_ids() from None
        except EngineError as error:
            raise refusal(502, str(error)) from None
        versions = self._upstreams.view.versions
        spans = output.version_spans(versions.first_version)
        is_known = spans and spans[0]["version"] is not None
        age = versions.age(spans[0]["version"] if is_known else output.unknown_since) if spans else 0
        call = {"index": output.index, "call_id": output.call_id, "reused_tokens": output.reused, "age": age}
        if self.claimed[output.index].entry.form == WHOLE:
            between = [spans[0]["version"], spans[-1]["version"]]
            return {REPLY_FIELD: [call | {"versions": [], "between_versions": between}]}
        return {REPLY_FIELD: [call | {"versions": spans}]}
