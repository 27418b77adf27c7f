"""Has a server send an answer in chunks of many tokens, where its client waits for the whole reply anyway.

A chunk that ends an answer leaves the server at once, while any other waits there until it is full. To drop
what waits, and draw it anew, would give an answer a second chance to end, and so favour short ones.

Invariant: what waits is never drawn anew. A request that we end is *flushed*: the server's abort sends what
waits. What is lost with a server or with the gateway is drawn again with the same seed, on a server that keys
its noise. A request for which either might fail gets no chunks.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress

import aiohttp

from rl_checkpoint import config
from rl_checkpoint.errors import EngineError
from rl_checkpoint.wire.client import Client
from rl_checkpoint.wire.probes import Chunking

MOST_TOKENS = 256
_SLOWER, _FASTER = 1.04, 1.004
"""The steps by which a pace follows the chunks. It settles where nine in ten are faster, and the few requests
at the end of a batch, which run faster, hardly move it."""
_LATE = 2
"""A chunk is late if it takes this many times as long as it should."""
_MOST_LATE = 2
"""A request with this many late chunks in a row is sent again, for smaller ones. A pause makes only one."""


class Chunks:
    """One replica's knowledge of the servers' paces, and its aborts that are under way."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self.paces: dict[str, float] = {}
        """For each server, the seconds between two tokens of a request."""
        self._unsent: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
        self._sending: set[asyncio.Task[None]] = set()

    def abort(self, root: str, credential: str, path: str, request_id: str) -> None:
        """It runs in the background. An update ends all requests at once, and they share one abort."""

        async def send() -> None:
            request_ids = self._unsent.pop(where)
            with suppress(EngineError):
                client = Client(self._session, root, credential, config.SERVER_CONNECT_TIMEOUT)
                await client.json(path, {"request_ids": request_ids})

        if (where := (root, credential, path)) not in self._unsent:
            self._sending.add(task := asyncio.create_task(send()))
            task.add_done_callback(self._sending.discard)
        self._unsent[where].append(request_id)

    async def close(self) -> None:
        for task in self._sending:
            task.cancel()
        await asyncio.gather(*self._sending, return_exceptions=True)


class Chunked:
    """One request on `root`, whose chunks should take `seconds`. Ask the server for `tokens` in each."""

    def __init__(self, chunks: Chunks, chunking: Chunking, root: str, seconds: float) -> None:
        self._chunks, self._abort_path, self._root, self._seconds = chunks, chunking.abort_path, root, seconds
        pace = chunks.paces.setdefault(root, chunking.pace)
        self.tokens = max(1, min(MOST_TOKENS, int(seconds / pace)))
        self.is_flushed = False
        """Whether we have aborted it, which its client must not see."""
        self._came_at: float | None = None
        self._late = 0

    def note(self, tokens: int, now: float) -> None:
        """Call it for each piece that comes. The first has waited for a prefill, and so shows no pace."""
        before, self._came_at = self._came_at, now
        if before is None or tokens < self.tokens:
            return
        paces, pace = self._chunks.paces, (now - before) / tokens
        paces[self._root] *= _SLOWER if pace > paces[self._root] else 1 / _FASTER
        self._late = self._late + 1 if self.tokens > 1 and pace * self.tokens > _LATE * self._seconds else 0
        if self.is_too_slow:
            paces[self._root] = max(paces[self._root], pace)

    @property
    def is_too_slow(self) -> bool:
        return self._late >= _MOST_LATE

    def flush(self, credential: str, request_id: str) -> None:
        """Has the server send what waits, and end the request."""
        self.is_flushed = True
        self._chunks.abort(self._root, credential, self._abort_path, request_id)
